import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hybridseg.networks.blocks.dropblock import DropBlock
from hybridseg.networks.blocks.norms import InstanceNorm


def test_instance_norm_matches_pytorch_and_accepts_one_voxel():
    norm, x = InstanceNorm(3), torch.randn(2, 3, 2, 4, 5)
    torch.testing.assert_close(norm(x), nn.InstanceNorm3d(3)(x))
    torch.testing.assert_close(
        norm(x[..., :1, :1, :1]), torch.zeros(2, 3, 1, 1, 1), atol=1e-3, rtol=0
    )


def test_dropblock_drops_full_blocks_per_channel_and_preserves_mean():
    result = DropBlock(0.75, 3)(torch.ones(8, 8, 32, 32))
    dropped = (result == 0).float()
    assert dropped.mean() == pytest.approx(1 - torch.e**-0.25, abs=0.015)  # Blocks may overlap.
    assert result.mean() == pytest.approx(1, abs=1e-4)
    assert not dropped[:, 0].equal(dropped[:, 1])
    full_blocks = (F.avg_pool2d(dropped, 3, 1) == 1).float()
    assert F.max_pool2d(F.pad(full_blocks, (2, 2, 2, 2)), 3, 1).equal(dropped)


def test_dropblock_is_the_identity_in_eval_mode():
    x = torch.randn(1, 2, 8, 8)
    assert DropBlock(0.5, 3).eval()(x).equal(x)
