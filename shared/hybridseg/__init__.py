"""MONAI bundles for published medical segmentation networks, over one library."""

from typing import TYPE_CHECKING

from hybridseg.errors import UserError
from hybridseg.exports import export_lazily

if TYPE_CHECKING:
    from hybridseg.workflows.api import evaluate, load_network, segment, train
    from hybridseg.workflows.segmenter import Segmenter

__version__ = "0.5.0"
__all__ = ["Segmenter", "UserError", "evaluate", "load_network", "segment", "train"]

# Lazily, so that importing a network does not import MONAI.
__getattr__ = export_lazily(
    "hybridseg.workflows",
    api=("evaluate", "load_network", "segment", "train"),
    segmenter=("Segmenter",),
)
