"""Estimates of the time and memory of a training step, for networks with their fast layers.

Nothing is timed: if a plan depended on the machine's load, a seed would not reproduce a run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hybridseg import ranks
from hybridseg.hardware import get_device_memory, has_bf16, select_device, select_dtype
from hybridseg.networks.swin_variants import STAGE_OUTPUT_SUFFIX
from hybridseg.resources import count_cores

# WNet's counts for each level: multiply-accumulates (MACs) per voxel × kernel × width²,
# activations per voxel × width, and weights per kernel × width².
WNET_MACS, WNET_ACTIVATIONS, WNET_WEIGHTS = 14, 48, 10
# Seconds on one core with bf16, fitted to training steps of several sizes in 2D and 3D.
PER_MAC, PER_ACTIVATION, PER_WEIGHT, PER_LOGIT, PER_STEP = 1.7e-11, 1.65e-9, 8e-9, 4e-8, 0.04
# The same for CoTr, within 25% of measured steps.
COTR_PER_MAC, COTR_PER_ACTIVATION, COTR_PER_SAMPLE, COTR_PER_LOGIT = 1.7e-11, 1.5e-9, 5e-9, 1.5e-8
COTR_PER_CUBED_WIDTH = 2e-8  # Muon's cost is cubic in the width.
# For the networks with timm's encoders, from steps of their smallest sizes.
DOU_PER_PIXEL, PER_TOKEN_LAYER, SWIN_PER_PIXEL, PER_ADAM_WEIGHT = 3e-6, 1e-4, 2.2e-6, 3e-9
# Swin Link's MACs relative to T, and its weights in millions. A CNN encoder counts as T.
SWIN_SIZES = {"T": (1, 37), "S": (1.8, 58), "B": (3.1, 104), "L": (6.8, 233)}
UNET_PER_STEP, PER_MUON_WEIGHT = 0.015, 1.5e-8
# For each backbone of the U-Net: MACs and activations per input pixel, and weights in millions.
# Frozen layers count a third, as they have no backward pass.
BACKBONE_SIZES = {
    "dinov2_small": (75e3, 200, 22),
    "convnext_pico": (24e3, 200, 9),
    "convnext_tiny": (80e3, 380, 28),
    "resnet34": (70e3, 150, 21),
}
MIN_EFFECTIVE_WIDTH = 12  # Narrower maps leave SIMD lanes idle, and are no faster.
SPEED_WITHOUT_BF16 = 0.45
THREAD_EXPONENT, MAX_THREADS = 0.6, 16  # Two cores are 1.3 to 1.5 times as fast as one.
GPU_SPEED = 100.0  # Not measured: an estimate for a mid-range GPU, in cores.
MEMORY_OVERHEAD = 1.5  # For the activations' gradients, and for allocator fragmentation.


@dataclass(frozen=True)
class Machine:
    """The resources that a plan is fitted to."""

    speed: float
    """As a multiple of one core with bf16."""
    memory: int
    """The bytes available to each rank."""
    bytes_per_value: int

    @classmethod
    def from_device(cls, device_name: str, precision: str) -> Machine:
        """Return the resources of the device `device_name` when it computes in `precision`."""
        device = select_device(device_name)
        item_size = select_dtype(precision, device).itemsize
        memory = min(ranks.all_gather(get_device_memory(device)))
        if device.type == "cuda":
            return cls(GPU_SPEED, memory, item_size)
        speed = min(torch.get_num_threads(), count_cores(), MAX_THREADS) ** THREAD_EXPONENT
        uses_bf16 = has_bf16(device) and select_dtype(precision, device) == torch.bfloat16
        return cls(speed * (1 if uses_bf16 else SPEED_WITHOUT_BF16), memory, item_size)


class Cost(NamedTuple):
    """The duration of one training step, and its peak memory in bytes."""

    seconds: float
    memory: float


def estimate_wnet_cost(
    machine: Machine,
    patch: NDArray,
    batch_size: int,
    widths: NDArray,
    strides: NDArray,
    class_count: int,
) -> Cost:
    """Return the cost of a batch of `batch_size` patches of size `patch` on `machine`."""
    voxels = batch_size * float(patch.prod()) / np.cumprod([1, *strides.prod(1)])
    kernel, effective_widths = 3 ** len(patch), np.maximum(widths, MIN_EFFECTIVE_WIDTH)
    weights, logits = WNET_WEIGHTS * kernel * (widths @ widths), class_count * voxels[0]
    seconds = (
        PER_MAC * WNET_MACS * kernel * (voxels @ effective_widths**2)
        + PER_ACTIVATION * WNET_ACTIVATIONS * (voxels @ widths)
        + PER_WEIGHT * weights
        + PER_LOGIT * logits
    )
    activations = MEMORY_OVERHEAD * WNET_ACTIVATIONS * (voxels @ widths) * machine.bytes_per_value
    return Cost(PER_STEP + seconds / machine.speed, activations + 16 * weights + 40 * logits)


def estimate_cotr_cost(
    machine: Machine, voxels: int, widths: Sequence[int], layers: int, class_count: int
) -> Cost:
    """Return the cost of a batch of `voxels` voxels on `machine`."""
    stem_width, stage1_width, width = widths
    level_voxels, tokens = voxels / np.array([4, 32, 256, 2048]), voxels / 256 * 9 / 8
    kernels = [
        2 * stem_width + 13,
        4 * stage1_width + stem_width,
        4 * width + stage1_width,
        2 * width,
    ]
    macs = 27 * (level_voxels * kernels) @ (*widths, width) + 10 * layers * tokens * width**2
    activations = 12 * (level_voxels @ (*widths, width)) + 24 * layers * tokens * width
    corners, logits = 384 * layers * tokens, class_count * voxels
    seconds = (
        COTR_PER_MAC * macs
        + COTR_PER_ACTIVATION * activations
        + COTR_PER_SAMPLE * corners * (1 + width / 96)
        + COTR_PER_LOGIT * logits
        + COTR_PER_CUBED_WIDTH * width**3
    )
    memory = MEMORY_OVERHEAD * activations * machine.bytes_per_value + 16 * corners + 24 * logits
    return Cost(PER_STEP + seconds / machine.speed, memory + 16 * 290 * width**2)


def estimate_doutransnet_cost(
    machine: Machine, pixels: int, patches: Sequence[int], layers: int, class_count: int
) -> Cost:
    """Return the cost of a batch of `pixels` pixels on `machine`, with `layers` a branch."""
    tokens = layers * sum(pixels / patch**2 for patch in patches)
    weights, logits = 8e6 + 7.1e6 * layers * len(patches), class_count * pixels
    seconds = (
        DOU_PER_PIXEL * pixels
        + PER_TOKEN_LAYER * tokens
        + PER_ADAM_WEIGHT * weights
        + COTR_PER_LOGIT * logits
    )
    activations = MEMORY_OVERHEAD * (700 * pixels + 14_000 * tokens) * machine.bytes_per_value
    return Cost(PER_STEP + seconds / machine.speed, activations + 18 * weights + 24 * logits)


def estimate_swin_link_cost(machine: Machine, pixels: int, encoder: str) -> Cost:
    """Return the cost of a batch of `pixels` pixels on `machine`."""
    relative_macs, million_weights = SWIN_SIZES.get(
        encoder.removesuffix(STAGE_OUTPUT_SUFFIX), SWIN_SIZES["T"]
    )
    seconds = SWIN_PER_PIXEL * relative_macs * pixels + PER_ADAM_WEIGHT * 1e6 * million_weights
    activations = MEMORY_OVERHEAD * 700 * relative_macs**0.7 * pixels * machine.bytes_per_value
    return Cost(PER_STEP + seconds / machine.speed, activations + 18e6 * million_weights)


def estimate_unet_cost(
    machine: Machine,
    voxels: int,
    backbone: str,
    widths: Sequence[int],
    strides: Sequence[Sequence[int]],
    class_count: int,
) -> Cost:
    """Return the cost of a batch of `voxels` voxels on `machine`."""
    backbone_macs, backbone_activations, backbone_weights = BACKBONE_SIZES.get(backbone, (0, 0, 0))
    level_voxels = voxels / np.cumprod([4 if backbone_macs else 1, *np.prod(strides, 1)])
    level_widths = np.take(widths, range(len(level_voxels)), mode="clip")
    convolutions = np.where(np.arange(len(level_voxels)) < 2, 3.5, 4.5)
    weights = (
        3 ** len(strides[0]) * convolutions * np.maximum(level_widths, MIN_EFFECTIVE_WIDTH) ** 2
    )
    activations = 14 * level_voxels @ level_widths + backbone_activations * voxels
    logits = class_count * voxels
    seconds = (
        PER_MAC * (level_voxels @ weights + backbone_macs * voxels)
        + PER_ACTIVATION * activations
        + PER_MUON_WEIGHT * weights.sum()
        + PER_ADAM_WEIGHT * 1e6 * backbone_weights
        + PER_LOGIT * logits
    )
    memory = MEMORY_OVERHEAD * activations * machine.bytes_per_value + 40 * logits
    return Cost(
        UNET_PER_STEP + seconds / machine.speed,
        memory + 16 * weights.sum() + 18e6 * backbone_weights,
    )
