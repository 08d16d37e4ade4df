import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.training.augment import to_one_hot, warp_batch
from hybridseg.training.body_augment import RandBodyAffine, RandClassIntensity, RandElastic
from hybridseg.training.deep_supervision import DeepSupervisionLoss
from hybridseg.training.losses import CrossEntropyDiceLoss

SEEDS = st.integers(0, 2**16)


@given(seed=SEEDS, spacing=st.tuples(*[st.floats(0.5, 8)] * 3))
def test_rotation_preserves_distances_and_handedness(seed, spacing):
    turning = RandBodyAffine(spacing, [], prob=1, zoom=1, stretch=1)
    in_mm = np.diag(spacing) @ turning.draw(3, 0, np.random.default_rng(seed)) / spacing
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-9)
    assert np.linalg.det(in_mm) > 0
    assert not np.allclose(in_mm, np.eye(3))


@given(seed=SEEDS)
def test_elastic_deformation_keeps_label_aligned(seed):
    rng, size = np.random.default_rng(seed), (10, 20, 30)
    labels = torch.from_numpy(np.indices((20, 30, 40)).sum(0).astype(np.uint8)).expand(
        2, -1, -1, -1
    )
    matrices = np.stack([RandBodyAffine((5, 3, 3), [2]).draw(3, 0, rng) for _ in labels])
    moves = RandElastic().draw(2, size, torch.device("cpu"), rng)
    (straight, _), (image, label) = (
        warp_batch(labels[:, None].float(), labels, None, matrices, size, m) for m in (None, moves)
    )
    assert (image - label).abs().max() <= 1.5 + 1e-4  # Half a voxel along each axis.
    assert 0 < (image - straight).abs().mean() < 3


@given(seed=SEEDS)
def test_class_intensity_shifts_organs_uniformly_and_not_background(seed):
    indices = torch.arange(8).repeat_interleave(5).expand(4, 1, 3, 6, -1)
    shifts = RandClassIntensity(prob=1)(
        torch.zeros(4, 2, 3, 6, 40), indices, 8, np.random.default_rng(seed)
    )
    inside = shifts.unflatten(-1, (8, 5))[..., 1:4]
    torch.testing.assert_close(inside, inside[:, :, :1, :1, :, :1].expand_as(inside))
    assert inside[..., 1:, :].any()
    assert not inside[..., 0, :].any()


@given(outputs=st.sampled_from([1, 2, 5]), batch_dice=st.booleans())
def test_indices_give_the_loss_and_gradient_of_their_one_hot_maps(outputs, batch_dice):
    scales = [torch.randn(2, outputs, size, 6, 4, requires_grad=True) for size in (8, 4)]
    indices = torch.randint(max(outputs, 2), (2, 8, 6, 4), dtype=torch.uint8)
    loss = DeepSupervisionLoss(CrossEntropyDiceLoss(batch_dice=batch_dice))
    actual = loss(scales, indices[:, None])
    expected = loss(scales, to_one_hot(indices, torch.arange(max(outputs, 2))))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, scales) for value in (actual, expected))
    )


def test_absent_classes_can_be_left_out_of_the_dice_loss():
    logits, indices = torch.randn(2, 4, 9, 9), torch.randint(2, (2, 1, 9, 9))
    actual, truth = logits.softmax(1)[:, 1], indices[:, 0]
    dice = (2 * (actual * truth).sum() + 1) / (actual.sum() + truth.sum() + 1)
    loss = CrossEntropyDiceLoss(cross_entropy=0, absent_classes=False)
    torch.testing.assert_close(loss(logits, indices), 1 - dice)
    assert loss(logits, 0 * indices) == 0
