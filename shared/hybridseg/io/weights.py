"""Reading and writing tensors. Files load with ``weights_only``, so none can run code."""

import io
import logging
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hybridseg.errors import UserError, format_list
from hybridseg.io.atomic import open_atomic

log = logging.getLogger(__name__)

WRAPPER_KEYS = ("state_dict", "model", "network")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
FIRST_MEMBER = "members.0."  # Of an ensemble, which is fine-tuned as one network.
WEIGHTS = Path("models/model.pt")  # In a bundle.
TRAINING_RECORD = "training_record"  # An attribute of a state dict, or a key of a checkpoint.


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # PyTorch's own writer would hide the cause of a failed write.
    torch.save(content, buffer)
    with open_atomic(path, durable=True) as file:
        file.write(buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from error
    except Exception as error:  # Unpickling fails in many ways, whose advice is unsafe loading.
        raise UserError(
            f"{path}: is not a file of plain PyTorch weights. If it was downloaded or copied, "
            "it may be incomplete."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: holds no state dict.")
    return content


def save_weights(path: Path, network: nn.Module, training_record: str = "") -> None:
    save_state(path, network.state_dict(), training_record)


def save_state(path: Path, state: Mapping[str, torch.Tensor], training_record: str = "") -> None:
    """Write a bare state dict, the only form that all of MONAI's tools load.

    ``training_record`` is stored as an attribute, like PyTorch's ``_metadata``, and not as a key.
    """
    content = OrderedDict((name, tensor.cpu().contiguous()) for name, tensor in state.items())
    setattr(content, TRAINING_RECORD, training_record)
    save_tensors(path, content)


def load_training_record(path: Path) -> str:
    """Return the ``training_record`` of a weights file or a checkpoint, or ``""``."""
    content = load_tensors(path)
    return str(content.get(TRAINING_RECORD) or getattr(content, TRAINING_RECORD, ""))


def load_state(path: Path) -> dict[str, Any]:
    """The state dict in a file, wrapped or bare."""
    stored = load_tensors(path)
    stored = stored.get("trainer", stored)  # A checkpoint of ours.
    stored = next(
        (stored[key] for key in WRAPPER_KEYS if isinstance(stored.get(key), dict)), stored
    )
    for prefix in WRAPPER_PREFIXES:
        stored = {str(name).removeprefix(prefix): value for name, value in stored.items()}
    return stored


def load_weights(path: Path, network: nn.Module, *, partly: bool = False) -> set[str]:
    """Fill a network, and return the names of what was filled.

    Everything must fit, unless ``partly``: then what fits is loaded and the rest is listed.
    """
    stored = load_state(path)
    wanted = network.state_dict()
    if partly:
        stored = {name.removeprefix(FIRST_MEMBER): tensor for name, tensor in stored.items()}
    fitting = {
        name: stored[name]
        for name, tensor in wanted.items()
        if getattr(stored.get(name), "shape", None) == tensor.shape
    }
    unfilled = [name for name in wanted if name not in fitting]
    # Unrelated networks share a name like ``head.bias`` by chance, so only kernels count.
    nothing_fits = not any(tensor.ndim > 1 for tensor in fitting.values())
    if nothing_fits or (not partly and (unfilled or len(stored) > len(wanted))):
        raise UserError(
            f"{path}: these are the weights of another network. Of its {len(stored)} tensors, "
            f"{len(fitting)} fit this one, which has {len(wanted)}."
        )
    network.load_state_dict(fitting, strict=False)
    loaded = network.state_dict()  # Already converted from any 8-bit format.
    if not all(loaded[name].sum().isfinite() for name in fitting):
        raise UserError(f"{path}: some weights are NaN or infinite.")
    if unfilled:
        log.warning(
            format_list(f"{path} has nothing that fits these, so they start fresh", unfilled)
        )
    return set(fitting)
