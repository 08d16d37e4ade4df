"""Losses, batches, plans and scores with ignored voxels, unannotated classes and regions."""

from itertools import islice

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from torch.nn import functional as F

from hybridseg.data.classes import Classes
from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.planning.measure import measure_case
from hybridseg.training.augment import RandPlanarAffine, to_class_indices, to_one_hot
from hybridseg.training.body_augment import RandClassIntensity
from hybridseg.training.dataset import PreparedDataset
from hybridseg.training.deep_supervision import DeepSupervisionLoss
from hybridseg.training.losses import CrossEntropyDiceLoss
from hybridseg.training.sampling import ForegroundPatchSampler, RandomPatchSampler
from hybridseg.transforms.grid import GridTransform
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.restore import RestoreMaskd
from hybridseg.transforms.sparse_labels import fill_ignored, resample_sparse_label
from hybridseg.transforms.uncertainty import ProbabilityMaps
from scans import save

LOSSES = [CrossEntropyDiceLoss(), DiceCELoss(to_onehot_y=True, softmax=True)]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=["own", "monai"])
NESTED = torch.tensor([[0.0, 1, 1], [0, 0, 1]])
LABELS = {"0": "background", "1": "outer", "2": "inner"}


def compute_gradient(loss, logits, *targets):
    logits = logits.clone().requires_grad_()
    value = DeepSupervisionLoss(loss)(logits, *targets)
    value.backward()
    assert value.isfinite()
    return logits.grad


def build_grid(original, shape=None):
    return GridTransform(original, tuple(slice(0, size) for size in original), shape or original)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("is_soft", [False, True])
def test_masked_loss_equals_the_loss_of_the_annotated_part(channel_count, is_soft):
    class_count = max(channel_count, 2)
    logits = torch.randn(2, channel_count, 8, 6)
    target = torch.randint(class_count, (2, 1, 8, 6), dtype=torch.uint8)
    expected = CrossEntropyDiceLoss()(logits[:, :, :3], target[:, :, :3])
    target[:, :, 3:] = class_count
    target = to_one_hot(target[:, 0], torch.arange(class_count + 1)) if is_soft else target
    actual = CrossEntropyDiceLoss()(logits, target, torch.ones(2, class_count, dtype=torch.bool))
    torch.testing.assert_close(actual, expected)


@each_loss
@pytest.mark.parametrize(("channel_count", "regions"), [(1, ()), (3, ()), (3, (NESTED,))])
def test_ignored_voxels_get_no_gradient(loss, channel_count, regions):
    class_count = max(channel_count, 2)
    logits, annotated = torch.randn(2, channel_count, 8, 6), torch.ones(2, class_count).bool()
    target = torch.randint(class_count + 1, (2, 1, 8, 6), dtype=torch.uint8)
    gradient = compute_gradient(loss, logits, target, annotated, *regions)
    assert gradient.any(1, keepdim=True).equal(target != class_count)
    assert not compute_gradient(loss, logits, target * 0 + class_count, annotated, *regions).any()


@each_loss
def test_unannotated_class_is_as_good_as_background(loss):
    target, annotated = torch.randint(2, (1, 1, 8, 6)).byte(), torch.tensor([[True, True, False]])
    as_background = 8 * to_one_hot(target[:, 0], torch.arange(3))
    wrapper = DeepSupervisionLoss(loss)
    expected = wrapper(as_background, target, annotated)
    torch.testing.assert_close(wrapper(as_background[:, [2, 1, 0]], target, annotated), expected)
    assert wrapper(as_background[:, [0, 2, 1]], target, annotated) > expected + 1
    assert wrapper(as_background[:, [2, 1, 0]], target, annotated | True) > expected + 1


def test_regions_have_independent_sigmoids():
    logits, target = torch.randn(2, 3, 8, 6), torch.randint(3, (2, 1, 8, 6)).byte()
    truth, annotated = torch.cat([target > 0, target == 2], 1).float(), torch.ones(2, 3).bool()
    expected = F.binary_cross_entropy_with_logits(logits[:, 1:] - logits[:, :1], truth)
    actual = CrossEntropyDiceLoss(dice=0)(logits, target, annotated, NESTED)
    torch.testing.assert_close(actual, expected)
    annotated[0, 2] = False
    for loss in LOSSES:
        gradient = compute_gradient(loss, logits, target, annotated, NESTED)
        assert gradient.flatten(2).any(2).tolist() == [[True, True, False], [True] * 3]


def test_mask_has_the_innermost_predicted_region():
    log_odds = torch.tensor([[[-1.0, 9, 9, -3]], [[-2, -0.1, 0.1, 2]]])
    case = {"pred": F.pad(log_odds, (0, 0, 0, 0, 1, 0)) + 5, "grid": build_grid((1, 4))}
    restored = RestoreMaskd(LABELS, regions=[[1, 2], [2]])(case)
    assert restored["pred"].tolist() == [[0, 1, 2, 2]]
    maps = ProbabilityMaps(restored)
    probabilities = np.stack([maps.compute_probability(index) for index in (1, 2)]) / 255
    np.testing.assert_allclose(probabilities, log_odds.sigmoid(), atol=0.003)
    assert maps.uncertainty[0, 1] > 240 > maps.uncertainty[0, 3]


