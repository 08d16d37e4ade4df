"""The shipped 3D weights, which are a run of nnwnet_3d."""

import numpy as np
import pytest

from hybridseg.errors import UserError
from hybridseg.sharing.package import MAX_ZOO_FILE_BYTES
from scans import generate_scene, load, save
from support import CHECKOUT, get_real_data, read_json, run

BUNDLE = CHECKOUT / "bundles/nnwnet_hippocampus"


def test_it_fits_the_zoo_and_holds_no_local_path():
    assert (BUNDLE / "models/model.pt").stat().st_size < MAX_ZOO_FILE_BYTES
    assert not [path for path in BUNDLE.rglob("*.json") if '"/' in path.read_text()]


def test_crop_is_segmented_and_full_head_is_refused(tmp_path):
    for name, spacing in (("crop", 1.0), ("head", 2.0)):
        shape = (35, 50, 35) if name == "crop" else (90, 110, 90)
        save(tmp_path / f"{name}.nii", *generate_scene(0, shape, (spacing,) * 3)[::2])
    with pytest.raises(UserError, match=r"head.nii: Its field of view is 180 mm.* Crop it"):
        run("inference", BUNDLE, tmp_path, tmp_path / "out")
    # The generated crop has the right size, but no anatomy.
    with pytest.raises(UserError, match=r"crop.nii: It looks like another kind of image"):
        run("inference", BUNDLE, tmp_path / "crop.nii", tmp_path / "out")
    run("inference", BUNDLE, tmp_path / "crop.nii", tmp_path / "out", refuse_unfamiliar=False)
    (mask,) = (tmp_path / "out").glob("*_seg.*")
    assert load(mask).shape == (35, 50, 35)


def test_fine_tuning_on_crops_inherits_the_limit(scans, tmp_path):
    run("training", BUNDLE, scans, tmp_path, init_from=BUNDLE, epochs=1, steps_per_epoch=1)
    assert read_json(tmp_path / "configs/metadata.json")["widest_image_mm"] == 80


def test_published_scores_are_reproduced(tmp_path):
    scores = run("evaluation", BUNDLE, get_real_data("Task04_Hippocampus"), tmp_path)
    summary = read_json(scores / "metrics.json")
    assert summary["cases"] == 42
    dice_scores = [scores["dice"] for scores in summary["classes"].values()]
    assert np.array(dice_scores) == pytest.approx([0.899, 0.883], abs=1e-3)
