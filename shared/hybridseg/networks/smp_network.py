"""Baselines from segmentation_models.pytorch, which is imported only when one is built."""

from typing import Any

from torch import Tensor, nn

from hybridseg.networks.blocks.arguments import require_choice
from hybridseg.networks.blocks.encoders import PretrainedSpec, get_stem_channels, repeat_gray
from hybridseg.networks.swin_variants import CNNS

ARCHITECTURES = ("Unet", "Linknet", "PSPNet", "DeepLabV3Plus")
ENCODERS = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": CNNS["resnet50"],
    "resnet101": CNNS["resnet101"],
    "mobilenetv2": CNNS["mobilenetv2"],
    "xception": "xception65.tf_in1k",
}
"""timm's name for the weights of each encoder."""


class SMPNetwork(nn.Module):
    """One of that library's decoders on a timm encoder. Building it downloads nothing.

    Args:
        architecture: one of `ARCHITECTURES`.
        encoder: one of `ENCODERS`.
        in_channels: the channel count of the input.
        num_classes: including the background.

    Example:
        >>> import torch
        >>> SMPNetwork("Linknet", "resnet18")(torch.zeros(2, 3, 64, 64)).shape
        torch.Size([2, 2, 64, 64])
    """

    def __init__(
        self, architecture: str, encoder: str, in_channels: int = 3, num_classes: int = 2
    ) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        require_choice("architecture", architecture, ARCHITECTURES)
        require_choice("encoder", encoder, ENCODERS)
        self.source = ENCODERS[encoder]
        model: Any = getattr(smp, architecture)(
            encoder_name=f"tu-{self.source}",
            encoder_weights=None,
            in_channels=get_stem_channels(in_channels),
            classes=num_classes,
        )
        self.encoder, self.decoder = model.encoder, model.decoder
        self.head = model.segmentation_head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.decoder(self.encoder(repeat_gray(x))))

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        """Return the module that ImageNet weights initialize: the encoder."""
        return [PretrainedSpec(self.source, self.encoder.model)]
