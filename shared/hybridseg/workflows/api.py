"""The three commands as functions, which return their results and raise ``UserError``.

Each takes a bundle's name or directory, and the command's flags as keyword arguments. It writes the
same files as the command, and resumes in the same way. Progress goes to the ``hybridseg`` logger.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.resolution import load_config
from hybridseg.config.trained_network import load_trained_network
from hybridseg.config.weights_check import require_matching_weights
from hybridseg.data.inputs import MEASUREMENTS, REPORT
from hybridseg.reports.tables import Row, read_csv
from hybridseg.runs.layout import find_bundle
from hybridseg.runs.metadata import get_model_warnings, read_metadata
from hybridseg.training.outcome import TrainingOutcome
from hybridseg.workflows.evaluation import evaluate_with
from hybridseg.workflows.inference import infer_with
from hybridseg.workflows.terminal import unwrap_user_errors
from hybridseg.workflows.training import train_with

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    """A trained run. It is path-like, so it can be passed wherever a bundle is expected.

    Attributes:
        validation_dice: None if no case was held out.
        metrics: all validation scores, as ``eval_metrics`` in the run's ``metadata.json``.
        warnings: those about the model, such as that it has not learnt its task.
    """

    directory: Path
    validation_dice: float | None
    metrics: dict[str, float]
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.directory)


@dataclass(frozen=True)
class InferenceResult:
    """``masks`` has each mask's path by image, and ``measurements`` the rows of that CSV file."""

    report: Path
    masks: dict[str, Path]
    measurements: list[Row] = field(repr=False)


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of an evaluation.

    Attributes:
        mean: each score's mean over the cases, such as ``mean["dice"]``.
        summary: the content of ``metrics.json``, with the scores by class and their scope.
        cases: the rows of ``cases.csv``, one for each case and class.
    """

    report: Path
    mean: dict[str, float | None]
    summary: dict[str, Any] = field(repr=False)
    cases: list[Row] = field(repr=False)


@unwrap_user_errors()
def train(
    bundle: PathLike, dataset_dir: PathLike, output_dir: PathLike, **flags: Any
) -> TrainingResult:
    """Train ``bundle`` on ``dataset_dir``, or resume that training.

    Example:
        >>> run = train("auto_segmentation", "DATA", "RUN", max_minutes=20)
        >>> evaluate(run, "DATA", "SCORES").mean["dice"]
    """
    config = _load_command(bundle, "training", dataset_dir, output_dir, flags)
    train_with(config)
    metadata = read_metadata(directory := Path(config["output_dir"]).resolve())
    dice = TrainingOutcome.from_metadata(metadata).validation_dice
    return TrainingResult(directory, dice, metadata["eval_metrics"], get_model_warnings(metadata))


@unwrap_user_errors()
def segment(
    bundle: PathLike, dataset_dir: PathLike, output_dir: PathLike, **flags: Any
) -> InferenceResult:
    """Write a mask for each image. If some images fail, the others are written before the error."""
    config = _load_command(bundle, "inference", dataset_dir, output_dir, flags)
    masks, directory = infer_with(config), Path(config["output_dir"])
    return InferenceResult(directory / REPORT, masks, read_csv(directory / MEASUREMENTS))


@unwrap_user_errors()
def evaluate(
    bundle: PathLike, dataset_dir: PathLike, output_dir: PathLike, **flags: Any
) -> EvaluationResult:
    """Score the cases of ``dataset_dir`` that ``bundle`` was not trained on."""
    config = _load_command(bundle, "evaluation", dataset_dir, output_dir, flags)
    summary, directory = evaluate_with(config), Path(config["output_dir"])
    rows = read_csv(directory / "cases.csv")
    return EvaluationResult(directory / REPORT, summary["mean"], summary, rows)


@unwrap_user_errors()
def load_network(bundle: PathLike) -> nn.Module:
    """Return a bundle's trained network as a plain module, on the CPU and in evaluation mode."""
    config = load_config(find_bundle(bundle), "inference", {"device": "cpu", "accelerate": False})
    return load_trained_network(config).eval()


def _load_command(
    bundle: PathLike,
    command: str,
    dataset_dir: PathLike,
    output_dir: PathLike,
    flags: dict[str, Any],
) -> Config:
    ranks.init_process_group()
    paths = {"dataset_dir": dataset_dir, "output_dir": output_dir}
    paths = {key: Path(path) if path else path for key, path in paths.items()}
    config = load_config(find_bundle(bundle), command, flags | paths)
    if command != "training":
        require_matching_weights(config)
    return config
