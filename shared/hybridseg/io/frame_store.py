"""Reading Stanford AIMI's thyroid clips, one frame at a time, from their single HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.limits import require_image_size
from hybridseg.io.reading import translate_read_errors

SUFFIXES = (".hdf5", ".h5")
TABLES = ("image", "mask", "annot_id", "frame_num")


def is_frame_store(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def list_frames(path: Path) -> list[tuple[str, str]]:
    """Return the nodule id and the frame number of each row."""
    with _open_store(path) as store:
        if missing := [name for name in TABLES if name not in store]:
            raise UserError(f"{path}: lacks {', '.join(missing)}, which AIMI's thyroid clips have.")
        image, mask, nodules, numbers = (store[name] for name in TABLES)
        is_valid = (
            image.ndim == 3 and mask.shape == image.shape and image.dtype == mask.dtype == "u1"
        )
        if not is_valid or len(nodules) != len(image) or len(numbers) != len(image):
            raise UserError(
                f"{path}: image and mask must be bytes of one shape (frame, row, column), with an "
                "annot_id and a frame_num for each frame."
            )
        require_image_size(path, image.shape[1:])
        return list(zip(_read_strings(nodules), _read_strings(numbers), strict=True))


def read_frame(path: Path, table: str, row: int) -> NDArray:
    """Return one ``row`` of ``table``, which is ``image`` or ``mask``, indexed (x, y)."""
    with _open_store(path) as store:
        return store[table][row].T


def _read_strings(column: Any) -> list[str]:
    return np.ravel(column[()]).astype(str).tolist()


@contextmanager
def _open_store(path: Path) -> Iterator[Any]:
    import h5py

    # Locking fails on read-only and network drives, where files of this size are often stored.
    with translate_read_errors(path), h5py.File(path, locking=False) as store:
        yield store
