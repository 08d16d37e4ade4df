import re
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from formats import WRITERS, reorient_volume
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.preprocess import Preprocessd
from hybridseg.transforms.restore import RestoreMaskd
from hybridseg.transforms.uncertainty import ExpectedDice
from scans import generate_heart, generate_scene, load, save
from support import BUNDLE, read_csv, read_json, run
from ultrasound import generate_screen, make_dicom, save_dicom

BOTH = {"save_probabilities": True, "save_uncertainty": True}


def compute_uncertainty(*slabs):
    expected = ExpectedDice(max(len(slabs[0]), 2), threshold=0.0)
    for slab in slabs:
        expected.add(slab)
    return expected.compute_uncertainty()


@given(seed=st.integers(0, 99), depth=st.integers(1, 6), sharpness=st.floats(1, 6))
def test_uncertainty_is_the_dice_lost_against_labels_that_the_probabilities_draw(
    seed, depth, sharpness
):
    torch.manual_seed(seed)
    logits = sharpness * torch.randn(3, 6, 40, 40)
    mask = logits.argmax(0)
    label = torch.distributions.Categorical(logits=logits.movedim(0, -1)).sample()
    dice = [
        2 * ((mask == c) & (label == c)).sum() / ((mask == c).sum() + (label == c).sum())
        for c in (1, 2)
    ]
    assert compute_uncertainty(*logits.split(depth, 1)) == pytest.approx(
        1 - np.mean(dice), abs=0.02
    )


def test_unpredicted_class_is_weighted_by_its_probability():
    logits = torch.zeros(3, 10, 10)
    logits[0], logits[1, :5] = 20, 40
    assert compute_uncertainty(logits) < 1e-6
    logits[2, 9, 9] = 19.999
    assert compute_uncertainty(logits) == pytest.approx(1 / 3, abs=1e-3)
    assert compute_uncertainty(torch.full((1, 5, 5), -20.0)) == 1


def test_small_structure_in_large_scan_is_sampled():
    logits = torch.full((1, 40, 300, 300), -20.0)
    logits[0, 7, 101, 203] = 20
    assert compute_uncertainty(logits) < 1e-6


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 2)])
def test_threshold_holds_for_one_output_and_for_two(tmp_path, shape):
    path = tmp_path / ("a.png" if len(shape) == 2 else "a.nii")
    values = np.arange(1, 1 + 4 ** len(shape), dtype="u1").reshape([4] * len(shape))
    Image.fromarray(values).save(path) if len(shape) == 2 else save(path, values, np.eye(4))
    case = Preprocessd()(LoadCased(None)({"image": path}))
    odds, restore = case["image"][:1], RestoreMaskd({"0": "background", "1": "a"}, threshold=0.3)
    one, two = (restore(case | {"pred": p})["pred"] for p in (odds, torch.cat([-odds, odds]) / 2))
    assert np.array_equal(one, two)
    assert one.sum() == (odds.sigmoid() > 0.3).sum() > (odds > 0).sum()


def check_maps(mask, ids, probabilities, uncertainty, tolerance=0.005):
    chances = np.stack([1 - sum(probabilities), *probabilities])
    assert chances.shape[1:] == uncertainty.shape == mask.shape
    assert mask.any()
    assert np.max(probabilities) <= 1
    assert (np.array([0, *ids])[chances.argmax(0)] != mask).mean() < tolerance
    second, best = np.sort(chances, 0)[-2:]
    assert np.abs(1 - (best - second) - uncertainty).max() < 0.02
    assert uncertainty.max() > 0.3 > uncertainty.mean()


@pytest.mark.parametrize("name", ["turned", "series"])
def test_volume_maps_align_with_mask(trained_3d, tmp_path, name):
    image, _, affine = generate_scene(50, shape=(29, 23, 14), spacing=(1.5, 1.7, 3.0))
    image[:3] = 0
    image, affine = reorient_volume(
        image, affine, *[(2, 0, 1), (-1, 1, -1)] if name == "turned" else [(0, 1, 2), (-1, -1, 1)]
    )
    path = (
        save(tmp_path / "a.nii", image, affine)
        if name == "turned"
        else WRITERS[name](tmp_path / "a", image, affine)
    )
    out = run("inference", trained_3d, path, tmp_path / "out", **BOTH)
    files = [
        out / f"a_seg{end}.nii.gz"
        for end in ("", "_probability_2", "_probability_300", "_uncertainty")
    ]
    mask, *probabilities, uncertainty = map(load, files)
    check_maps(mask, (2, 300), probabilities, uncertainty)
    assert all(np.array_equal(nibabel.load(f).affine, nibabel.load(files[0]).affine) for f in files)
    assert (
        pytest.approx(probabilities[0])
        == SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(files[1])).T
    )


