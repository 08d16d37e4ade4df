import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.nets import DynUNet, SegResNet
from torch import nn

from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.ensemble import Ensemble


def assert_fused_matches_eager(network, *images):
    state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    fused = FusedNetwork(network, "fp32")
    for image in images:
        torch.testing.assert_close(fused(image), network.eval()(image), atol=1e-4, rtol=1e-4)
    assert all(tensor.equal(state[name]) for name, tensor in network.state_dict().items())
    assert all(parameter.requires_grad for parameter in network.parameters())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    dims=st.sampled_from([2, 3]),
    channels=st.tuples(st.sampled_from([2, 4, 18]), st.sampled_from([2, 8, 20])),
    geometry=st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
    groups=st.integers(1, 2),
    bias=st.booleans(),
    activation=st.sampled_from([nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU()]),
)
def test_packed_convolution_matches_pytorch(dims, channels, geometry, groups, bias, activation):
    layer = (nn.Conv2d if dims == 2 else nn.Conv3d)(*channels, *geometry, groups, bias)
    shapes = ((2, 8, 7, 8), (1, 7, 9, 7), (3, 9, 8, 12))
    images = (torch.randn(batch, channels[0], *size[-dims:]) for batch, *size in shapes)
    assert_fused_matches_eager(nn.Sequential(layer, activation), *images)


def test_shared_layer_is_not_fused_with_an_activation():
    layer = nn.Conv2d(4, 4, 3, padding=1)
    network = nn.Sequential(nn.Sequential(layer, nn.ReLU()), layer)
    assert_fused_matches_eager(network, torch.randn(1, 4, 6, 6))


def test_fused_monai_networks_match_eager():
    unet = DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 16])
    for network in (unet, SegResNet(3, 8, 1, 3)):
        assert_fused_matches_eager(network, torch.randn(1, 1, 16, 16, 16))


def test_ensemble_member_predicts_separately():
    ensemble, image = Ensemble(nn.Conv2d(1, 2, 1), 2), torch.randn(1, 1, 4, 4)
    nn.init.normal_(ensemble.members[1].weight)
    fused = FusedNetwork(ensemble, "fp32")
    torch.testing.assert_close(fused.get_member(1)(image), ensemble.members[1](image))
    torch.testing.assert_close(fused(image), ensemble(image))


@pytest.mark.parametrize("size", [(8, 2), (8, 1), (8, 8, 2), (1, 16, 16), (4, 4), (4, 4, 4)])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (7, 1), (7, 2)])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_first_layer_is_correct_on_a_small_spatial_size(size, kernel, stride, precision):
    layer = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(1, 8, kernel, stride, kernel // 2)
    network, image = nn.Sequential(layer, nn.ReLU()), torch.randn(2, 1, *size)
    actual = FusedNetwork(network, precision)(image)
    torch.testing.assert_close(actual, network.double()(image.double()).float(), atol=0.05, rtol=0)


class HookedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hooked = nn.utils.spectral_norm(nn.Conv2d(4, 4, 1))
        self.sequential = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())

    def forward(self, x):
        x = self.sequential[0](self.hooked(x))
        return x + self.sequential[1](x)


def test_user_hooks_and_indexed_sequentials_are_not_fused():
    network = HookedNetwork()
    network.load_state_dict(HookedNetwork().state_dict())
    assert_fused_matches_eager(network, torch.randn(1, 4, 6, 6))
