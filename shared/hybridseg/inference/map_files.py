"""The probability and uncertainty maps that inference can save with a mask."""

from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.files import get_map_name
from hybridseg.errors import UserError
from hybridseg.io.file_names import shorten_name
from hybridseg.io.images import get_mask_suffix, is_hybridseg_mask, write_mask
from hybridseg.transforms.uncertainty import MAX_LEVEL, ProbabilityMaps

UNCERTAINTY_INDEX = 0  # The background's index, as it has no probability map.


class MapFiles:
    """Rewrites an existing map with its mask, even if not requested, so that none becomes stale."""

    def __init__(
        self, directory: Path, class_ids: Sequence[int], probabilities: bool, uncertainty: bool
    ) -> None:
        self.directory, self.class_ids = directory, class_ids
        self.requested = [uncertainty, *[probabilities] * (len(class_ids) - 1)]

    def get_names(self, mask: Path, image: Path) -> dict[int, str]:
        """Return the relative paths of the maps to write, by class index."""
        suffix = get_mask_suffix(image) if mask.suffix in (".dcm", ".nrrd") else None
        names = [shorten_name(get_map_name(mask, class_id, suffix)) for class_id in self.class_ids]
        return {
            index: name.as_posix()
            for index, (name, is_requested) in enumerate(zip(names, self.requested, strict=True))
            if is_requested or self._is_unmodified(name)
        }

    def require_free(self, case: Case) -> None:
        for name in case["maps"].values():
            if (self.directory / name).exists() and not self._is_unmodified(name):
                raise UserError(
                    f"{self.directory / name}: is not an untouched map of ours, and would be "
                    "replaced."
                )

    def write(self, case: Case, previous_names: Sequence[str]) -> None:
        """Write the case's maps. ``previous_names`` lists the maps of the replaced mask."""
        for name in filter(self._is_unmodified, {*previous_names} - {*case["maps"].values()}):
            (self.directory / name).unlink()  # Of a class that these weights do not have.
        if not case["maps"]:
            return
        maps, grid = ProbabilityMaps(case), (case.get("geometry"), case.get("pixel_mm"))
        for index, name in case["maps"].items():
            levels = (
                maps.uncertainty if index == UNCERTAINTY_INDEX else maps.compute_probability(index)
            )
            write_mask(self.directory / name, levels, *grid, levels=MAX_LEVEL)

    def _is_unmodified(self, name: Path | str) -> bool:
        return (path := self.directory / name).is_file() and is_hybridseg_mask(
            path, verify_checksum=True
        )
