import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from hybridseg.networks.blocks.mixers import PoolMixer
from hybridseg.networks.blocks.scope_blocks import GlobalBlock, LocalBlock
from hybridseg.networks.ensemble import Ensemble
from hybridseg.networks.wnet import VARIANTS, WNet

SMALL_WIDTHS = (4, 4, 8, 8, 8)
ANISOTROPIC_STRIDES = [[1, 2, 2], [1, 2, 2], [2, 2, 2], [2, 2, 2]]


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("variant", "channels", "classes", "parameters"),
    [
        ("2D", 3, 2, 7_044_042),
        ("2D", 1, 2, 7_043_754),
        ("2D-L", 3, 2, 28_135_946),
        ("3D-S", 1, 2, 20_177_994),
        ("3D-M", 1, 2, 31_381_946),
        ("3D-M", 1, 14, 31_389_398),
        ("3D", 1, 2, 53_233_802),
        ("3D", 1, 14, 53_243_462),
    ],
)
def test_variants_have_the_official_parameter_counts(variant, channels, classes, parameters):
    with torch.device("meta"):
        dims = int(variant[0])
        assert (
            count_parameters(WNet(dims, channels, classes, **VARIANTS[dims][variant])) == parameters
        )


def test_submodules_have_the_official_parameter_counts():
    with torch.device("meta"):
        counts = [count_parameters(module) for module in WNet().children()]
    assert counts == [16_344, 4_065_152, 10_958_320, 6_454_112, 9_846_816, 1_192, 40_010]


@pytest.mark.parametrize("strides", [None, ANISOTROPIC_STRIDES], ids=["2d", "anisotropic"])
@pytest.mark.parametrize(
    "ablation",
    [
        {},
        {"mixer": "convolution"},
        {"mixer": "attention"},
        {"fusion": "add"},
        {"blocks": "convolution"},
        {"blocks": "transformer"},
    ],
    ids=str,
)
def test_every_ablation_gives_five_scales_and_trains_every_parameter(strides, ablation):
    shapes = [(4, 32, 48), (4, 16, 24), (4, 8, 12), (2, 4, 6), (1, 2, 3)]
    shapes = shapes if strides else [shape[1:] for shape in shapes]
    network = WNet(len(shapes[0]), 2, 3, SMALL_WIDTHS, strides, **ablation)
    scales = network.scales(torch.randn(2, 2, *shapes[0]))
    assert [logits.shape for logits in scales] == [(2, 3, *shape) for shape in shapes]
    sum(logits.square().mean() for logits in scales).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []
    assert bool(ablation) == (
        count_parameters(network)
        != count_parameters(WNet(len(shapes[0]), 2, 3, SMALL_WIDTHS, strides))
    )


@pytest.mark.parametrize(
    ("blocks", "counts"), [("hybrid", (13, 12)), ("convolution", (25, 0)), ("transformer", (0, 25))]
)
def test_block_counts(blocks, counts):
    classes = [type(module) for module in WNet(2, widths=SMALL_WIDTHS, blocks=blocks).modules()]
    assert (classes.count(LocalBlock), classes.count(GlobalBlock)) == counts


@pytest.mark.parametrize(("norm", "expected"), [("batch", False), ("instance", True)])
def test_only_instance_norm_keeps_training_samples_independent(norm, expected):
    network, images = WNet(2, widths=SMALL_WIDTHS, norm=norm), torch.randn(2, 1, 64, 64)
    assert torch.allclose(network(images)[:1], network(images[:1]), atol=1e-3) == expected


@given(st.lists(st.integers(1, 6), min_size=2, max_size=3))
def test_pool_mixer_excludes_padding(shape):
    x, pool = torch.randn(2, 3, *shape), (F.avg_pool2d, F.avg_pool3d)[len(shape) - 2]
    total, count = (pool(F.pad(maps, [1, 1] * len(shape)), 3, 1) for maps in (x, x * 0 + 1))
    torch.testing.assert_close(PoolMixer()(x), total / count - x)


@pytest.mark.parametrize(
    "arguments", [{"mixer": "pool"}, {"widths": [8, 8]}, {"strides": [[2, 2]] * 4}]
)
def test_error_names_the_invalid_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        WNet(**arguments)


def test_ensemble_averages_logits():
    ensemble, x = Ensemble(nn.Conv2d(1, 2, 1), 3), torch.randn(1, 1, 4, 4)
    for member in ensemble.members:
        member.reset_parameters()
    torch.testing.assert_close(ensemble(x), sum(member(x) for member in ensemble.members) / 3)
