"""The subject of a benchmark: a trained run and labelled images, held-out ones first."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hybridseg.data.case import Case
from hybridseg.data.files import get_stem
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.split_record import SplitRecord
from hybridseg.io.json_file import read_json

Flags = dict[str, Any]


@dataclass
class Subject:
    """``flags`` are hybridseg's ``quality``, ``precision`` and ``device``."""

    run: Path
    data: Path
    count: int
    scratch: Path
    rounds: int = 1
    flags: Flags = field(default_factory=dict)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.run / "configs/inference.json")

    @property
    def pairs(self) -> dict[str, Any] | None:
        return read_json(self.run / "configs/evaluate.json").get("pairs")

    @property
    def title(self) -> str:
        return f"{self.run.name}, {self.data.name}"

    @property
    def has_volumes(self) -> bool:
        return self.settings.get("image_kind") == "volume"

    @cached_property
    def cases(self) -> list[Case]:
        dataset = LabeledDataset(self.data, image_kind=self.settings.get("image_kind", "photo"))
        cases, trained_ids = dataset.get_cases(*dataset.parts), SplitRecord.load(self.run).train
        labeled = (case for case in cases if "label" in case)
        return sorted(labeled, key=lambda case: case["id"] in trained_ids)[: self.count]

    @cached_property
    def images(self) -> list[Path]:
        """Copies of the cases' images, in a directory with no other files."""
        return copy_files(
            [case["image"] for case in self.cases], self.create_directory() / "images"
        )

    @property
    def full_inference_flags(self) -> Flags:
        """The flags under which hybridseg runs every window, as the baseline does."""
        rows = self.settings["qualities"].items()
        qualities = {
            name: {k: None if k == "margin" else v for k, v in row.items()} for name, row in rows
        }
        return self.flags | {"qualities": qualities}

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def copy_files(files: Sequence[Path], directory: Path, stem_suffix: str = "") -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    names = (
        f"case{n:03}{stem_suffix}{f.name.removeprefix(get_stem(f))}" for n, f in enumerate(files)
    )
    return [
        Path(shutil.copyfile(f, directory / name)) for f, name in zip(files, names, strict=True)
    ]
