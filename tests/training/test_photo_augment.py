import numpy as np
import pytest
import torch

from hybridseg.errors import UserError
from hybridseg.training import RandContrastPhase, RandPhotoArtifacts
from hybridseg.training.augment import to_one_hot

OFF = dict.fromkeys(("color_prob", "erase_prob", "mark_prob", "border_prob"), 0.0)


def make_batch():
    """Return bright squares in two different corners, and their labels."""
    labels = torch.zeros(8, 1, 64, 48, dtype=torch.uint8)
    labels[::2, :, 2:18, 2:18] = labels[1::2, :, -18:-2, -18:-2] = 1
    return 4.0 * labels + 0.1 * torch.randn(8, 3, 64, 48), labels


def test_disabled_artifacts_change_nothing():
    images, labels = make_batch()
    new_images, new_labels = RandPhotoArtifacts(**OFF)(images, labels, np.random.default_rng(0))
    torch.testing.assert_close(new_images, images)
    assert new_labels.equal(labels)


def test_erased_foreground_leaves_neither_pixels_nor_labels():
    augment = RandPhotoArtifacts(**OFF | {"erase_prob": 1.0})
    images, labels = augment(*make_batch(), np.random.default_rng(0))
    assert labels.float().mean() < 0.001
    assert (images > 2).float().mean() < 0.001


@pytest.mark.parametrize("name", ["color_prob", "mark_prob"])
def test_colors_and_marks_keep_the_labels(name):
    images, labels = make_batch()
    augment = RandPhotoArtifacts(**OFF | {name: 1.0})
    new_images, new_labels = augment(images, labels, np.random.default_rng(0))
    assert not torch.allclose(new_images, images)
    assert new_labels.equal(labels)


def test_border_is_background_in_both_forms_of_target():
    images, labels = make_batch()
    augment = RandPhotoArtifacts(**OFF | {"border_prob": 1.0})
    indices, fractions = (
        augment(images, target, np.random.default_rng(0))[1]
        for target in (labels, to_one_hot(labels[:, 0], torch.arange(2)))
    )
    assert indices.sum() < labels.sum()
    assert fractions.equal(to_one_hot(indices[:, 0], torch.arange(2)))


def test_contrast_phase_darkens_an_enhanced_organ_but_not_fat_or_bone():
    images = torch.tensor([-100.0, 250, 275]).repeat_interleave(8).expand(1, 1, 8, 24)
    augment = RandContrastPhase(
        prob=0, unenhanced_prob=1, normalisation=[{"scheme": "ct", "mean": 0, "deviation": 1}]
    )
    result = augment(images, (images == 250).to(torch.uint8), 2, np.random.default_rng(0))
    fat, organ, bone = result[0, 0, 4, 4::8].tolist()
    assert (fat, bone) == (-100, 275)
    assert 35 < organ < 145
    with pytest.raises(UserError, match="scheme ct, not zscore"):
        RandContrastPhase(normalisation=[{"scheme": "zscore"}])(images, images, 2, None)
