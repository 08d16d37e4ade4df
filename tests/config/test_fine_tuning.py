"""The learning rate of a fine-tuning on few cases."""

import shutil

import pytest
import torch

from hybridseg.data.phantoms import write_retina_phantoms
from hybridseg.io.atomic import write_json
from hybridseg.runs.layout import METADATA
from support import (
    SIZE,
    WNET_3D,
    are_tensors_equal,
    read_json,
    read_weights,
    run,
    train,
    train_wnet,
)

SHORT = {"epochs": 1, "steps_per_epoch": 3, "fold": "all"}


@pytest.fixture
def parent(trained, tmp_path):
    """A run whose record lists 50 training images."""
    directory = shutil.copytree(trained, tmp_path / "parent")
    record = read_json(directory / "split.json")
    record["inherited"] = [f"{index:020}" for index in range(50 - len(record["train"]))]
    write_json(directory / "split.json", record)
    return directory


@pytest.fixture
def two_photos(tmp_path):
    return write_retina_phantoms(tmp_path / "data", range(20, 22), SIZE)


def get_factor(directory):
    return read_json(directory / METADATA)["initial_weights"]["learning_rate_factor"]


def test_few_cases_lower_the_rate_unless_it_is_set(parent, two_photos, tmp_path):
    rate = read_json(parent / "configs/train.json")["learning_rate"]
    default, explicit = (
        run("training", parent, two_photos, tmp_path / name, init_from=parent, **SHORT | flags)
        for name, flags in {"default": {}, "explicit": {"learning_rate": 0.2 * rate}}.items()
    )
    assert (get_factor(default), get_factor(explicit)) == (0.2, 1)
    torch.testing.assert_close(read_weights(default), read_weights(explicit), rtol=0, atol=1e-5)

    # The repetition of a run with its own rate must not lower that again.
    repeated = run("training", explicit, two_photos, tmp_path / "repeated", init_from=parent)
    assert are_tensors_equal(read_weights(repeated), read_weights(explicit))


@pytest.mark.parametrize("difference", ["classes", "appearance"])
def test_another_task_keeps_the_full_rate(parent, two_photos, tmp_path, difference):
    metadata = read_json(parent / METADATA)
    if difference == "classes":
        metadata["network_data_format"]["outputs"]["pred"]["channel_def"]["2"] = "artery"
    for component in metadata["training_distribution"] if difference == "appearance" else ():
        component["mean"][0]["contrast"] += 10
    write_json(parent / METADATA, metadata)
    tuned = run("training", parent, two_photos, tmp_path / "tuned", init_from=parent, **SHORT)
    assert get_factor(tuned) == 1


def test_training_names_the_included_weights_for_its_kind(phantoms, scans, tmp_path, captured_log):
    train_wnet(WNET_3D, scans, tmp_path / "scans")
    assert "--init_from" not in captured_log.text
    train(phantoms, tmp_path / "fundus", epochs=1, steps_per_epoch=1)
    assert "DATA RUN --init_from pda_unet_retina" in captured_log.text
