"""Storing weights in about 8 bits each, as a plain state dict that MONAI's own tools load.

Usage: python tools/compact_weights.py SOURCE TARGET
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from hybridseg.io.atomic import open_atomic
from hybridseg.io.weights import load_state, load_training_record, save_state

MIN_FLOAT8_SIZE = 20_000  # Smaller tensors hold few bytes, and each of their values matters more.
MAX_RELATIVE_ERROR = 0.04  # Rounding to 3 mantissa bits gives 0.027, and underflow adds to that.
MANTISSA_LEVELS = 16  # float8_e4m3fn's 3 bits, and the leading one.


def compact_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` in the smallest form that keeps it. Loading casts it back to fp32."""
    if tensor.dtype != torch.float32 or tensor.ndim < 2:
        return tensor
    candidates = [tensor.half()]
    if tensor.numel() >= MIN_FLOAT8_SIZE:
        # Values that underflow float8 keep its precision in fp16, whose zero bits then deflate.
        mantissa, exponent = tensor.frexp()
        coarse = torch.ldexp((mantissa * MANTISSA_LEVELS).round() / MANTISSA_LEVELS, exponent)
        candidates = [tensor.to(torch.float8_e4m3fn), coarse.half()]
    max_error = MAX_RELATIVE_ERROR * tensor.norm()
    return next((c for c in candidates if (c.float() - tensor).norm() <= max_error), tensor)


def compact_weights(source: Path, target: Path) -> None:
    """Write the weights of `source` to `target`, rounded, in a deflated archive."""
    state = {name: compact_tensor(tensor) for name, tensor in load_state(source).items()}
    save_state(target, state, load_training_record(source))
    with (
        zipfile.ZipFile(io.BytesIO(target.read_bytes())) as stored,
        open_atomic(target) as file,
        zipfile.ZipFile(file, "w") as deflated,
    ):
        for entry in stored.infolist():
            deflated.writestr(
                zipfile.ZipInfo(entry.filename), stored.read(entry), zipfile.ZIP_DEFLATED
            )


if __name__ == "__main__":
    compact_weights(*map(Path, sys.argv[1:]))
