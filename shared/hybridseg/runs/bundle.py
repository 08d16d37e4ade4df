"""Writing a training run as a self-contained bundle."""

import logging
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import hybridseg
from hybridseg.data.classes import Classes
from hybridseg.data.split_record import SplitRecord
from hybridseg.inference.input_checks import (
    MAX_WIDTH_KEY,
    OTHER_DISTRIBUTIONS,
    TRAINING_DISTRIBUTION,
    TRAINING_RANGE,
)
from hybridseg.inference.manifest import OutputManifest
from hybridseg.inference.selection import METADATA_KEY as SELECTION_KEY
from hybridseg.inference.selection import Selection
from hybridseg.io.atomic import write_json, write_text
from hybridseg.io.json_file import read_json
from hybridseg.io.mask_encoding import METADATA_KEY, MaskEncoding
from hybridseg.planning.distribution import Reference
from hybridseg.planning.ranges import Ranges
from hybridseg.reports.markdown import escape_markdown
from hybridseg.reports.pages import render_template
from hybridseg.reports.plots import plot_training_curves
from hybridseg.runs.layout import (
    CARD,
    CONFIG_FILES,
    COPIED,
    DATA_TERMS,
    METADATA,
    NOT_SHARED,
    PLAN,
    list_fold_directories,
    list_library_files,
    list_script_files,
)
from hybridseg.runs.metadata import (
    FINISHED,
    INITIAL_WEIGHTS,
    LENGTH_KEYS,
    RUN_FORMAT,
    SPLIT_KEYS,
    TRAINING_SETTINGS,
    UNLEARNT,
    USER_KEYS,
    NetworkSummary,
    get_network_definition,
    read_metadata,
)
from hybridseg.runs.migration import FORMAT, read_config
from hybridseg.runs.postprocessing import WATCHED_KEYS, render_card_section
from hybridseg.runs.references import find_referenced_keys
from hybridseg.training.imagenet import format_with_license
from hybridseg.training.outcome import TrainingOutcome, estimate_required_minutes

log = logging.getLogger(__name__)

Record = dict[str, float]


def get_validation_scores(record: Record) -> Record:
    return {name: round(value, 4) for name, value in record.items() if name.startswith("val_")}


def _read_outcome(bundle: Path | None) -> TrainingOutcome:
    return TrainingOutcome.from_metadata(read_metadata(bundle))


