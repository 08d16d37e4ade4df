"""Comparing a config with the one that a set of weights was trained under."""

import logging
from pathlib import Path

from hybridseg.config.config import Config
from hybridseg.config.overrides import is_same_value
from hybridseg.errors import UserError
from hybridseg.inference.evaluator import count_outputs
from hybridseg.runs.metadata import get_input_format, get_network_definition
from hybridseg.runs.migration import read_config

log = logging.getLogger(__name__)

PREPROCESSING_KEYS = (
    *("image_kind", "spacing", "slice_axis", "photo_size", "normalisation", "blend_slices", "crop"),
)
# Weights work only under the values of these keys that they were trained with.
TIED_TO_WEIGHTS = (
    *("network_def", "widths", "strides", "layers"),
    *("backbone", "encoder", "bridges", "patches", "pooling", "usf"),
    *("patch_size", "preprocessing", "retina_diameter", "max_retina_diameter", "regions"),
    *PREPROCESSING_KEYS,
)


def find_weight_conflicts(config: Config, bundle: Path) -> str:
    """Return the keys in which the weights of ``bundle`` were trained differently, as text."""
    if not (trained := read_config(bundle, "inference")):
        return ""
    if "network_def" in trained and "member" not in config.values["network_def"]:
        trained["network_def"] = get_network_definition(trained)  # As an ensemble is fine-tuned.
    keys = (k for k in TIED_TO_WEIGHTS if not is_same_value(trained.get(k), config.values.get(k)))
    return ", ".join(keys)


def require_matching_weights(config: Config) -> None:
    """Refuse an inference or evaluation config that the weights in ``bundle_root`` do not fit."""
    root = Path(config["bundle_root"]).resolve()
    if root != config.bundle and (keys := find_weight_conflicts(config, root)):
        raise UserError(
            f"--bundle_root {root} was trained with another {keys}. Use its own config: "
            f"--config_file {root / 'configs' / config.path.name}"
        )
    if changed := [k for k in PREPROCESSING_KEYS if config.values.get(k) != config.template.get(k)]:
        log.warning(f"The weights were trained with another {', '.join(changed)}. Check the masks.")
    has_one_threshold = "threshold" in config.overridden and isinstance(config["threshold"], float)
    if has_one_threshold and len(config["labels"]) > 2:
        raise UserError(
            "--threshold as a number applies only where there is one foreground class. Give it by "
            """class id, like "{'1': 0.4}", or as "{}" for the highest logit."""
        )
    if "patch_size" in config.overridden:
        channel_count = get_input_format(config.metadata)["num_channels"]
        count_outputs(config["network_def"], channel_count, config["patch_size"])
