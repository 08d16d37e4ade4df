"""bf16 convolutions on a CPU give wrong weight gradients on maps smaller than the kernel."""

import pytest
import torch
from monai.bundle import ConfigParser
from torch import nn

from hybridseg.acceleration.layers import accelerate
from hybridseg.hardware import place_network, to_channels_last
from hybridseg.networks.blocks.norms import InstanceNorm
from hybridseg.networks.cotr import CoTr
from hybridseg.training.shallow_maps import ShallowMapsInFloat32
from support import WNET_3D, get_config_path, read_json


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((2, 3, 2), 3, 1),
        ((2, 8, 8), 3, 1),
        ((2, 8, 8), 3, (1, 2, 2)),
        ((8, 1, 8), 3, 2),
        ((8, 8, 1), 3, 2),
        ((4, 8, 8), 5, 1),
        ((6, 12, 12), 7, (1, 2, 2)),
        ((8, 1), 3, 2),
        ((3, 3, 3), 3, 1),  # The smallest that stay in bf16.
        ((3, 3, 3), 3, 2),
        ((7, 7, 7), 7, (1, 2, 2)),
    ],
)
def test_convolution_gradients_match_fp32(shape, kernel, stride):
    layer_class = (nn.Conv2d, nn.Conv3d)[len(shape) - 2]
    layer = place_network(layer_class(16, 24, kernel, stride, kernel // 2), "cpu")
    x = to_channels_last(torch.randn(2, 16, *shape))
    output_gradient = torch.randn_like(layer(x))
    (expected,) = torch.autograd.grad(layer(x), layer.weight, output_gradient)
    with torch.autocast("cpu", torch.bfloat16), ShallowMapsInFloat32():
        output = layer(x)
    (actual,) = torch.autograd.grad(output, layer.weight, output_gradient.bfloat16())
    assert compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize(
    ("patch", "strides"),
    [
        # The coarsest map is 2 x 3 x 2, as that of a 32 x 48 x 32 patch. Emulated bf16 is slow.
        ([8, 12, 8], [[1, 1, 1]] * 2 + [[2, 2, 2]] * 2),
        ([4, 32, 32], [[1, 2, 2]] * 3 + [[2, 2, 2]]),
        ([2, 32, 32], [[1, 2, 2]] * 4),
    ],
)
def test_trainer_gradients_match_fp32(patch, strides):
    plan = {"patch_size": patch, "strides": strides, "widths": [16] * 5, "device": "cpu"}
    image, gradients = torch.randn(2, 1, *patch), {}
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        parser = ConfigParser(read_json(get_config_path("training", WNET_3D)) | plan)
        parser.update({"precision": precision, "train#dataset#data": [], "train#handlers": []})
        trainer = parser.get_parsed_content("train#trainer")
        trainer.network.eval()  # Statistics of a few voxels would magnify the rounding.
        sum(logits.square().mean() for logits in trainer.gradient_step.predict(image)).backward()
        gradients[precision] = [p.grad for p in trainer.network.parameters() if p.ndim == 5]
    assert max(map(compute_relative_error, gradients["bf16"], gradients["fp32"], strict=True)) < 0.2


@pytest.mark.parametrize("context", ["detrans", "aspp"])
@pytest.mark.parametrize(
    ("patch", "is_accelerated"), [((16, 32, 32), False), ((8, 48, 32), False), ((24, 48, 64), True)]
)
def test_cotr_gradients_match_fp32(patch, is_accelerated, context):
    """Its transposed and dilated convolutions also get small maps."""
    network = place_network(CoTr(widths=(16, 24, 48), layers=1, dropout=0, context=context), "cpu")
    if is_accelerated:
        accelerate(network)
    for module in list(network.modules()):  # Statistics of a few voxels would magnify the rounding.
        if isinstance(module, InstanceNorm):
            module.forward = lambda x: x / 2
    image, gradients = to_channels_last(torch.randn(2, 1, *patch)), []
    kernels = [p for p in network.parameters() if p.ndim == 5]
    for is_mixed in (True, False):
        with torch.autocast("cpu", torch.bfloat16, is_mixed), ShallowMapsInFloat32():
            scales = network.scales(image)
        loss = sum(logits.float().square().mean() for logits in scales)
        gradients.append(torch.autograd.grad(loss, kernels))
    assert max(map(compute_relative_error, *gradients, strict=True)) < 0.2
