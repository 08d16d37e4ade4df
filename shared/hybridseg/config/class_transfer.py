"""Keeping each class's output weights when fine-tuning data gives the class another id."""

import copy
import logging
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from torch import nn

from hybridseg.config.config import Config
from hybridseg.data.class_names import match_classes
from hybridseg.data.classes import Classes
from hybridseg.runs.migration import read_config

log = logging.getLogger(__name__)


def reorder_class_outputs(network: nn.Module, config: Config, parent: Path | None) -> None:
    """Permute, in place, the output rows loaded from ``parent`` to the config's class order.

    With another number of classes, the output layers did not load and stay as initialized.
    """
    labels, parent_labels = config["labels"], read_config(parent, "inference").get("labels", {})
    if len(parent_labels) != len(labels):
        return
    classes, parent_ids = Classes(labels), Classes(parent_labels).ids
    matches = {0: 0} | match_classes(labels, parent_labels)
    unmatched = (class_id for class_id in parent_ids if class_id not in matches.values())
    order = [parent_ids.index(matches[i] if i in matches else next(unmatched)) for i in classes.ids]
    if order == sorted(order):
        return
    wider = _build_with_extra_class(config).state_dict()
    for name, tensor in network.state_dict().items():
        for axis, size in enumerate(tensor.shape):
            if size == len(order) != wider[name].shape[axis]:
                tensor.copy_(tensor.index_select(axis, torch.tensor(order, device=tensor.device)))
    log.info(f"{parent} has the classes in another order, so its outputs were matched by name.")


def _build_with_extra_class(config: Config) -> nn.Module:
    """The tensors that have an axis of classes are those whose shape differs in this network."""
    labels = {str(index): f"class_{index}" for index in range(len(config["labels"]) + 1)}
    parser = ConfigParser(
        copy.deepcopy(config.get_dependencies("network_def")) | {"labels": labels}
    )
    with torch.random.fork_rng(devices=[]):
        return parser.get_parsed_content("network_def")
