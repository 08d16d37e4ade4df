"""A standard U-Net on a pretrained ResNet-34, as a baseline for Swin Link's bundle.

It has the layers of segmentation_models.pytorch's ``Unet("resnet34")``.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workers import CHECKOUT, run_bundle_command
from hybridseg.io.json_file import read_json
from hybridseg.networks.blocks.conv_norm import build_conv_norm
from hybridseg.networks.blocks.encoders import CNNEncoder, PretrainedSpec

WIDTHS = (256, 128, 64, 32, 16)


class ResNetUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = CNNEncoder("resnet34.tv_in1k", 3, (2, 4, 8, 16, 32))
        deepest, *skips = self.encoder.widths[::-1]
        self.levels = nn.ModuleList(
            nn.Sequential(build_conv_norm(below + skip, width, 3), build_conv_norm(width, width, 3))
            for below, skip, width in zip((deepest, *WIDTHS), (*skips, 0), WIDTHS, strict=False)
        )
        self.head = nn.Conv2d(WIDTHS[-1], 1, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.encoder(x)
        x = maps.pop()
        for level in self.levels:
            x = F.interpolate(x, scale_factor=2)
            x = level(torch.cat([x, maps.pop()], 1) if maps else x)
        return self.head(x)

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        return self.encoder.get_pretrained_specs()


def train_and_score_unet(data: Path, minutes: float, scratch: Path) -> float:
    """Train the U-Net with Swin Link's bundle, and return its Dice on the held-out cases."""
    bundle, run, scores = (
        CHECKOUT / "bundles/swin_link_thyroid",
        scratch / "run",
        scratch / "scores",
    )
    flags: dict[str, object] = {
        "network_def": {"_target_": f"{__name__}.{ResNetUNet.__name__}"},
        "learning_rate": 0.002,
        "adam_rates": {"encoder.*": 0.3},
        "frozen": [],
    }
    run_bundle_command(
        "training", bundle, dataset_dir=data, output_dir=run, max_minutes=minutes, **flags
    )
    run_bundle_command("evaluation", run, dataset_dir=data, output_dir=scores)
    return read_json(scores / "metrics.json")["mean"]["dice"]
