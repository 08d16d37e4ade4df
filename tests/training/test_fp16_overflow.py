"""Networks whose activations exceed the range of fp16."""

import copy

import torch
from monai.inferers import SimpleInferer
from torch import nn

from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.ensemble import Ensemble
from hybridseg.training.gradient_step import GradientStep


def build_overflowing_network():
    network = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 1)
    )
    nn.init.normal_(network[0].weight, std=2e4)
    return network


def test_training_continues_exactly_as_in_fp32():
    images, labels = 10 * torch.randn(2, 1, 8, 8), torch.randint(2, (2, 8, 8))
    original, states = build_overflowing_network(), []
    for dtype in (torch.float16, torch.float32):
        optimizer = torch.optim.SGD((network := copy.deepcopy(original)).parameters(), 0.1)
        parts = network, SimpleInferer(), nn.CrossEntropyLoss(), optimizer
        step = GradientStep(*parts, torch.device("cpu"), dtype, None)
        assert all(step(images, labels).isfinite() for _ in range(2))
        states.append(network.state_dict())
    torch.testing.assert_close(*states)
    assert not states[0]["3.weight"].equal(original[3].weight)


def test_inference_recomputes_an_overflowed_batch_with_the_right_member():
    ensemble, images = Ensemble(build_overflowing_network(), 2).eval(), 10 * torch.randn(2, 1, 8, 8)
    nn.init.normal_(ensemble.members[1][3].weight)
    fused = FusedNetwork(ensemble, "fp16")
    for network, reference in ((fused, ensemble), (fused.get_member(1), ensemble.members[1])):
        torch.testing.assert_close(network(images), reference(images), rtol=1e-3, atol=1.0)
