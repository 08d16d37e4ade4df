import errno
import gzip
import json
import shutil
import struct
import sys
import zlib
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from fault_injection import collect_refusals_under_memory_limit, count_lines, run_in_subprocess
from formats import make_slices, save_series
from hybridseg.errors import UserError
from hybridseg.inference.mask_manifest import DIRECTORY
from hybridseg.inference.windows import WindowInferer
from hybridseg.io.masks import read_mask
from hybridseg.runs.directory import lock_directory
from hybridseg.workflows import inference
from scans import generate_scene
from support import (
    WNET_3D,
    are_tensors_equal,
    compute_dice,
    read_csv,
    read_json,
    read_trainer_state,
    read_weights,
    run,
    train,
    train_wnet,
)


def list_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("data", ["phantoms", "scans"])
def test_training_that_is_killed_anywhere_resumes_to_the_same_weights(data, request, tmp_path):
    trains = train if data == "phantoms" else partial(train_wnet, WNET_3D)
    work = partial(trains, request.getfixturevalue(data), epochs=3, steps_per_epoch=2)
    counts = run_in_subprocess(count_lines, partial(work, unbroken := tmp_path / "unbroken"))
    rng, steps = np.random.default_rng(0), set()
    for number, part in enumerate(["anywhere", "saving"] * 5):
        directory, point = tmp_path / str(number), (part, int(rng.integers(1, counts[part])))
        with pytest.raises(BrokenProcessPool):
            run_in_subprocess(count_lines, partial(work, directory), point)
        if (directory / "models/model.pt").exists():
            assert read_weights(directory).keys() == read_weights(unbroken).keys()
        if (directory / "checkpoints/last.pt").exists():
            steps.add(read_trainer_state(directory)["step"])
        run_in_subprocess(work, directory)
        assert are_tensors_equal(read_weights(directory), read_weights(unbroken)), point
        assert are_tensors_equal(
            read_trainer_state(directory)["network"], read_trainer_state(unbroken)["network"]
        ), point
        file_sets = [
            {p for p in list_files(f) if p.parts[0] != "logs"} for f in (directory, unbroken)
        ]
        assert file_sets[0] == file_sets[1], point
    assert len(steps) > 1


def fill_disk_at(monkeypatch, name, after=0):
    """Simulate a full disk once the file ``name`` has been written ``after`` times."""
    replace, calls = Path.replace, []

    def replace_or_fail(source, target):
        calls.extend([target] * target.match(name))
        if len(calls) > after:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    return calls


