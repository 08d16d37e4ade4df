"""The shipped weights, on a real fundus image and, if available, on real data sets."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from skimage import data

from hybridseg.io.masks import read_mask
from support import BUNDLE, compute_dice, get_real_data, read_json, run


@pytest.mark.slow
def test_other_cameras_give_the_same_vessels(tmp_path):
    fundus = Image.fromarray(data.retina())
    wide = ImageOps.expand(fundus.resize((2300, 2300)), (600, 0))
    cameras = {  # Each variant has the bounding box of the original image in it.
        "original": (fundus, None),
        "small": (fundus.resize((565, 565), Image.Resampling.LANCZOS), None),
        "wide": (wide, (600, 0, 2900, 2300)),
        "dim": (ImageEnhance.Brightness(fundus).enhance(0.5), None),
        "on_paper": (ImageOps.expand(fundus, 200, "white"), (200, 200, 1611, 1611)),
        "green_only": (fundus.getchannel("G"), None),
    }
    for name, (variant, _) in cameras.items():
        variant.save(tmp_path / f"{name}.bmp")
    run("inference", BUNDLE, tmp_path, tmp_path / "masks")

    reference = read_mask(tmp_path / "masks/original_seg.png")[0].T
    assert 0.05 < reference.mean() < 0.15
    for name, (variant, box) in cameras.items():
        mask = Image.open(tmp_path / f"masks/{name}_seg.png")
        assert mask.size == variant.size
        assert compute_dice(np.array(mask.resize(fundus.size, box=box)), reference) > 0.85, name


@pytest.mark.parametrize(("name", "case_count"), [("DRIVE", 20), ("STARE", 5), ("HRF_half", 6)])
def test_published_scores_are_reproduced(tmp_path, name, case_count):
    summary = read_json(run("evaluation", BUNDLE, get_real_data(name), tmp_path) / "metrics.json")
    published = read_json(BUNDLE / "configs/metadata.json")["eval_metrics"]
    assert summary["cases"] == case_count
    expected = published[f"{name.partition('_')[0].lower()}_pooled_dice"]
    assert summary["pooled"]["dice"] == pytest.approx(expected, abs=5e-4)