def test_each_frame_has_its_maps(trained_acdc, trained_thyroid, tmp_path):
    frames = [generate_heart(30, squeeze) for squeeze in (1.0, 0.8)]
    cine = save(tmp_path / "cine.nii", np.stack([f[0] for f in frames], -1), frames[0][2])
    save_dicom(
        loop := tmp_path / "loop.dcm",
        make_dicom(np.stack([generate_screen(n)[0] for n in (70, 71)])),
    )
    for bundle, path, ids in ((trained_acdc, cine, (1, 2, 3)), (trained_thyroid, loop, (1,))):
        out = run("inference", bundle, path, tmp_path / "out", **BOTH)
        ends = ["", *(f"_probability_{i}" for i in ids), "_uncertainty"]
        mask, *probabilities, uncertainty = (load(out / f"{path.stem}_seg{e}.nii.gz") for e in ends)
        check_maps(mask, ids, probabilities, uncertainty)


@pytest.fixture
def image_directory(phantoms, tmp_path):
    return shutil.copytree(phantoms / "images", tmp_path / "photos")


def test_2d_maps_are_gray_and_never_listed_as_inputs(trained, image_directory, phantoms, tmp_path):
    names = sorted(path.stem for path in image_directory.iterdir())
    for _ in range(2):
        run("inference", trained, image_directory, image_directory, threshold=0.5, **BOTH)
    assert len(list(image_directory.glob("*.png"))) == 4 * len(names)
    ends = "", "_probability_1", "_uncertainty"
    mask, probability, uncertainty = (
        np.array(Image.open(image_directory / f"{names[0]}_seg{e}.png")) for e in ends
    )
    check_maps(mask, (1,), [probability / 255], uncertainty / 255)
    assert probability[0, 0] == uncertainty[0, 0] == 0  # Outside the field of view.
    scores = run("evaluation", BUNDLE, phantoms, tmp_path / "scores", pred_dir=image_directory)
    assert read_json(scores / "metrics.json")["mean"]["dice"] > 0.5


def test_maps_are_added_later_and_never_go_stale(trained, image_directory, tmp_path, captured_log):
    image, out = min(image_directory.iterdir()), tmp_path / "out"
    file = out / f"{image.stem}_seg_probability_1.png"
    assert len(list(run("inference", trained, image, out).glob("*.png"))) == 1
    run("inference", trained, image, out, save_probabilities=True)
    first = file.read_bytes()
    captured_log.clear()
    run("inference", trained, image, out)
    assert "1 of 1 masks are up to date" in captured_log.text
    run("inference", trained, image, out, quality="fast")
    assert file.read_bytes() != first
    file.unlink()
    run("inference", trained, image, out, quality="fast", save_probabilities=True)
    assert file.exists()

    Image.new("L", (4, 4)).save(file)
    with pytest.raises(UserError, match=r"probability_1.png: is not an untouched map"):
        run("inference", trained, image, out, save_probabilities=True)
    assert Image.open(file).size == (4, 4)


def test_map_of_removed_class_is_deleted(trained_3d, trained_acdc, tmp_path):
    path = save(tmp_path / "a.nii", *generate_scene(50)[::2])
    out = run("inference", trained_3d, path, tmp_path / "out", save_probabilities=True)
    run("inference", trained_acdc, path, out, refuse_unfamiliar=False)
    assert [file.name for file in out.glob("*_probability_*")] == ["a_seg_probability_2.nii.gz"]


def test_most_uncertain_cases_are_listed_first_and_score_lowest(trained_3d, tmp_path):
    noises = np.random.default_rng(0).permutation(np.linspace(0, 70, 10))
    for number, noise in enumerate(noises):
        image, label, affine = generate_scene(60 + number)
        image = image + np.random.default_rng(number).normal(0, noise, image.shape)
        save(tmp_path / f"data/images/{number}.nii", image.astype("f4"), affine)
        save(tmp_path / f"data/labels/{number}.nii", label, affine)
    flags = {"refuse_unfamiliar": False}
    out = run("inference", trained_3d, tmp_path / "data/images", tmp_path / "out", **flags)
    uncertainties = {
        row["image"]: float(row["uncertainty"]) for row in read_csv(out / "measurements.csv")
    }
    shown = re.findall(r"<strong>(\d\.nii)</strong>", (out / "report.html").read_text())
    assert shown == sorted(uncertainties, key=uncertainties.get, reverse=True) != sorted(shown)

    scores = run("evaluation", trained_3d, tmp_path / "data", tmp_path / "scores", **flags)
    assert {
        r["case"][-5:]: float(r["uncertainty"]) for r in read_csv(scores / "cases.csv")
    } == uncertainties
    assert read_json(scores / "metrics.json")["uncertainty"]["spearman"] > 0.7
    assert "least certain" in (scores / "report.html").read_text()
