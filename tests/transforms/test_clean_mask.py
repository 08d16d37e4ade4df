from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import Lambdad
from scipy import ndimage

from hybridseg.errors import UserError
from hybridseg.io.geometry import Geometry
from hybridseg.transforms import CleanMaskd, Postprocessing, Preprocessd, RestoreMaskd

LABELS = {"0": "background", "2": "kidney", "300": "lesion"}


def clean_mask(mask, rules, **case):
    return CleanMaskd(LABELS, rules)({"pred": mask, "notes": [], **case})


def make_case(shape, spacing=1.0):
    image = np.arange(1.0, 1 + np.prod(shape)).reshape(1, *shape)
    geometry = Geometry(shape, np.diag([spacing] * 3 + [1]), None)
    case = {"image": image, "geometry": geometry, "files": {"image": Path("a.nii")}, "notes": []}
    return Preprocessd()(case)


@pytest.mark.parametrize(
    ("rule", "kept_count", "note_count"),
    [
        ({}, 3, 0),
        ({"keep_largest": 1}, 1, 1),
        ({"keep_largest": 2}, 2, 0),
        ({"min_fraction": 0.1}, 2, 0),
        ({"min_size": 8}, 3, 0),
        ({"min_size": 9}, 2, 0),
        ({"min_size": 999}, 0, 1),
    ],
)
def test_rule_removes_components_of_its_class_only(rule, kept_count, note_count):
    mask = np.zeros((12, 9, 3), np.int32)
    mask[0, 0, 0] = mask[3:6, :3] = mask[8:, :3] = 2
    mask[0, 8, 0] = mask[5, 8, 0] = 300
    original = mask.copy()
    case = clean_mask(mask, {"2": rule}, geometry=make_case(mask.shape, 2.0)["geometry"])
    assert np.count_nonzero(case["pred"] == 2) == sum([36, 27, 1][:kept_count])
    assert np.array_equal(case["pred"] == 300, original == 300)
    assert np.array_equal(mask, original)
    assert len(case["notes"]) == note_count


@given(st.integers(0, 999), st.sampled_from([(9, 8), (6, 5, 7), (9, 1, 8)]))
def test_holes_are_those_of_scipy(seed, shape):
    mask = 2 * (np.random.default_rng(seed).random(shape) < 0.75).astype(np.uint8)
    filled = clean_mask(mask, {"2": {"fill_holes": True}})["pred"]
    assert np.array_equal(filled.squeeze() == 2, ndimage.binary_fill_holes(mask.squeeze()))


def test_region_with_another_class_is_not_filled():
    mask = np.full((7, 7), 2)
    mask[1:4, 1:4], mask[2, 2], mask[5, 5] = 0, 300, 0
    filled = clean_mask(mask, {"2": {"fill_holes": True}})["pred"]
    assert np.argwhere(filled != mask).tolist() == [[5, 5]]


def test_each_frame_keeps_its_own_largest_component():
    mask = np.zeros((9, 9, 3), np.uint8)
    mask[:4, :4, 0] = mask[7:, 7:, 1] = 2
    expected = mask.copy()
    mask[8, 0, :2] = 2
    cleaned = clean_mask(mask, {"2": {"keep_largest": 1}}, frames=3)["pred"]
    assert np.array_equal(cleaned, expected)


def test_thresholds_and_cleanup_work_on_slabs_and_before_other_steps():
    logits = torch.zeros(3, 4, 8, 8) - torch.tensor([0, 9, 9]).view(3, 1, 1, 1)
    logits[1, :, :3, :3] = logits[1, 0, 7, 0] = logits[2, :, 5:, 5:] = -0.5
    logits[2, :, :3, :3] = -0.4  # The highest foreground class has its own threshold.
    logits[1, :, 3:6, :2] = -0.5
    steps = [RestoreMaskd(LABELS, {"2": 0.25}), CleanMaskd(LABELS, {"2": {"keep_largest": 1}})]
    pipeline = Postprocessing([*steps, Lambdad("pred", lambda ids: 150 * ids)])
    mask = pipeline(make_case((8, 8, 4)) | {"pred": iter(logits.split(1, 1))})["pred"]
    assert pipeline.accepts_slabs
    assert (np.count_nonzero(mask), mask.max()) == (4 * 3 * 2, 300)
    with pytest.raises(UserError, match="list it after RestoreMaskd"):
        Postprocessing(steps[::-1])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"1": {}}, r"1 is not among the foreground class ids \[2, 300\]"),
        ({"2": {"keep_larges": 1}}, "Did you mean keep_largest"),
        ({"2": {"min_fraction": 10}}, "must be a number from 0 to 1, not 10"),
        ({"2": {"fill_holes": "no"}}, "must be true or false"),
        ({"2": "fill_holes"}, "is like"),
        ([2], "a rule for each class id"),
    ],
)
def test_invalid_rules_are_refused(rules, message):
    with pytest.raises(UserError, match=message):
        CleanMaskd(LABELS, rules)