def test_full_disk_stops_training_and_it_resumes(phantoms, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_disk_at(patch, "last.pt", after=2)
        with pytest.raises(UserError, match=r"last\.pt: cannot be written \(No space"):
            train(phantoms, directory := tmp_path / "run")
    assert read_trainer_state(directory)["step"] == 4
    masks = run("inference", directory, phantoms / "images/eye00.png", tmp_path / "masks")
    assert "has not finished" in (masks / "report.html").read_text()
    assert are_tensors_equal(
        read_weights(train(phantoms, directory)), read_weights(train(phantoms, tmp_path / "b"))
    )
    run("inference", directory, phantoms / "images/eye00.png", masks)
    assert "has not finished" not in (masks / "report.html").read_text()


def test_full_disk_aborts_batch_immediately(trained, phantoms, tmp_path, monkeypatch):
    tried = fill_disk_at(monkeypatch, "*_seg.png", after=2)
    with pytest.raises(UserError, match=r"eye02_seg\.png: cannot be written"):
        run("inference", trained, phantoms / "images", tmp_path)
    assert len(tried) == 3
    assert {p.name for p in tmp_path.iterdir()} == {DIRECTORY, "eye00_seg.png", "eye01_seg.png"}


@pytest.mark.parametrize("command", ["inference", "evaluation"])
def test_second_command_in_one_directory_is_refused(command, trained, phantoms, tmp_path):
    with (
        lock_directory(tmp_path, Path(DIRECTORY)),
        pytest.raises(UserError, match="another command"),
    ):
        run(command, trained, phantoms, tmp_path)


@pytest.fixture
def segmented(monkeypatch):
    """The names of the masks that were computed since the last look."""
    written, write = [], inference.write_case_mask

    def record_write(path, *arguments):
        written.append(path.name.partition("_seg")[0])
        return write(path, *arguments)

    monkeypatch.setattr(inference, "write_case_mask", record_write)
    return lambda: [written.pop(0) for _ in range(len(written))]


def test_killed_batch_leaves_complete_masks_and_resumes_with_missing_ones(
    trained, phantoms, tmp_path, segmented
):
    work = partial(run, "inference", trained, phantoms / "images")
    counts = run_in_subprocess(count_lines, partial(work, complete := tmp_path / "whole"))
    for point in np.linspace(0.2, 0.8, 4) * counts["saving"]:
        with pytest.raises(BrokenProcessPool):
            run_in_subprocess(
                count_lines,
                partial(work, directory := tmp_path / str(point)),
                ("saving", int(point)),
            )
        masks = list(directory.glob("*_seg.png"))
        assert all(path.read_bytes() == (complete / path.name).read_bytes() for path in masks)
        work(directory)
        assert len(segmented()) in (6 - len(masks), 7 - len(masks))  # One may lack its record.
        assert list_files(directory) == list_files(complete)


def test_batch_recomputes_only_missing_or_stale_masks(trained, dataset, tmp_path, segmented):
    bundle, images, out = (
        shutil.copytree(trained, tmp_path / "run"),
        dataset / "images",
        tmp_path / "o",
    )

    def run_inference(**flags):
        run("inference", bundle, images, out, **flags)
        assert len(read_csv(out / "measurements.csv")) == 6
        return segmented()

    assert len(run_inference()) == 6
    images = images.rename(tmp_path / "moved")
    assert run_inference() == []
    images = images.rename(tmp_path / "moved again")
    shutil.copy(images / "eye00.png", images / "eye05.png")
    assert run_inference() == ["eye05"]
    (out / "eye01_seg.png").unlink()
    shutil.copy(images / "eye00.png", images / "eye04.png")
    assert run_inference() == ["eye01", "eye04"]
    assert len(run_inference(threshold=0.3)) == len(run_inference()) == 6
    torch.save({k: 1.01 * t for k, t in read_weights(bundle).items()}, bundle / "models/model.pt")
    assert len(run_inference()) == 6
    (images / "eye02.png").write_text("broken")
    with pytest.raises(UserError, match=r"eye02\.png"):
        run_inference()
    assert "out of date: eye02_seg.png" in (out / "report.html").read_text()


def test_no_mask_replaces_another_images_or_a_corrected_one_or_an_input(
    trained, phantoms, tmp_path
):
    for patient in (0, 1):
        (tmp_path / str(patient)).mkdir()
        image = shutil.copy(phantoms / f"images/eye0{patient}.png", tmp_path / f"{patient}/a.png")
        out = run("inference", trained, image, tmp_path / "out")
    first, second = (read_mask(out / name)[0] for name in ("a_seg.png", "a_png_seg.png"))
    assert (
        compute_dice(first, read_mask(phantoms / "labels/eye00.png")[0])
        > 0.7
        > compute_dice(first, second)
    )

    assert "as a_seg.png is another file" in (out / "report.html").read_text()
    for kind in ("images", "labels"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        shutil.copy(phantoms / kind / "eye00.png", tmp_path / "data" / kind / "a.png")
    scores = run(
        "evaluation", trained, tmp_path / "data", tmp_path / "s", pred_dir=out, subset="all"
    )
    assert read_json(scores / "metrics.json")["mean"]["dice"] > 0.7

    with Image.open(out / "a_png_seg.png") as mask:
        texts = PngImagePlugin.PngInfo()
        for entry in mask.text.items():
            texts.add_text(*entry)
        mask.paste(1, (0, 0, 9, 9))
        mask.save(out / "a_png_seg.png", pnginfo=texts)
    run("inference", trained, image, out)
    assert read_mask(out / "a_png_seg.png")[0][0, 0] == 1

    before = (out / "a_seg.png").read_bytes()
    shutil.copy(phantoms / "images/eye00.png", out / "a.png")
    (out / "list.json").write_text(json.dumps({"test": ["a.png", "a_seg.png"]}))
    with pytest.raises(UserError, match=r"a_seg\.png: is blank or a mask"):
        run("inference", trained, out / "list.json", out, threshold=0.1)
    assert (out / "a_seg.png").read_bytes() == before


class OutOfMemoryConv(torch.nn.Conv2d):
    max_batch_size = 99

    def forward(self, x):
        if len(x) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


@pytest.mark.parametrize("size", [8, 40])
def test_inferer_reduces_batch_size_on_out_of_memory(size):
    inferer = WindowInferer((8, 8), mirrors=[[], [0], [1]], precision="fp32", margin=None)
    network, image = OutOfMemoryConv(1, 2, 3, padding=1), torch.randn(1, 1, size, size)
    expected = inferer(image, network)
    for network.max_batch_size in (3, 1):
        assert inferer(image, network).allclose(expected, atol=1e-6)


def test_out_of_memory_fails_only_that_image(trained, phantoms, tmp_path, monkeypatch):
    slabs, calls = WindowInferer.iterate_slabs, []

    def fail_first_case(self, image, network, class_count):
        calls.append(small := OutOfMemoryConv(1, 1, 1))
        small.max_batch_size = 0
        return slabs(self, image, small if len(calls) == 1 else network, class_count)

    monkeypatch.setattr(WindowInferer, "iterate_slabs", fail_first_case)
    with pytest.raises(UserError, match=r"eye00\.png: needs more memory"):
        run("inference", trained, phantoms / "images", tmp_path)
    assert len(list(tmp_path.glob("*_seg.png"))) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")
def test_oversized_file_is_refused_from_its_header(tmp_path):
    for name, shape in (("cube", (1100, 1100, 1100)), ("long", (2, 2, 2, 20_000))):
        (header := nibabel.Nifti1Header()).set_data_shape(shape)
        with (tmp_path / f"{name}.nii").open("wb") as file:
            file.write(header.binaryblock)
            file.truncate(352 + 4 * np.prod(shape))  # A sparse file of the full size.
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 4000 4000 4000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4000 4000 4000\nencoding: gzip\n\n"
    )
    datasets = make_slices(*generate_scene(0)[::2])
    for dataset in datasets:
        dataset.Rows = dataset.Columns = 9000
    save_series(tmp_path / "series", datasets)
    (tmp_path / "photo.ppm.gz").write_bytes(gzip.compress(b"P6 20000 20000 255 "))
    Image.new("1", (8, 8)).save(png := tmp_path / "photo.png")
    chunk = b"IHDR" + struct.pack(">II", 9000, 9000) + (content := png.read_bytes())[24:29]
    png.write_bytes(content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:])

    paths = sorted(tmp_path.iterdir())
    messages = run_in_subprocess(collect_refusals_under_memory_limit, paths, 2**29)
    for path, message in zip(paths, messages, strict=True):
        assert message.startswith(f"{path}: is too large")
