import pytest
import torch
from monai import losses
from torch import nn

from hybridseg.training import muon
from hybridseg.training.deep_supervision import DeepSupervisionLoss
from hybridseg.training.losses import CrossEntropyDiceLoss
from hybridseg.training.muon import Muon
from hybridseg.training.schedule import WarmupPolySchedule


def test_loss_equals_monais():
    smooth = {"smooth_nr": 1, "smooth_dr": 1, "batch": True}
    logits, target = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8).softmax(1)
    expected = losses.DiceCELoss(include_background=False, softmax=True, **smooth)(logits, target)
    torch.testing.assert_close(CrossEntropyDiceLoss()(logits, target), expected)
    logit, fraction = logits[:, :1], target[:, :1]
    expected = losses.DiceCELoss(sigmoid=True, **smooth)(logit, fraction)
    torch.testing.assert_close(
        CrossEntropyDiceLoss()(logit, torch.cat([1 - fraction, fraction], 1)), expected
    )


def test_deep_supervision_of_each_sample_equals_monais():
    target = torch.randn(2, 3, 4, 16, 16).softmax(1)
    scales = [torch.randn(2, 3, *shape) for shape in ((4, 16, 16), (4, 8, 8), (2, 4, 4))]
    monai_loss = losses.DeepSupervisionLoss(
        losses.DiceCELoss(include_background=False, softmax=True)
    )
    actual_loss = DeepSupervisionLoss(CrossEntropyDiceLoss(batch_dice=False, smooth=1e-5))
    torch.testing.assert_close(actual_loss(scales, target), monai_loss(scales, target) / 1.75)


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (32, 8, 1, 1)])
def test_muon_moves_kernels_as_pytorchs_moves_matrices_and_the_rest_as_adamw(shape):
    kernel, bias = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(5))
    matrix, other = (
        nn.Parameter(kernel.detach().flatten(1).clone()),
        nn.Parameter(bias.detach().clone()),
    )
    start = matrix.detach().clone()
    optimizers = [
        Muon([kernel, bias], lr=0.01, weight_decay=0.1),
        torch.optim.Muon([matrix], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([other], 0.01, (0.9, 0.99), weight_decay=0),
    ]
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn(shape), torch.randn(5)
        matrix.grad, other.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (matrix - start).norm()
    torch.testing.assert_close(bias, other)


def test_schedules():
    assert [WarmupPolySchedule(0.1)(p) for p in (0.05, 0.5, 1)] == pytest.approx([0.5, 0.5, 0])
    assert [WarmupPolySchedule(decay=0)(p) for p in (0, 0.5, 1)] == [1, 1, 1]


@pytest.mark.parametrize("shape", [(3, 8, 16), (2, 24, 648), (1, 72, 8)])
@pytest.mark.parametrize("rank", [2, 8])
def test_gram_iteration_matches_newton_schulz(shape, rank, monkeypatch):
    matrices = torch.randn(*shape[:2], rank) @ torch.randn(shape[0], rank, shape[2])
    matrices += 1e-3 * torch.randn(shape)
    actual = muon.orthogonalize(matrices)
    monkeypatch.setattr(muon, "MIN_GRAM_ASPECT", float("inf"))
    expected = muon.orthogonalize(matrices.double())
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_orthogonalization_ignores_denormal_momentum():
    matrices = torch.randn(1, 8, 32)
    matrices[0, 0] *= 1e-25
    assert not muon.orthogonalize(matrices)[0, 0].any()
