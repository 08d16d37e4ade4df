"""Concurrent loading and batches give the results of serial ones."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from hybridseg import Segmenter
from hybridseg.data import prefetch
from hybridseg.errors import UserError
from hybridseg.inference import accumulator, concurrency
from hybridseg.inference.concurrency import map_concurrently
from hybridseg.inference.fused import FusedNetwork
from hybridseg.inference.windows import WindowInferer
from hybridseg.transforms.load import LoadCased
from support import run


@pytest.fixture(autouse=True)
def _restore_threads(monkeypatch):
    monkeypatch.setattr(concurrency, "get_device_memory", lambda device: 2**40)
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def record_threads(monkeypatch, owner, method_name):
    """Return a list that gets, for each call of the method, whether it ran in the main thread."""
    calls, method = [], getattr(owner, method_name)

    def record_call(*arguments):
        calls.append(threading.current_thread() is threading.main_thread())
        return method(*arguments)

    monkeypatch.setattr(owner, method_name, record_call)
    return calls


@pytest.mark.parametrize(
    ("thread_count", "worker_limit", "item_count", "expected"),
    [
        (2, 8, 4, [1, 1, 1, 1]),
        (2, 8, 3, [1, 1, 2]),
        (4, 8, 6, [1, 1, 1, 1, 2, 2]),
        (4, 8, 7, [1] * 7),
        (4, 1, 2, [4, 4]),
        (12, 8, 6, [2] * 6),
        (4, 8, 3, [1] * 3),
        (64, 8, 8, [8] * 8),
        (2, 8, 0, []),
    ],
)
def test_workers_divide_threads(thread_count, worker_limit, item_count, expected):
    torch.set_num_threads(thread_count)
    futures = map_concurrently(
        lambda item: (item, torch.get_num_threads()), range(item_count), worker_limit
    )
    assert [future.result() for future in futures] == list(enumerate(expected))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == thread_count
    assert torch.get_num_threads() == thread_count


def test_closing_cancels_pending_items():
    torch.set_num_threads(2)
    started, thread_count = [], threading.active_count()
    futures = map_concurrently(started.append, range(100), 2)
    next(futures)
    futures.close()
    assert len(started) <= 5
    assert threading.active_count() == thread_count


@settings(max_examples=15)
@given(
    shape=st.lists(st.integers(8, 30), min_size=2, max_size=3),
    mirrors=st.sampled_from([[[]], [[], [0]], [[], [0], [1]]]),
    margin=st.sampled_from([None, 0.5]),
    thread_count=st.integers(2, 5),
)
def test_concurrent_batches_equal_serial_ones(shape, mirrors, margin, thread_count):
    network, image = nn.Conv2d(1, 3, 3, padding=1), torch.randn(1, 1, *shape)
    inferer = WindowInferer((8, 6), 0.5, mirrors, "fp32", margin=margin)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(accumulator.BATCH_PIXELS, "cpu", 200)
        torch.set_num_threads(1)
        expected = inferer(image, network)
        torch.set_num_threads(thread_count)
        assert inferer(image, network).allclose(expected, atol=1e-6)


class UserConv(nn.Conv2d):
    pass


@pytest.mark.parametrize("variant", ["plain", "user_module", "hook", "unaccelerated"])
def test_only_stateless_network_runs_in_workers(variant, monkeypatch):
    network = (UserConv if variant == "user_module" else nn.Conv2d)(1, 2, 1)
    if variant == "hook":
        network.register_forward_hook(lambda *arguments: None)
    calls = record_threads(monkeypatch, FusedNetwork, "forward")
    monkeypatch.setitem(accumulator.BATCH_PIXELS, "cpu", 64)
    torch.set_num_threads(2)
    inferer = WindowInferer((8, 8), 0, accelerate=variant != "unaccelerated")
    inferer(torch.randn(1, 1, 16, 16), network)
    assert calls == [variant != "plain"] * 4


def test_out_of_memory_in_worker_is_retried_serially(monkeypatch):
    network, image = nn.Conv2d(1, 2, 1), torch.randn(1, 1, 16, 16)
    forward = FusedNetwork.forward

    def fail_in_worker(self, x):
        if threading.current_thread() is not threading.main_thread():
            raise torch.OutOfMemoryError
        return forward(self, x)

    monkeypatch.setattr(FusedNetwork, "forward", fail_in_worker)
    monkeypatch.setitem(accumulator.BATCH_PIXELS, "cpu", 64)
    torch.set_num_threads(2)
    logits = WindowInferer((8, 8), 0, precision="fp32")(image, network)
    assert logits.allclose(network(image), atol=1e-6)


def test_grouped_loading_gives_masks_of_segmenter_and_isolates_failures(
    trained_2d, lesions, tmp_path, monkeypatch
):
    images = shutil.copytree(lesions / "images", tmp_path / "images")
    (images / "damaged.png").write_bytes(b"\x89PNG")
    calls = record_threads(monkeypatch, LoadCased, "__call__")
    torch.set_num_threads(2)
    with pytest.raises(UserError, match=r"damaged\.png"):
        run("inference", trained_2d, images, tmp_path / "masks")
    assert sum(calls) <= 1 < len(calls)
    segmenter = Segmenter(trained_2d)
    for image in (lesions / "images").iterdir():
        mask = np.array(Image.open(tmp_path / f"masks/{image.stem}_seg.png"))
        assert np.array_equal(mask, segmenter.case(image)["pred"].T)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".nii.gz", ".mhd"])
def test_large_image_is_decoded_in_calling_thread(suffix, tmp_path, monkeypatch):
    paths = [tmp_path / f"{size}{suffix}" for size in (8, 40)]
    for path, size in zip(paths, (8, 40), strict=True):
        shape = (size, size) if suffix in (".png", ".tif") else (2, size, size)
        sitk.WriteImage(sitk.GetImageFromArray(np.ones(shape, np.uint8)), path)

    def load_image(path):
        LoadCased(None)({"image": path})
        return threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(prefetch, "MAX_GROUPED_PIXELS", 1000)
    torch.set_num_threads(2)
    assert [f.result() for f in prefetch.load_in_groups(load_image, paths)] == [False, True]


def test_out_of_memory_in_group_is_retried_alone():
    def fail_in_worker(item):
        if threading.current_thread() is not threading.main_thread():
            raise UserError("needs more memory") from MemoryError()
        return item

    torch.set_num_threads(2)
    assert [f.result() for f in prefetch.load_in_groups(fail_in_worker, range(3))] == [0, 1, 2]


def test_user_transform_keeps_loading_serial(trained_2d, lesions, tmp_path, monkeypatch):
    overlay = {"+preprocessing#transforms": [{"_target_": "Identityd", "keys": "image"}]}
    calls = record_threads(monkeypatch, LoadCased, "__call__")
    torch.set_num_threads(2)
    run("inference", trained_2d, lesions / "images", tmp_path, overlay)
    assert len(calls) > 1
    assert all(calls)