@dataclass(frozen=True)
class RunBundle:
    """Everything in a run but its weights, checkpoint and logs.

    Attributes:
        source: the bundle that training started from.
        parent: the bundle whose weights are being fine-tuned, if any.
        plan: the content of ``plan.json``, where the bundle configures itself.
        modalities: the data set's name for each channel.
        initial_weights: the name and digest of the weights being fine-tuned, if any.
        pretrained_models: the pretrained models that its encoders started from.
        user_metadata: what ``--meta_file`` changed, such as ``name`` and ``authors``.
        unlearnt: the classes that no training label has.
        ranges: the training images' ranges, if the bundle has a planner.
        planned_step_count: the result of ``get_planned_step_count``.
        label_encoding: how the training labels were decoded.
        distribution: the result of ``fit_run_distribution``.
        user_keys: the result of ``get_user_keys``.
    """

    directory: Path
    source: Path
    values: dict[str, Any]
    split: SplitRecord
    parent: Path | None
    plan: dict[str, Any] | None
    modalities: list[str]
    initial_weights: dict[str, Any] | None
    pretrained_models: list[str]
    network: NetworkSummary
    user_metadata: dict[str, Any]
    keep_best: bool
    out_channels: int
    unlearnt: list[str]
    ranges: Ranges
    planned_step_count: int | None = None
    label_encoding: MaskEncoding | None = None
    distribution: Reference = field(default_factory=list)
    user_keys: list[str] = field(default_factory=list)

    def create(self) -> None:
        """Write the missing files, so that a resumed run keeps the user's edits."""
        for name, content in self._build_configs().items():
            if not (self.directory / "configs" / name).exists():
                write_json(self.directory / "configs" / name, content)
        sources = {name: self.source / name for name in COPIED} | list_script_files(self.source)
        if (self.source / "hybridseg").is_dir():  # A package, whose user may have no other copy.
            sources |= list_library_files()
        texts = {Path(n): path.read_text("utf-8") for n, path in sources.items() if path.is_file()}
        texts[DATA_TERMS] = "These weights fall under the terms of the data they were trained on.\n"
        for source in self.pretrained_models:
            texts[DATA_TERMS] += (
                f"They started from https://huggingface.co/timm/{source}, whose licence and "
                "data's terms apply too.\n"
            )
        if self.parent and (self.parent / DATA_TERMS).is_file():
            inherited = (self.parent / DATA_TERMS).read_text("utf-8")
            texts[DATA_TERMS] += (
                f"\nThey were fine-tuned from weights with these terms:\n\n{inherited}"
            )
        for path, text in texts.items():
            if not (self.directory / path).exists():
                write_text(self.directory / path, text)
        if self.plan and not (self.directory / PLAN).exists():
            write_json(self.directory / PLAN, self.plan)
        self.split.save(self.directory)

    def describe(
        self,
        history: list[Record],
        selected_epoch: Record,
        finished: bool,
        seconds_per_step: float = 0.0,
    ) -> None:
        """Update the scores, the card and the curves, and log a warning if training failed.

        ``seconds_per_step`` is 0 if this command ran no step. The stored time estimate then stays.
        """
        curves = plot_training_curves(history)
        OutputManifest(self.directory, "training").write_bytes("docs/curves.png", curves)
        last, minutes = history[-1], _read_outcome(self.directory).required_minutes
        if seconds_per_step and self.planned_step_count:
            minutes = estimate_required_minutes(
                last["minutes"], int(last["step"]), self.planned_step_count, seconds_per_step
            )
        outcome = self._build_outcome(selected_epoch, int(last["step"]), minutes)
        self._write_card(
            get_validation_scores(selected_epoch),
            outcome,
            selected_epoch=selected_epoch,
            last=last,
            finished=finished,
        )

    def describe_ensemble(self, folds: list[Record], scores: Record) -> None:
        """Write the card from the members' selected epochs, ``folds``, and their mean scores."""
        members = map(_read_outcome, list_fold_directories(self.directory))
        shortest = min(members, key=lambda member: member.step_fraction)
        outcome = replace(shortest, validation_dice=scores.get("val_dice"))
        self._write_card(scores, outcome, folds=folds, finished=True)

    def _build_outcome(
        self, selected_epoch: Record, step_count: int, minutes: int | None
    ) -> TrainingOutcome:
        inherited = 0
        if self.initial_weights:  # Weights with no record count as fully trained.
            parent = _read_outcome(self.parent)
            inherited = round(min(1, parent.step_fraction) * (self.planned_step_count or 0))
        return TrainingOutcome(
            validation_dice=get_validation_scores(selected_epoch).get("val_dice"),
            step_count=step_count,
            inherited_step_count=inherited,
            planned_step_count=self.planned_step_count,
            required_minutes=minutes,
        )

    def _write_card(self, scores: Record, outcome: TrainingOutcome, **facts: Any) -> None:
        metadata = read_json(self.directory / METADATA)
        metadata |= {"eval_metrics": scores, FINISHED: facts["finished"]} | outcome.to_metadata()
        write_json(self.directory / METADATA, metadata)
        warning = outcome.format_training_warning() if facts["finished"] else None
        facts |= {"metadata": metadata, "outcome": outcome, "warning": warning}
        facts["pretrained_models"] = list(map(format_with_license, self.pretrained_models))
        selection = Selection.from_metadata(metadata)
        facts["postprocessing"] = render_card_section(selection, self.values["labels"])
        card = render_template("card.md", run=self, literal=escape_markdown, **facts)
        OutputManifest(self.directory, "training").write_text(CARD.as_posix(), card)
        if warning:
            log.warning(warning)

    def _build_configs(self) -> dict[str, dict[str, Any]]:
        configs = {"train.json": self.values, "metadata.json": self._build_metadata()}
        shared = {key: value for key, value in self.values.items() if key not in NOT_SHARED}
        for command in ("inference", "evaluation"):
            config = read_config(self.source, command)
            keys = find_referenced_keys(shared, [*config, "imports"])
            configs[CONFIG_FILES[command]] = config | {k: shared[k] for k in shared if k in keys}
        return configs

    def _build_metadata(self) -> dict[str, Any]:
        metadata = read_json(self.source / METADATA)
        for key in (MAX_WIDTH_KEY, OTHER_DISTRIBUTIONS, SELECTION_KEY):  # They describe weights.
            metadata.pop(key, None)
        max_width = read_metadata(self.parent).get(MAX_WIDTH_KEY, 0)
        if "width" in self.ranges and self.ranges["width"][1] <= max_width:  # Fine-tuned on crops.
            metadata[MAX_WIDTH_KEY] = max_width
        source_network = get_network_definition(read_config(self.source, "training"))
        if not source_network["_target_"].endswith(name := self.network.name):
            described = f"{name}, trained with the pipeline of {self.source.name}."
            metadata |= {"name": name, "description": described}
        classes = Classes(self.values["labels"])
        formats = metadata["network_data_format"]
        image, pred = formats["inputs"]["image"], formats["outputs"]["pred"]
        image["spatial_shape"] = pred["spatial_shape"] = self.values["patch_size"]
        pred["channel_def"] = dict(zip(map(str, classes.ids), classes.names, strict=True))
        pred["num_channels"] = self.out_channels
        if self.plan:
            count = image["num_channels"] = self.values["in_channels"]
            names = self.modalities if len(self.modalities) == count else ["image"] * count
            image["channel_def"] = {str(channel): name for channel, name in enumerate(names)}
            image["modality"] = ", ".join(self.modalities) or "unknown"
        run_version = self.user_metadata.get("version", "0.1.0")
        return metadata | {
            "version": run_version,
            "changelog": {run_version: f"Trained with hybridseg {hybridseg.__version__}"},
            **{f"{name}_version": version(name) for name in ("monai", "numpy")},
            "pytorch_version": version("torch"),
            "data_source": f"{len(self.split.train)} labelled images, listed in split.json",
            **self.user_metadata,
            "network_data_format": formats,
            "eval_metrics": {},
            "network": self.network._asdict(),
            TRAINING_SETTINGS: {
                k: v for k, v in self.values.items() if k in SPLIT_KEYS | LENGTH_KEYS | WATCHED_KEYS
            },
            USER_KEYS: self.user_keys,
            INITIAL_WEIGHTS: self.initial_weights,
            UNLEARNT: self.unlearnt,
            TRAINING_RANGE: self.ranges,
            TRAINING_DISTRIBUTION: self.distribution,
            FINISHED: False,
            **TrainingOutcome(planned_step_count=self.planned_step_count).to_metadata(),
            METADATA_KEY: self.label_encoding and self.label_encoding.to_json(),
            RUN_FORMAT: FORMAT,
        }
