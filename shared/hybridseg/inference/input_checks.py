"""Checking each input against a run's record of its training images."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.data import Dataset
from monai.transforms import Compose

from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.channel_names import find_channel_names
from hybridseg.data.files import CHANNEL, get_stem
from hybridseg.errors import UserError
from hybridseg.io.arrays import ARRAY_SOURCE
from hybridseg.io.images import VOLUME
from hybridseg.planning.distribution import CheckDistributiond
from hybridseg.planning.laterality import has_lateral_name
from hybridseg.planning.ranges import CheckRangesd
from hybridseg.transforms.channel_order import Declaration, ReorderChannelsd, is_informative
from hybridseg.transforms.preprocessing import Pipeline, Preprocessing, Step

# Keys of metadata.json.
TRAINING_RANGE, TRAINING_DISTRIBUTION = "training_range", "training_distribution"
OTHER_DISTRIBUTIONS = "other_distributions"  # Set by tools/ship_weights.py.
MAX_WIDTH_KEY = "widest_image_mm"  # Set manually, for weights that accept only crops.


class InputChecks:
    """The checks of channel names, orientation, units, sizes and appearance.

    Args:
        metadata: the run's, which records its training images.
        dataset_dir: where channel names may be declared. With None, they are sought for each file.
        refuse: if False, an unfamiliar image only gets a note.
        refuse_appearance: if False, one whose appearance alone is unfamiliar only gets a note.
        plan: the config's ``labels`` and ``assume_orientation``, and its planned values.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        dataset_dir: str | Path | None,
        refuse: bool = True,
        refuse_appearance: bool = True,
        **plan: Any,
    ) -> None:
        self.metadata, self.dataset_dir, self.plan = metadata, dataset_dir, plan
        self.refuse, self.refuse_appearance = refuse, refuse and refuse_appearance

    def build_pipeline(self, preprocessing: Preprocessing, cases: Sequence[Case]) -> Pipeline:
        """Return the steps of ``preprocessing``, with the checks among them.

        Units and sizes are checked before resampling. Appearance is checked last, so that the more
        specific refusals of the preprocessing take precedence.
        """
        load: Step = Compose(preprocessing.loading)
        names = list(
            self.metadata["network_data_format"]["inputs"]["image"]["channel_def"].values()
        )
        if is_informative(names):
            load = ReorderChannelsd(names, self._build_channel_lookup(cases), self.refuse, load)
        elif self.refuse:
            load = Compose([_refuse_named_channels, load])
        steps: list[Step] = [load, *[_require_orientation] * requires_orientation(self.plan)]
        if ranges := self.metadata.get(TRAINING_RANGE):
            is_resized, max_width = (
                bool(self.plan.get("photo_size", True)),
                self.metadata.get(MAX_WIDTH_KEY),
            )
            steps += [
                CheckRangesd(ranges, self.plan["normalisation"], is_resized, self.refuse, max_width)
            ]
        steps += preprocessing.transforms[len(preprocessing.loading) :]
        if reference := self.metadata.get(TRAINING_DISTRIBUTION):
            others = self.metadata.get(OTHER_DISTRIBUTIONS)
            steps += [
                CheckDistributiond(reference, self.refuse_appearance, len(names) == 1, others)
            ]
        return Pipeline(steps, preprocessing.is_stateless)

    def _build_channel_lookup(self, cases: Sequence[Case]) -> Callable[[Case], Declaration | None]:
        if self.dataset_dir is None:
            return lambda case: _get_listed_declaration(case) or _find_file_declaration(case)
        dataset_dir = Path(self.dataset_dir).absolute()
        declarations = find_channel_names(dataset_dir, cases)
        by_directory = {path.parent: (path, names) for path, names in declarations.items()}

        def find_declaration(case: Case) -> Declaration | None:
            if declaration := _get_listed_declaration(case):
                return declaration
            if dataset_dir in declarations:  # A data list, whose images may be anywhere.
                return dataset_dir, declarations[dataset_dir]
            directories = get_image_paths(case)[0].absolute().parents
            return next(filter(None, map(by_directory.get, directories)), None)

        return find_declaration


class CheckedDataset(Dataset):
    """MONAI's ``Dataset``, whose cases also pass ``checks``, unless that is None."""

    def __init__(
        self, data: Sequence[Case], transform: Preprocessing, checks: InputChecks | None
    ) -> None:
        super().__init__(data, checks.build_pipeline(transform, data) if checks else transform)


def requires_orientation(values: Mapping[str, Any]) -> bool:
    """Return whether a class is named by its side, or training did not flip left and right."""
    if values["assume_orientation"] or values.get("image_kind") != VOLUME:
        return False
    if not (dims := len(values.get("patch_size") or ())):
        return False
    if has_lateral_name(list(values["labels"].values())):
        return True
    if values.get("slice_axis") == "R":  # A 2D network never sees across sagittal slices.
        return dims == 3 and 0 not in values["mirror_axes"]
    return dims - 1 not in values["mirror_axes"]


def build_orientation_error(path: Path) -> UserError:
    return UserError(
        f"{path}: the header states no orientation, and this model tells left from right. Set the "
        "orientation in the header, or pass --assume_orientation True to use the axes as they are "
        "stored."
    )


def _require_orientation(case: Case) -> Case:
    if "geometry" in case and not case["geometry"].has_orientation:
        if case["geometry"].source == ARRAY_SOURCE:
            raise UserError(
                f"{case['files']['image']}: has no orientation, and this model tells left from "
                "right. Pass affine, or assume_orientation=True if its axes are in RAS order."
            )
        raise build_orientation_error(case["files"]["image"])
    return case


def _get_listed_declaration(case: Case) -> Declaration | None:
    """Return the modalities in the file names of a case that was joined by them."""
    names = case.get("channel_names")
    return (get_image_paths(case)[0].parent, list(names)) if names else None


def _refuse_named_channels(case: Case) -> Case:
    if names := case.get("channel_names"):
        raise UserError(
            f"{get_image_paths(case)[0]}: has a file for each of {', '.join(names)}, but the model "
            "records no channel names, so their order is unknown. Number the files as in a_0000 "
            "and a_0001, or give a data list as --dataset_dir."
        )
    return case


def _find_file_declaration(case: Case) -> Declaration | None:
    """Find a case's channel names. For a list of files, this needs suffixes such as ``_0001``."""
    files = get_image_paths(case)
    if "decoded" in case and not files[0].exists():
        return None
    for path, names in find_channel_names(files[0]).items():
        if len(files) == 1:
            return path, names
        indices = [int(match[2]) for file in files if (match := CHANNEL.fullmatch(get_stem(file)))]
        if sorted(indices) == list(range(len(names))):
            return path, [names[index] for index in indices]
    return None
