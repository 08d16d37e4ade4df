"""Segmenting from a Python program."""

import logging
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hybridseg.config.resolution import load_config
from hybridseg.config.trained_network import load_trained_network
from hybridseg.config.weights_check import require_matching_weights
from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.errors import UserError
from hybridseg.inference.evaluator import CaseEvaluator
from hybridseg.interaction.editor import MaskEditor
from hybridseg.interaction.initial_mask import InitialMask
from hybridseg.io.arrays import DecodedImage, InputFormat
from hybridseg.io.images import VOLUME, is_hybridseg_mask, write_mask
from hybridseg.io.memory_images import decode_memory_image
from hybridseg.measurements.cardiac import (
    CardiacFunction,
    compute_cardiac_function,
    find_cardiac_classes,
)
from hybridseg.measurements.scale import apply_pixel_spacing
from hybridseg.measurements.structures import measure_case
from hybridseg.measurements.vessels import measure_case_vessels
from hybridseg.reports.tables import Row
from hybridseg.runs.layout import find_bundle
from hybridseg.runs.metadata import get_input_format, get_model_warnings, get_unlearnt_classes
from hybridseg.training.outcome import TrainingOutcome
from hybridseg.transforms.uncertainty import ProbabilityMaps
from hybridseg.workflows.terminal import unwrap_user_errors

log = logging.getLogger(__name__)

File = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of ``Segmenter.predict``.

    Attributes:
        mask: what calling the ``Segmenter`` returns.
        probabilities: if requested, a float32 map for each of ``Segmenter.labels`` in that order,
            indexed as the mask's array is. They precede any cleanup of the mask.
        measurements: a row for each class and frame, with the columns of ``measurements.csv``.
        vessel_measurements: likewise for each class of a 2D image that is named as a vessel.
        cardiac_function: for a cine with a class that is named as a ventricle; otherwise None.
        uncertainty: 1 minus the expected Dice of the mask.
        warnings: the notes that the report would show.
    """

    mask: Any = field(repr=False)
    probabilities: NDArray | None = field(repr=False)
    measurements: list[Row]
    vessel_measurements: list[Row]
    cardiac_function: CardiacFunction | None
    uncertainty: float
    warnings: list[str]


class Segmenter:
    """Loads a bundle's network once, and gives the masks that the ``inference`` command would.

    Args:
        bundle: a run, a bundle's directory, or the name of a built-in bundle.
        flags: those of ``inference``, such as ``device="cpu"`` or ``quality="fast"``.

    Attributes:
        labels: class names by id.
        unlearnt_classes: the classes that no training label had, which the masks never contain.
        validation_dice: the model's validation Dice, or None if none was measured.
        model_summary: the sentence that states that score in reports.

    Example:
        >>> segmenter = Segmenter("nnwnet_hippocampus")
        >>> nibabel.save(segmenter(nibabel.load("crop.nii.gz")), "mask.nii.gz")
    """

    @unwrap_user_errors()
    def __init__(self, bundle: File, **flags: Any) -> None:
        config = load_config(find_bundle(bundle), "inference", flags).bind({"dataset#data": ()})
        require_matching_weights(config)
        self.labels = dict(sorted((int(key), name) for key, name in config["labels"].items()))
        self.classes = Classes(config["labels"], config.values.get("regions"))
        self._pixel_spacing_mm = config["pixel_spacing_mm"]
        load_trained_network(config)
        self._evaluator: CaseEvaluator = config["evaluator"]
        self._evaluator.freeze()
        self._prepare, self._model_warnings = (
            config["dataset"].transform,
            get_model_warnings(config.metadata),
        )
        self._input_format = InputFormat(
            config.values.get("image_kind") == VOLUME,
            get_input_format(config.metadata)["num_channels"],
        )
        self.unlearnt_classes = get_unlearnt_classes(config.metadata)
        if names := ", ".join(self.unlearnt_classes):
            self._model_warnings.append(
                f"The weights never learnt {names}: no training label had an example."
            )
        outcome = TrainingOutcome.from_metadata(config.metadata)
        self.validation_dice, self.model_summary = outcome.validation_dice, outcome.format_score()
        log.info(self.model_summary)

    def __call__(
        self, image: Any, affine: ArrayLike | None = None, save_to: File | None = None
    ) -> Any:
        """Return the class ids of ``image``. Its report notes are issued as warnings.

        A nibabel or SimpleITK image gets an image of its own type and geometry. An array, a tensor
        or a Pillow image gets a NumPy array of its own spatial shape. A file gets one that is
        indexed (row, column), (frame, row, column), or for a volume as nibabel indexes its mask.

        Args:
            image: any of those, a DICOM series directory, or a list with one for each channel.
            affine: for an array or a tensor, the matrix from its indices to RAS mm.
            save_to: a path for the mask file that ``inference`` would write.
        """
        case, source = self._segment(image, affine)
        _issue_warnings(case)
        if save_to is not None:
            _save_mask(Path(save_to), case)
        return _restore_mask(case, source)

    def predict(
        self, image: Any, affine: ArrayLike | None = None, *, probabilities: bool = False
    ) -> Prediction:
        """Return the mask of ``image`` with its measurements, and optionally its probabilities.

        Probabilities take 4 bytes for each voxel and class.
        """
        case, source = self._segment(image, affine, keeps_logits=probabilities)
        _issue_warnings(case)
        maps = None
        if probabilities:
            stack = ProbabilityMaps(case).stack_probabilities()
            maps = np.stack([_restore_axes(values, case, source) for values in stack])
        sizes, cardiac_function = measure_case(case, self.classes), None
        if "geometry" in case and len(sizes) > 1 and find_cardiac_classes(self.classes):
            volumes = [{size.name: size.ml for size in frame} for frame in sizes]
            cardiac_function = compute_cardiac_function(
                volumes, self.classes, unlearnt=self.unlearnt_classes
            )
        return Prediction(
            _restore_mask(case, source),
            maps,
            [
                size.to_row() | {"frame": number}
                for number, frame in enumerate(sizes, 1)
                for size in frame
            ],
            [
                {"class": name, **vessels._asdict(), "frame": number}
                for number, frame in enumerate(measure_case_vessels(case, self.classes), 1)
                for name, vessels in frame.items()
            ],
            cardiac_function,
            case["uncertainty"],
            case["notes"],
        )

    def edit(self, image: Any, affine: ArrayLike | None = None) -> MaskEditor:
        """Segment ``image``, and return an editor that corrects the mask by clicks."""
        case, source = self._segment(image, affine, keeps_logits=True)
        return MaskEditor(
            InitialMask.from_case(case, self.classes),
            lambda values: _restore_axes(values, case, source),
        )

    def case(
        self, image: Any, affine: ArrayLike | None = None, *, keeps_logits: bool = False
    ) -> Case:
        """Return the segmented case, with the mask as ``pred``."""
        return self._segment(image, affine, keeps_logits)[0]

    @unwrap_user_errors()
    def _segment(
        self, image: Any, affine: ArrayLike | None, keeps_logits: bool = False
    ) -> tuple[Case, DecodedImage | None]:
        """Return the segmented case, and its first channel's source unless that is a file."""
        channels = image if isinstance(image, list | tuple) and image else [image]
        sources = [
            None
            if isinstance(channel, str | os.PathLike)
            else decode_memory_image(channel, affine, self._input_format)
            for channel in channels
        ]
        paths = [s.name if s else Path(c) for c, s in zip(channels, sources, strict=True)]
        case: Case = {"image": paths}
        if any(sources):
            case["decoded"] = [source and source.content for source in sources]
        elif affine is not None:
            raise UserError("affine is for arrays and tensors. A file states its own geometry.")
        case = self._evaluator.segment(self._prepare(case) | {"keeps_logits": keeps_logits})
        case = apply_pixel_spacing(case, self._pixel_spacing_mm)
        notes = self._model_warnings + case["notes"]
        return case | {"notes": notes, "validation_dice": self.validation_dice}, sources[0]


def _issue_warnings(case: Case) -> None:
    for note in case["notes"]:
        warnings.warn(f"{case['files']['image']}: {note}", stacklevel=3)


def _restore_axes(values: NDArray, case: Case, source: DecodedImage | None) -> NDArray:
    if source:
        return source.restore_axes(values)
    return values if "geometry" in case else values.T


def _restore_mask(case: Case, source: DecodedImage | None) -> Any:
    mask = _restore_axes(case["pred"], case, source)
    return source.wrap_mask(mask) if source else mask


def _save_mask(path: Path, case: Case) -> None:
    if not path.name.endswith(suffix := ".nii.gz" if case["pred"].ndim > 2 else ".png"):
        raise UserError(f"save_to={path} must end in {suffix} for this image.")
    if path.exists() and not is_hybridseg_mask(path, verify_checksum=True):
        raise UserError(
            f"save_to={path} exists and was modified or not written by hybridseg. Choose another "
            "path."
        )
    write_mask(path, case["pred"], case.get("geometry"), case.get("pixel_mm"))
