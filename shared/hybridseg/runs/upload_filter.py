"""The ``.gitignore`` that limits an upload of a run to files without case names or images.

``monai.bundle.push_to_hf_hub`` offers every file of the directory to the Hugging Face Hub, which
applies the ``.gitignore`` at its root.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from hybridseg.io.atomic import write_text

FILE_NAME = ".gitignore"
CONFIG_NAMES = ("train", "inference", "evaluate", "multi_gpu_train", "metadata")
SHAREABLE_FILES = (
    *(FILE_NAME, ".gitattributes", "LICENSE", "README.md", "plan.json", "seen_images.json"),
    *(f"configs/{name}.json" for name in CONFIG_NAMES),
    *("configs/logging.conf", "models/model.pt"),
    *("docs/README.md", "docs/curves.png", "docs/data_license.txt"),
    "scripts/**",
    "hybridseg/**",  # A run that was trained from a package carries the library.
)
HEADER = """\
# Git and the Hugging Face Hub take only the files listed here. The others, such as split.json
# and checkpoints/, can hold case names and images. To share another file, add a line: !/PATH
"""


@contextmanager
def filter_uploads(run_directory: Path, run_content: Iterable[str]) -> Iterator[None]:
    """Write the filter before a training, unless ``run_directory`` has a ``.gitignore``.

    It is removed again if the training leaves none of the paths in ``run_content``.
    """
    path = run_directory / FILE_NAME
    if is_new := not path.exists():
        write_text(path, _format_filter())
    try:
        yield
    finally:
        if is_new and not any((run_directory / name).exists() for name in run_content):
            path.unlink(missing_ok=True)


def _format_filter() -> str:
    directories = {PurePosixPath(name).parent.name for name in SHAREABLE_FILES} - {""}
    included = [*(f"{name}/" for name in sorted(directories)), *SHAREABLE_FILES]
    patterns = ["*", *(f"!/{name}" for name in included), "__pycache__/"]
    return HEADER + "".join(f"{pattern}\n" for pattern in patterns)
