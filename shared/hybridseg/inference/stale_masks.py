"""Renaming the earlier masks of images that inference could not segment again."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.files import get_stem
from hybridseg.inference.mask_manifest import MaskManifest
from hybridseg.io.file_names import find_free_path
from hybridseg.io.images import is_hybridseg_mask


def rename_stale_masks(
    mask_manifest: MaskManifest, cases: Sequence[Case], check_settings: bool
) -> list[str]:
    """Rename each stale mask of ``cases``, and its maps, to ``STEM.stale-N.SUFFIX``.

    Nothing is deleted, and an edited file keeps its name. Returns one warning for each mask.
    """
    warnings = []
    stale = mask_manifest.find_stale_masks(cases, check_settings) if cases else {}
    for name, map_names in sorted(stale.items()):
        # Maps first: after a crash, the mask's record still lists those that remain.
        for map_path in map(mask_manifest.directory.joinpath, map_names):
            if map_path.is_file() and is_hybridseg_mask(map_path, verify_checksum=True):
                _rename_file(map_path)
        new_name = _rename_file(mask_manifest.directory / name).name
        mask_manifest.remove_record(name)
        warnings.append(f"An earlier mask is out of date: {name} was renamed to {new_name}.")
    return warnings


def _rename_file(path: Path) -> Path:
    suffix = path.name.removeprefix(get_stem(path))
    names = (f"{get_stem(path)}.stale-{number}{suffix}" for number in count(1))
    return path.rename(find_free_path(path.parent, names))
