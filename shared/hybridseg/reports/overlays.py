"""Thumbnails of masks over their images, for embedding in HTML."""

import base64
import io
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_THUMBNAIL_SIZE = 800  # Images are reduced by an integer factor, which is fastest.
OPACITY = 0.6
ERROR_COLORS = {"agreed": (255, 255, 255), "missed": (40, 130, 255), "false": (255, 225, 0)}

Color = Sequence[int]


def draw_mask_overlay(
    thumbnail: Image.Image, layers: Iterable[tuple[NDArray[np.bool_], Color]]
) -> Image.Image:
    """Blend full-size masks over ``thumbnail``. Thin lines get a lower alpha, and stay visible."""
    result = thumbnail.copy()
    for mask, color in layers:
        alpha = Image.fromarray(mask.T.view(np.uint8) * np.uint8(255 * OPACITY))
        result.paste(tuple(color), mask=create_thumbnail(alpha))
    return result


def draw_error_overlay(
    thumbnail: Image.Image, pred: NDArray, label: NDArray, region: NDArray | bool
) -> Image.Image:
    is_error = (pred != label) & region
    masks = (label > 0) & (pred == label) & region, is_error & (pred == 0), is_error & (pred > 0)
    dimmed = thumbnail.point(lambda level: level // 2)
    return draw_mask_overlay(dimmed, zip(masks, ERROR_COLORS.values(), strict=True))


def to_data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def to_jpeg_data_url(thumbnail: Image.Image) -> str:
    """Return ``thumbnail`` as a JPEG data URL."""
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=80, subsampling=0)
    return to_data_url(buffer.getvalue(), "jpeg")


def create_thumbnail(image: Image.Image) -> Image.Image:
    return image.reduce(-(-max(image.size) // MAX_THUMBNAIL_SIZE))
