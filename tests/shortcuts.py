"""Replacements for two steps that would take half of the CPU time of each tiny command."""

import io
from functools import cache

from monai.bundle import ComponentLocator
from PIL import Image

from hybridseg.runs import bundle


@cache
def install_shortcuts():
    """Scan MONAI's modules once, not for each parser, and draw no training curves."""
    scan = ComponentLocator._find_classes_or_functions
    scan_once = cache(lambda names: scan(ComponentLocator(), names))
    ComponentLocator._find_classes_or_functions = lambda _, names: scan_once(tuple(names))
    bundle.plot_training_curves = encode_placeholder


def encode_placeholder(history):
    """Return a PNG that changes with each epoch, as the curves do."""
    Image.new("L", (len(history), 1)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