@pytest.mark.parametrize("sampler", [RandomPatchSampler, ForegroundPatchSampler])
def test_every_patch_has_annotated_pixels_that_contrast_does_not_reveal(sampler):
    label, ignored = np.zeros((90, 90), np.uint8), np.ones((90, 90), bool)
    label[10:14, 10:14], ignored[10:14, 10:14], ignored[70:74, 60:64] = 1, False, False
    case = {"image": torch.zeros(1, 90, 90), "label": label, "ignored": ignored, "notes": []}
    case |= {"ignored_fraction": 0.9, "annotated_ids": (1,), "grid": build_grid(label.shape)}
    case |= {"files": {"label": "a.png"}, "content": []}
    batches = sampler(
        dataset=PreparedDataset([case], lambda case: case, LABELS),
        patch_size=(16, 16),
        batch_size=6,
        geometry=RandPlanarAffine(0),
        intensity=None,
        contrast=RandClassIntensity(prob=1),
    )
    for batch in islice(batches, 5):
        indices = to_class_indices(batch["label"]).flatten(1)
        assert ((indices != 3).sum(1) <= 16).all()
        assert (indices != 3).any(1).all()
        assert batch["annotated"].tolist() == [[True, True, False]] * 6
        assert not batch["image"].any()


@pytest.mark.parametrize("size", [64, 32, 16, 13])
def test_thin_scribbles_survive_a_coarser_grid(size):
    label, ignored = np.zeros((64, 64), np.uint8), np.ones((64, 64), bool)
    label[12, 8:56], ignored[[12, 44], 8:56] = 1, False
    case = {"ignored": ignored, "grid": build_grid(label.shape, (size, size))}
    counts = np.bincount(resample_sparse_label(case, label, 2).ravel())
    assert (0.6 * size <= counts[:2]).all()
    assert (counts[:2] <= 2 * size).all()


def test_fill_does_not_extend_a_structure_through_an_unannotated_half():
    label, ignored = np.zeros((100, 20), np.uint8), np.zeros((100, 20), bool)
    label[10:20, 5:15], ignored[20:] = 1, True
    assert np.flatnonzero(fill_ignored(label, ignored).any(1)).tolist() == list(range(10, 25))


@pytest.mark.parametrize("axis", [0, 2])
def test_every_fourth_slice_gives_the_measures_of_the_full_label(tmp_path, axis):
    positions = np.indices((32, 32, 32))
    label = (np.linalg.norm(positions - 15.3, axis=0) < 10).astype(np.uint8)
    image = save(tmp_path / "a.nii.gz", (10 + 90 * label).astype(np.int16), np.eye(4))
    case, ignored = LoadCased(None)({"image": image}), positions[axis] % 4 > 0
    full = measure_case(case | {"label": label})
    sparse = measure_case(case | {"label": label * ~ignored, "ignored": ignored})
    for key in ("thickness", "size", "chords"):
        actual, expected = (measures["structures"]["1"][key] for measures in (sparse, full))
        np.testing.assert_allclose(actual, expected, rtol=0.15)
    assert sparse["structures"]["1"]["stray_size"] == 0
    assert (sparse["gaps"], sparse["intensities"]) == (full["gaps"], full["intensities"])


def test_ignored_slices_count_in_no_score_and_add_no_surface():
    label, pred = np.zeros((2, 9, 30, 30), np.uint8)
    label[:, 5:25, 5:25], pred[:, 5:25, 5:28] = 1, 1
    ignored = np.ones(label.shape, bool)
    ignored[4], pred[0] = False, 1
    (expected,) = MetricAccumulator(["background", "a"]).add("case", pred[4], label[4])
    (actual,) = MetricAccumulator(["background", "a"]).add("case", pred, label, ignored=ignored)
    assert actual.scores == pytest.approx(expected.scores)
    (scribble,) = MetricAccumulator(["background", "a"]).add("b", pred, label, ignored=label == 0)
    assert (scribble.scores["dice"], scribble.scores["hd95"]) == (1, None)


def test_regions_are_scored_whole_and_unannotated_classes_not_at_all():
    classes, label = Classes(LABELS, [[1, 2], [2]]), np.array([[0, 1, 1, 1]])
    accumulator = MetricAccumulator(classes.names, members=list(classes.regions.values()))
    rows = accumulator.add("case", np.array([[0, 1, 2, 2]]), label, unannotated=["inner"])
    assert [row.outcome for row in rows] == ["found", "not annotated"]
    summary = accumulator.summarize()
    assert (summary["cases"], summary["mean"]["dice"], summary["pooled"]["dice"]) == (1, 1, 1)
