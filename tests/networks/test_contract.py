"""The contract of every plain network. A new network adds a row to `NETWORKS`."""

from functools import partial

import pytest
import torch
from torch.optim.swa_utils import update_bn

from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.cotr import CoTr
from hybridseg.networks.doutransnet import DouTransNet
from hybridseg.networks.pda_unet import PDAUNet
from hybridseg.networks.swin_link import SwinLink
from hybridseg.networks.unet import UNet
from hybridseg.networks.wnet import VARIANTS, WNet
from hybridseg.sharing.export import export_network
from hybridseg.training.losses import CrossEntropyDiceLoss

NETWORKS = [
    pytest.param(UNet, (3, 32, 48), 953_155, id="unet_2d"),
    pytest.param(
        partial(UNet, 1, strides=[[1, 2, 2], [2, 2, 2]]), (1, 4, 8, 12), 369_506, id="unet_3d"
    ),
    pytest.param(partial(UNet, backbone="dinov2_small"), (3, 32, 48), 22_095_811, id="unet_dinov2"),
    pytest.param(PDAUNet, (1, 32, 40), 945_927, id="pda_unet"),
    pytest.param(partial(WNet, 2, 3), (3, 32, 48), 7_044_042, id="wnet_2d"),
    pytest.param(partial(WNet, **VARIANTS[3]["3D-S"]), (1, 16, 16, 16), 20_177_994, id="wnet_3d"),
    pytest.param(partial(CoTr, widths=(8, 12, 24), layers=2), (1, 16, 32, 48), 157_064, id="cotr"),
    pytest.param(
        partial(DouTransNet, image_size=(32, 48), layers=1),
        (1, 32, 48),
        21_312_141,
        id="doutransnet",
    ),
    pytest.param(partial(SwinLink, encoder="T"), (3, 224, 224), 35_338_043, id="swin_link"),
]
pytestmark = pytest.mark.parametrize(("build", "shape", "parameter_count"), NETWORKS)


def make_batch(shape):
    """Return a random batch. BatchNorm needs two samples if the coarsest map has few pixels."""
    return torch.randn(1 if shape[-1] > 100 else 2, *shape)


def test_parameter_count(build, shape, parameter_count):
    with torch.device("meta"):
        assert sum(p.numel() for p in build().parameters()) == parameter_count


def test_output_has_a_channel_per_class_and_every_parameter_has_a_gradient(
    build, shape, parameter_count
):
    network, image = build(num_classes=3), make_batch(shape)
    scales = getattr(network, "scales", lambda image: [network(image)])(image)
    assert scales[0].shape == (len(image), 3, *shape[1:])
    sum(logits.square().mean() for logits in scales).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


def test_shape_error_names_a_valid_size(build, shape, parameter_count):
    with torch.device("meta"), pytest.raises(ValueError, match=str(list(shape[1:]))[1:-1]):
        build()(torch.randn(1, shape[0], *(size - 1 for size in shape[1:])))


@pytest.mark.slow
def test_overfits_one_sample(build, shape, parameter_count):
    network, image = build(num_classes=2), make_batch(shape)
    block = 4 if shape[-1] < 100 else 32
    image = image[..., ::block, ::block].repeat_interleave(block, -2).repeat_interleave(block, -1)
    target = torch.cat([image[:, :1] <= 0, image[:, :1] > 0], 1).float()
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.01), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(CrossEntropyDiceLoss()(network(image), target))
        losses[-1].backward()
        optimizer.step()
        if losses[-1] < 0.4 * losses[0]:
            break
    assert losses[-1] < 0.4 * losses[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
def test_fused_network_matches_eager(build, shape, parameter_count, precision, tolerance):
    network, image = build(), make_batch(shape)
    update_bn([image], network)  # Sets non-trivial BatchNorm statistics.
    fused = FusedNetwork(network, precision)
    assert network.training
    assert not any("BatchNorm" in type(module).__name__ for module in fused.modules())
    expected = network.eval()(image)
    assert (fused(image) - expected).norm() < tolerance * expected.norm()


@pytest.mark.slow
def test_exported_program_matches_eager(build, shape, parameter_count):
    network, image = build(), torch.randn(1, *shape)
    program = export_network(network, list(shape))
    torch.testing.assert_close(program.module()(image), network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_matches_eager(build, shape, parameter_count):
    network, image = build().eval(), torch.randn(1, *shape)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image))
