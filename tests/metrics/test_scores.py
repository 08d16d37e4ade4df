import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from monai import metrics
from scipy import ndimage

from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.metrics.overlap import Confusion
from hybridseg.metrics.ranking import Ranking

NAMES = ["background", "vessel"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(shape=st.lists(st.integers(4, 24), min_size=2, max_size=3), seed=st.integers(0, 999))
def test_scores_match_monai(shape, seed):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform(0.5, 4, len(shape))
    options = {"include_background": True, "spacing": spacing.tolist()}
    pred, label = (ndimage.gaussian_filter(rng.normal(size=shape), 1) > 0.05 for _ in range(2))
    assume(pred.any() and label.any() and not label.all())
    (row,) = MetricAccumulator(NAMES).add("a", pred, label, spacing=spacing)
    tensors = [torch.from_numpy(mask)[None, None] for mask in (pred, label)]
    confusion = metrics.get_confusion_matrix(*(mask.float() for mask in tensors))
    expected = {
        "dice": metrics.compute_dice(*tensors),
        "iou": metrics.compute_iou(*tensors),
        "hd": metrics.compute_hausdorff_distance(*tensors, **options),
        "hd95": metrics.compute_hausdorff_distance(*tensors, percentile=95, **options),
        "asd": metrics.compute_average_surface_distance(*tensors, symmetric=True, **options),
        "surface_dice": metrics.compute_surface_dice(*tensors, [2.0], **options),
    }
    for name in ("accuracy", "sensitivity", "specificity", "precision"):
        expected[name] = metrics.compute_confusion_matrix_metric(name, confusion)
    for name, value in expected.items():
        assert row.scores[name] == pytest.approx(float(value), abs=1e-4), name


@given(seed=st.integers(0, 999), gap=st.floats(0, 4))
def test_pooled_auc_matches_monai(seed, gap):
    rng = np.random.default_rng(seed)
    label = rng.random(2000) < 0.15
    scores = 2 * rng.normal(size=2000) + gap * label
    pooled = Ranking.from_scores(scores[:500], label[:500]) + Ranking.from_scores(
        scores[500:], label[500:]
    )
    expected = metrics.compute_roc_auc(torch.from_numpy(scores), torch.from_numpy(label))
    assert pooled.compute_auc() == pytest.approx(expected, abs=2e-4)


def test_pixels_outside_the_region_are_ignored():
    label, pred = np.array([[1, 1, 0, 0, 1]]), np.array([[1, 0, 0, 1, 0]])
    (row,) = MetricAccumulator(NAMES).add("a", pred, label, np.array([[1, 1, 1, 0, 0]], bool))
    assert row.scores["dice"] == row.scores["accuracy"] == pytest.approx(2 / 3)
    assert row.scores["specificity"] == 1


def test_mean_includes_missed_and_false_classes_but_not_absent_ones():
    accumulator, empty = MetricAccumulator(NAMES), np.zeros((3, 4), int)
    full = empty + 1
    for pred, label in ((full, full), (empty, full), (full, empty), (empty, empty)):
        accumulator.add("a", pred, label)
    summary = accumulator.summarize()
    assert summary["outcomes"]["vessel"] == {"found": 1, "missed": 1, "false alarm": 1, "absent": 1}
    assert summary["mean"]["dice"] == pytest.approx(1 / 3)
    assert summary["mean"]["hd95"] == pytest.approx(2 * math.hypot(3, 4) / 3)
    assert summary["pooled"]["dice"] == pytest.approx(0.5)


def test_classes_are_scored_separately_in_mm():
    label = np.zeros((20, 20, 12), np.uint8)
    label[2:6, 2:6, 2:5], label[12:18, 12:18, 4:8] = 1, 2
    pred = np.where(np.roll(label, 2, 2) == 1, 1, 0).astype(np.uint8)
    accumulator = MetricAccumulator(["background", "shifted", "missed", "absent"])
    shifted, missed, absent = accumulator.add("a", pred, label, spacing=np.array([1, 1, 3.0]))
    assert shifted.scores["hd"] == shifted.scores["hd95"] == 6
    assert (missed.scores["hd"], missed.scores["surface_dice"]) == (math.hypot(20, 20, 36), 0)
    assert absent.scores["surface_dice"] is None
    assert accumulator.summarize()["distance_unit"] == "mm"


def test_single_slice_volume_scores_like_a_2d_image():
    label = np.zeros((20, 20), np.uint8)
    label[3:15, 3:15] = 1
    pred = np.roll(label, 3, 0)
    (row_2d,) = MetricAccumulator(NAMES).add("a", pred, label)
    (row_3d,) = MetricAccumulator(NAMES).add(
        "a", pred[..., None], label[..., None], spacing=np.ones(3)
    )
    assert row_2d == row_3d


@given(st.integers(0, 999), st.sampled_from([0.0, 0.2, 1.0]))
def test_mpa_and_fwiou_follow_from_the_confusion_matrix(seed, fraction):
    pred, label = (
        np.random.default_rng(seed).random((2, 9, 7)) < np.array([0.4, fraction])[:, None, None]
    )
    present = np.unique(label)
    recalls = [(pred[label == value] == value).mean() for value in present]
    ious = [
        ((pred == s) & (label == s)).sum() / ((pred == s) | (label == s)).sum() for s in present
    ]
    scores = Confusion.from_masks(pred, label, label.size).compute_scores()
    assert scores["mpa"] == pytest.approx(np.mean(recalls))
    assert scores["fwiou"] == pytest.approx(np.dot(ious, [(label == s).mean() for s in present]))
