"""Translating decoder exceptions into a ``UserError`` that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridseg.errors import UserError
from hybridseg.io.directory_entries import require_no_dangling_symlink
from hybridseg.io.signatures import explain_rejection


@contextmanager
def translate_read_errors(path: Path, *format_errors: type[Exception]) -> Iterator[None]:
    """Raise any exception of the block as a ``UserError`` with ``path`` and the cause.

    Args:
        format_errors: the exception types with which the decoder rejects a file's format.
    """
    try:
        require_no_dangling_symlink(path)
        if not path.is_dir():
            path.open("rb").close()
        yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{path}: needs more memory than is free.") from error
    except format_errors as error:
        raise UserError(f"{path}: {explain_rejection(path)}.") from error
    except ImportError as error:
        raise UserError(f"{path}: its decoder is not installed or too old ({error}).") from error
    except NotImplementedError as error:
        raise UserError(f"{path}: its encoding is not supported ({error}).") from error
    except Exception as error:  # Decoders report damage with errors of many types.
        reason = getattr(error, "strerror", None)
        detail = " ".join(str(error).split())
        cause = f"cannot be read ({reason})" if reason else f"is truncated or damaged ({detail})"
        raise UserError(f"{path}: {cause}.") from error
