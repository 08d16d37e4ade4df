"""Finding a DICOM series' slices, their order and their grid, from headers alone."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybridseg.errors import UserError, format_list
from hybridseg.io import dicom
from hybridseg.io.dicom import Content
from hybridseg.io.dicom_phases import join_cine_slices, sort_phases
from hybridseg.io.dicom_plane import (
    ORIENTATION,
    POSITION,
    SPACING,
    THICKNESS,
    Defaults,
    Plane,
    get_frame_value,
)
from hybridseg.io.dicom_slice_steps import fit_slice_grid
from hybridseg.io.directory_entries import is_dangling_symlink, is_system_name
from hybridseg.io.geometry import Geometry
from hybridseg.io.limits import MAX_AXIS_SIZE, require_volume_size
from hybridseg.io.reading import translate_read_errors

MAX_LISTED_SERIES = 10
SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"


class Stack(NamedTuple):
    phases: list[list[Plane]]
    """Indexed (phase, slice). Most series have one phase."""
    geometry: Geometry
    warnings: list[str]


def is_series_member(path: Path) -> bool:
    """Return whether ``path`` may belong to a series. An empty numbered file is a lost slice."""
    if is_system_name(path.name):
        return False
    if not path.is_file():
        return is_dangling_symlink(path)
    is_numbered = dicom.has_no_suffix(path) and any(map(str.isdigit, path.name))
    return dicom.is_dicom(path) or (is_numbered and not path.stat().st_size)


def is_slice(path: Path) -> bool:
    return dicom.is_dicom(path) and dicom.classify_file(path) is Content.SLICE


def list_member_files(path: Path) -> list[Path]:
    """Return the candidate files for a series directory, one slice or a multi-frame file."""
    if not path.is_dir() and not is_slice(path):
        return [path]
    directory = path if path.is_dir() else path.parent
    files = sorted(filter(is_series_member, directory.iterdir()))
    if path.is_dir() and not any(map(is_slice, files)):
        nested = (
            file.relative_to(directory) for file in directory.rglob("*") if is_series_member(file)
        )
        files = sorted(directory / f for f in nested if not any(map(is_system_name, f.parts)))
    return files


def read_stack(path: Path) -> Stack:
    """Return the sorted planes and the geometry of a series, without decoding pixels.

    Args:
        path: a directory with exactly one series, or a file, which selects its own series.
    """
    with translate_read_errors(path):
        headers = _read_candidate_headers(path)
        defaults = _get_defaults(list(headers.values()))
        stacks = join_cine_slices(_group_planes(headers, defaults))
        if not path.is_dir():
            stacks = [planes for planes in stacks if any(plane.path == path for plane in planes)]
        if not stacks and not path.is_dir():
            raise UserError(f"{path}: {dicom.explain_content(dicom.read_dataset(path))}.")
        if not stacks:
            raise UserError(f"{path}: holds no grey DICOM slices with a position in the patient.")
        if len(stacks) > 1:
            choices = [
                f"{planes[0].path}: one of {len(planes)} slices of "
                f"{'×'.join(map(str, planes[0].shape))}"
                for planes in stacks
            ]
            heading = (
                f"{path}: holds several series, or slices of several sizes or directions. Give "
                "each series a folder, or choose one by giving any of its files"
            )
            raise UserError(format_list(heading, choices, MAX_LISTED_SERIES))
        phases, phase_warnings = sort_phases(stacks[0], path)
        affine, slice_offsets = fit_slice_grid(planes := phases[0], path)
        slice_count = len(planes) if slice_offsets is None else round(slice_offsets[-1]) + 1
        shape = (*planes[0].shape, slice_count)
        require_volume_size(path, (*shape, len(phases)) if len(phases) > 1 else shape)
        has_slice_spacing = len(planes) > 1 or bool(planes[0].get_value(THICKNESS))
        used_headers = [plane.header for plane in stacks[0]]
        geometry = Geometry(
            shape,
            affine,
            source="DICOM",
            has_spacing=SPACING not in defaults and has_slice_spacing,
            has_orientation=ORIENTATION not in defaults,
            has_burned_in_annotation=any(map(dicom.has_burned_in_annotation, used_headers)),
            slice_offsets=slice_offsets,
            frames_of_reference=frozenset(
                str(uid) for header in used_headers if (uid := header.get("FrameOfReferenceUID"))
            ),
        )
    warnings = geometry.warnings + phase_warnings
    if slice_offsets is not None:
        warnings.append(
            f"Its slice step changes, so it was interpolated to {geometry.spacing[2]:.3g} mm steps."
        )
    if path.is_file() and len({plane.path for phase in phases for plane in phase}) > 1:
        warnings.append("It is one slice of a series, all of which was read from its folder.")
    return Stack(phases, geometry, warnings)


def _read_candidate_headers(path: Path) -> dict[Path, Any]:
    """Return the headers of the files that may belong to the scan at ``path``."""
    if len(files := list_member_files(path)) > MAX_AXIS_SIZE:
        raise UserError(
            f"{path}: is too large; the limit is {MAX_AXIS_SIZE:,} DICOM files in a folder."
        )
    headers, secondary_files = {}, set()
    for file in files:
        with translate_read_errors(file):
            content = dicom.classify_header(header := dicom.read_dataset(file))
            if content is Content.DAMAGED:
                raise UserError(f"{file}: {dicom.NO_PIXELS}.")
            if content in (Content.SLICE, Content.VOLUME):
                headers[file] = header
            # Beside a scanner's slices, these are a screenshot and a separate scan.
            if header.get("SOPClassUID") == SECONDARY_CAPTURE or content is Content.VOLUME:
                secondary_files.add(file)
    if path in headers:
        series = headers[path].get("SeriesInstanceUID")
        headers = {f: h for f, h in headers.items() if h.get("SeriesInstanceUID") == series}
    return {
        f: h for f, h in headers.items() if f not in secondary_files or path in secondary_files
    } or headers


def _get_defaults(headers: list[Any]) -> Defaults:
    """Return placeholders for the geometry tags that all ``headers`` lack."""
    defaults: dict[tuple[str, str], list[float]] = {}
    if not any(get_frame_value(header, 0, SPACING) for header in headers):
        defaults[SPACING] = [1, 1]
    if not any(get_frame_value(header, 0, ORIENTATION) for header in headers):
        frames = ((h, index) for h in headers for index in range(min(dicom.count_frames(h), 2)))
        positions = (
            np.array(get_frame_value(*frame, POSITION), float, ndmin=1) for frame in frames
        )
        if len({tuple(position[:2].round(2)) for position in positions}) == 1:  # Stacked along z.
            defaults[ORIENTATION] = [1, 0, 0, 0, 1, 0]
    return defaults


def _group_planes(headers: dict[Path, Any], defaults: Defaults) -> list[list[Plane]]:
    stacks_by_key: dict[tuple[Any, ...], list[list[Plane]]] = defaultdict(list)
    for file, header in headers.items():
        for plane in _read_planes(file, header, defaults):
            candidates = stacks_by_key[plane.header.get("SeriesInstanceUID"), plane.shape]
            for planes in candidates:
                if planes[0].has_same_axes(plane):
                    planes.append(plane)
                    break
            else:
                candidates.append([plane])
    return [planes for candidates in stacks_by_key.values() for planes in candidates]


def _read_planes(path: Path, header: Any, defaults: Defaults) -> list[Plane]:
    with translate_read_errors(path):
        require_volume_size(path, (header.Columns, header.Rows, dicom.count_frames(header)))
        if "MOSAIC" in (header.get("ImageType") or ()):
            raise UserError(f"{path}: is a mosaic of slices. Convert it to NIfTI first.")
        return [
            Plane.from_dataset(path, header, n, defaults) for n in range(dicom.count_frames(header))
        ]
