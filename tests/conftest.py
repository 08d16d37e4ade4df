import gc
import logging
import shutil
from functools import partial
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from hybridseg.data.phantoms import write_retina_phantoms
from hybridseg.reports.plots import plot_training_curves
from scans import write_acdc, write_btcv, write_lesions, write_scans, write_speckled_lesions
from shortcuts import install_shortcuts
from support import (
    ACDC,
    AUTO,
    SIZE,
    SYNAPSE,
    TINY_AUTO,
    WNET_2D,
    WNET_3D,
    get_setup,
    run,
    train,
    train_cotr,
    train_dou,
    train_swin,
    train_wnet,
)
from ultrasound import write_ddti

install_shortcuts()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would traverse all imported modules again.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """No test downloads, or depends on what an earlier download left."""

    def refuse_download(*args, **kwargs):
        raise ConnectionError("No route to host")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse_download)


@pytest.fixture
def captured_log(caplog, monkeypatch):
    """Capture the log, which a bundle's logging.conf would otherwise hide from pytest."""
    monkeypatch.setattr("monai.bundle.workflows.fileConfig", lambda *a, **k: None)
    monkeypatch.setattr(logging.getLogger("hybridseg"), "propagate", True)
    caplog.set_level(logging.INFO, "hybridseg")
    return caplog


@pytest.fixture
def data(bundle, request):
    return request.getfixturevalue(get_setup(bundle)[0])


@pytest.fixture
def ready(bundle, request, build_once):
    """The bundle with weights."""
    data, fixture, flags = get_setup(bundle)
    if fixture or (bundle / "models").is_dir():
        return request.getfixturevalue(fixture) if fixture else bundle
    flags = flags | {"steps_per_epoch": 120}
    return build_once(
        bundle.name, partial(run, "training", bundle, request.getfixturevalue(data), **flags)
    )


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Return a function that fills a directory once, for all pytest workers."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def make(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                shutil.rmtree(root / f"{name}_new", ignore_errors=True)
                fill(root / f"{name}_new").rename(root / name)  # So each run has also been moved.
        return root / name

    return make


@pytest.fixture(scope="session")
def phantoms(build_once):
    """Six small labelled 2D images. Tests that change them use ``dataset``."""
    return build_once(
        "phantoms", lambda directory: write_retina_phantoms(directory, range(6), SIZE)
    )


@pytest.fixture
def dataset(phantoms, tmp_path):
    return shutil.copytree(phantoms, tmp_path / "data")


@pytest.fixture(scope="session")
def trained(phantoms, build_once):
    """A run that has converged on the phantoms, as each run below has on its data."""
    flags = {"epochs": 3, "steps_per_epoch": 50, "learning_rate": 0.01}
    with patch("hybridseg.runs.bundle.plot_training_curves", plot_training_curves):
        return build_once("trained", partial(train, phantoms, **flags))


@pytest.fixture(scope="session")
def scans(build_once):
    """Ten small volumes as a Decathlon directory. Tests that change them use ``scan_copy``."""
    return build_once("scans", lambda directory: write_scans(directory, range(10)))


@pytest.fixture
def scan_copy(scans, tmp_path):
    return shutil.copytree(scans, tmp_path / "scans")


@pytest.fixture(scope="session")
def lesions(build_once):
    return build_once("lesions", lambda directory: write_lesions(directory, range(10)))


@pytest.fixture(scope="session")
def speckled(build_once):
    return build_once("speckled", partial(write_speckled_lesions, count=30))


@pytest.fixture(scope="session")
def trained_3d(scans, build_once):
    flags = {"steps_per_epoch": 120, "learning_rate": 0.02}
    return build_once("trained_3d", partial(train_wnet, WNET_3D, scans, **flags))


@pytest.fixture(scope="session")
def trained_2d(lesions, build_once):
    flags = {"steps_per_epoch": 60, "learning_rate": 0.02, "patch_size": [32, 32]}
    return build_once("trained_2d", partial(train_wnet, WNET_2D, lesions, **flags))


@pytest.fixture(scope="session")
def btcv(build_once):
    """A partial copy: seven scans of the paper's training part, and two of its test part."""
    return build_once(
        "btcv", lambda directory: write_btcv(directory, [1, 2, 3, 10, 21, 22, 31, 32, 40])
    )


@pytest.fixture(scope="session")
def trained_cotr(btcv, build_once):
    return build_once(
        "trained_cotr", partial(train_cotr, btcv, steps_per_epoch=250, learning_rate=0.02)
    )


@pytest.fixture(scope="session")
def trained_synapse(btcv, build_once):
    return build_once(
        "trained_synapse", partial(train_dou, SYNAPSE, btcv, steps_per_epoch=80, fold="all")
    )


@pytest.fixture(scope="session")
def acdc(build_once):
    return build_once("acdc", lambda directory: write_acdc(directory, range(1, 11)))


@pytest.fixture(scope="session")
def trained_acdc(acdc, build_once):
    return build_once("trained_acdc", partial(train_dou, ACDC, acdc, steps_per_epoch=60))


@pytest.fixture(scope="session")
def ddti(build_once):
    return build_once("ddti", lambda directory: write_ddti(directory, range(1, 11)))


@pytest.fixture(scope="session")
def trained_thyroid(ddti, build_once):
    return build_once("trained_thyroid", partial(train_swin, ddti, steps_per_epoch=50))


@pytest.fixture(scope="session")
def trained_auto(lesions, build_once):
    flags = TINY_AUTO | {"steps_per_epoch": 50, "learning_rate": 0.03}
    return build_once("trained_auto", partial(run, "training", AUTO, lesions, **flags))
