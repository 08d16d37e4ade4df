"""The lower learning rate of a fine-tuning on few cases. See docs/finetune.md."""

import math
from collections.abc import Sequence
from pathlib import Path

from hybridseg.config.config import Config
from hybridseg.config.initial_weights import InitialWeights
from hybridseg.config.recipes import DEFAULT
from hybridseg.data.case import Case
from hybridseg.planning.distribution import accepts_most_images
from hybridseg.runs.metadata import (
    INITIAL_WEIGHTS,
    TRAINING_DISTRIBUTION,
    list_image_statistics,
    read_metadata,
)

FACTOR_KEY = "learning_rate_factor"
MIN_FACTOR = 0.1
RATE_KEYS = frozenset({"learning_rate", "optimizer", "schedule"})


def select_rate_factor(config: Config, initial: InitialWeights, train: Sequence[Case]) -> float:
    """Return the factor on all learning rates for training `initial` on the cases `train`.

    At the full rate, a few cases overwrite what the weights learnt from many. The factor is 1 for
    other classes or another kind of image, and if the user has set a rate.
    """
    parent_count, metadata = len(initial.record.trained_on), read_metadata(initial.parent)
    has_own_rate = config.overridden & RATE_KEYS or config.values.get("recipe", DEFAULT) != DEFAULT
    if has_own_rate or not metadata or len(train) >= parent_count:
        return 1.0
    parent_classes = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    is_same_task = len(parent_classes) == len(config["labels"]) and accepts_most_images(
        metadata.get(TRAINING_DISTRIBUTION, []), list_image_statistics(train)
    )
    factor = max(math.sqrt(len(train) / parent_count), MIN_FACTOR)
    return round(factor, 2) if is_same_task else 1.0


def read_rate_factor(run: Path | None) -> float | None:
    """Return the factor that `run` was trained with, or None if it has no metadata yet."""
    metadata = read_metadata(run)
    return (metadata.get(INITIAL_WEIGHTS) or {}).get(FACTOR_KEY, 1.0) if metadata else None
