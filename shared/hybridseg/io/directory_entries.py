"""Classifying directory entries that are not data: system files and dangling symlinks."""

import re
from pathlib import Path

from hybridseg.errors import UserError

_SYSTEM_NAME = re.compile(
    r"""
    \..* | .*~ | ~\$.* | __pycache__ | lost\+found | lost\.dir  # Unix, editors and Android
    | __macosx | icon\r | network\ trash\ folder | temporary\ items | thevolumesettingsfolder
    | \$recycle\.bin | recycler | recycled | system\ volume\ information | found\.\d{3}
    | thumbs\.db | ehthumbs(_vista)?\.db | desktop\.ini | autorun\.inf | \$extend | \$avg
    | albumart(small|_\{.*)\.jpg
    | .*(zone\.identifier | [:\uf03a](encryptable|com\.\w+\..*))([:\uf03a]\$data)?  # NTFS streams
    | @eadir | @tmp | @recycle | @recently-snapshot | @transcode | @__thumb | @sharebin  # NAS
    | \#recycle | \#snapshot | ~snapshot | .*@syno(resource|eastream)
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
DOCUMENT_SUFFIXES = (
    *(".txt", ".md", ".rst", ".pdf", ".html", ".doc", ".docx", ".log", ".cfg", ".yaml", ".yml"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".bval", ".bvec", ".py", ".ipynb", ".sh"),
    *(".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".pt", ".pth", ".ckpt"),
)
DOCUMENT_NAMES = ("readme", "license", "licence", "changes")


def is_system_name(name: str) -> bool:
    """Return whether ``name`` is hidden, or created by an operating system or storage device."""
    return _SYSTEM_NAME.fullmatch(name) is not None


def is_dangling_symlink(path: Path) -> bool:
    """Return whether ``path`` is a symlink whose missing target could be data or a directory."""
    name = path.name.lower()
    is_document = name.endswith(DOCUMENT_SUFFIXES) or name in DOCUMENT_NAMES
    return path.is_symlink() and not path.exists() and not is_document


def describe_dangling_symlink(path: Path) -> str:
    return f"{path}: is a dangling symlink to {path.readlink()}"


def require_no_dangling_symlink(path: Path) -> None:
    """Raise ``UserError`` if ``path`` is missing because it or a parent is a dangling symlink."""
    for candidate in (path, *path.parents):
        if candidate.exists():
            return
        if candidate.is_symlink():
            raise UserError(f"{describe_dangling_symlink(candidate)}. Fetch or mount its target.")
