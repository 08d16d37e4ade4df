"""Swin Link's encoders and input sizes."""

STAGE_OUTPUT_SUFFIX = "+"  # Marks a Swin whose bridges take each stage's output, not its input.
TIMM_SIZES = {"T": "tiny", "S": "small", "B": "base", "L": "large"}
SWINS = {
    name + suffix: size for suffix in ("", STAGE_OUTPUT_SUFFIX) for name, size in TIMM_SIZES.items()
}
CNNS = {
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "vgg16": "vgg16.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "resnet101": "resnet101.tv_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}
GOOGLENET = "googlenet"  # From torchvision, as timm lacks it.
ENCODERS = (*SWINS, *CNNS, GOOGLENET)
WINDOW_SIZES = {224: 7, 384: 12, 448: 7}
"""The attention window size for each input size."""


def get_swin_model_name(variant: str, image_size: int) -> str:
    """Return timm's name for the weights of the Swin `variant` at `image_size`.

    Only B and L were published with windows of 12. The others' position biases are resized.
    """
    layout = "window12_384" if image_size == 384 and variant[0] in "BL" else "window7_224"
    return f"swin_{SWINS[variant]}_patch4_{layout}.ms_in22k_ft_in1k"
