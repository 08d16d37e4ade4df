"""What a training starts from: earlier weights, ImageNet's, or nothing."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from hybridseg.config.class_transfer import reorder_class_outputs
from hybridseg.config.config import Config
from hybridseg.data.cache import compute_file_digest
from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError
from hybridseg.io.weights import load_weights
from hybridseg.runs.layout import WEIGHTS, list_bundles
from hybridseg.runs.metadata import read_metadata
from hybridseg.training import imagenet
from hybridseg.training.layer_rates import freeze_parameters

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitialWeights:
    """The file that ``--init_from`` names, the bundle that it lies in, and its training images."""

    weights: Path | None
    parent: Path | None
    record: SplitRecord = field(default_factory=SplitRecord)

    @classmethod
    def from_config(cls, config: Config) -> InitialWeights:
        init_from, local = config["init_from"] or None, config.values.get("pretrained_path")
        if local and (init_from or not config["pretrained"]):
            rival = "--init_from" if init_from else "--pretrained False"
            raise UserError(f"--pretrained_path has no effect together with {rival}.")
        if init_from is None:
            return cls(None, None)
        if not Path(init_from).exists():
            init_from = list_bundles().get(str(init_from), init_from)
        weights = Path(init_from) / WEIGHTS if Path(init_from).is_dir() else Path(init_from)
        if not weights.is_file():
            raise UserError(f"--init_from: {weights} does not exist.")
        bundle = weights.resolve().parent.parent
        parent = bundle if (bundle / "configs/metadata.json").is_file() else None
        record = SplitRecord.load(parent).inherit(SplitRecord.from_weights(weights))
        if not record.trained_on:
            record = SplitRecord.load(_find_bundle_with(weights, config.path.parents[2]))
        if not record.trained_on:
            log.warning(
                f"{weights} has no record of its training images, so validation may include "
                "them. If it was copied from a run, give that run's directory as --init_from."
            )
        if record.held_out_by:
            log.info(f"{weights} is an ensemble. Training starts from its first fold's weights.")
        return cls(weights, parent, record)

    @property
    def digest(self) -> str | None:
        return compute_file_digest(self.weights)[:20] if self.weights else None

    def describe(self) -> dict[str, Any] | None:
        """Return what a run's metadata records of these weights. It holds no path."""
        if self.weights is None:
            return None
        name = read_metadata(self.parent).get("name", self.weights.name)
        return {"name": name, "digest": self.digest}

    def apply(self, network: nn.Module, config: Config, resumed: bool) -> list[str]:
        """Fill a network and freeze what the recipe says. Returns its ImageNet models."""
        frozen = config["frozen"] if "frozen" in config.values else []
        if self.weights is not None:
            freeze_parameters(network, frozen, load_weights(self.weights, network, partly=True))
            reorder_class_outputs(network, config, self.parent)
            return []
        if "pretrained" not in config.values or not config["pretrained"]:
            return []
        if not resumed:  # A checkpoint has them, so resuming needs neither file nor network.
            imagenet.load_pretrained(network, config["pretrained_path"])
        freeze_parameters(network, frozen, imagenet.list_pretrained_parameters(network))
        return imagenet.list_pretrained_models(network)


def _find_bundle_with(weights: Path, directory: Path) -> Path | None:
    """Return the bundle in ``directory`` whose weights file is a copy of ``weights``.

    The shipped weights and those of earlier releases have their record only in their bundle.
    """
    size, digest = weights.stat().st_size, compute_file_digest(weights)
    for path in filter(Path.is_file, directory.glob(f"*/{WEIGHTS.as_posix()}")):
        if path.stat().st_size == size and compute_file_digest(path) == digest:
            return path.parents[1]
    return None
