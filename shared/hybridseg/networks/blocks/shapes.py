"""The shapes of a network's input and output."""

from collections.abc import Sequence

from torch import Tensor


def require_shape(x: Tensor, strides: list[int]) -> None:
    """Raise `ValueError` unless each spatial size of the batch `x` is a multiple of its stride."""
    size = list(x.shape[2:])
    if len(size) != len(strides):
        raise ValueError(f"the network needs {len(strides)} sides, not {size}")
    valid_size = [-(-size[axis] // stride) * stride for axis, stride in enumerate(strides)]
    if size != valid_size:
        raise ValueError(f"the sides must be multiples of {strides}: use {valid_size}, not {size}")


def require_size(x: Tensor, size: list[int]) -> None:
    """Raise `ValueError` unless the batch `x` has the spatial `size` of the position embeddings."""
    if list(x.shape[2:]) != size:
        raise ValueError(f"the network was built for the sides {size}, not {list(x.shape[2:])}")


def to_scale_list(output: Tensor | Sequence[Tensor | None]) -> list[Tensor]:
    """Return the logits in any network's `output`, full resolution first.

    Some of MONAI's networks return a list, or append a scalar loss.
    """
    if isinstance(output, Tensor):
        return [output]
    return [item for item in output if item is not None and item.ndim > 2]
