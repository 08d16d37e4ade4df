"""Inference as a sequence of separately timed stages, and hybridseg's implementation of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workers import measure_seconds
from hybridseg.config.resolution import load_config
from hybridseg.data.case import Case
from hybridseg.data.files import get_stem
from hybridseg.io.images import get_mask_suffix, write_mask

STAGES = ("prepare", "predict", "restore", "write")


class Pipeline(ABC):
    """Each stage updates a case, which starts with ``image`` and ``target``, the mask's path."""

    @abstractmethod
    def __init__(self, run: Path, flags: dict[str, Any]) -> None: ...

    @abstractmethod
    def prepare(self, case: Case) -> None: ...

    @abstractmethod
    def predict(self, case: Case) -> None: ...

    @abstractmethod
    def restore(self, case: Case) -> None: ...

    @abstractmethod
    def write(self, case: Case) -> None: ...


def get_mask_path(image: Path, directory: Path) -> Path:
    return directory / f"{get_stem(image)}_seg{get_mask_suffix(image)}"


def time_stages(
    pipeline_class: type[Pipeline],
    run: Path,
    flags: dict[str, Any],
    images: Sequence[Path],
    directory: Path,
) -> dict[str, float]:
    """Segment ``images``. Return the seconds per image of each stage and of ``load``."""
    loaded: list[Pipeline] = []
    seconds = {"load": measure_seconds(lambda: loaded.append(pipeline_class(run, flags)))}
    for image in images:
        case = {"image": image, "target": get_mask_path(image, directory)}
        for stage in STAGES:
            seconds[stage] = seconds.get(stage, 0) + measure_seconds(
                partial(getattr(loaded[0], stage), case)
            )
    return {stage: total / len(images) for stage, total in seconds.items()}


class HybridsegPipeline(Pipeline):
    """The stages of the ``inference`` command, run sequentially. The command overlaps them."""

    def __init__(self, run: Path, flags: dict[str, Any]) -> None:
        self.config = load_config(run, "inference", flags).bind({"dataset#data": ()})
        self.device = self.config["evaluator"].state.device
        self.network = self.config["inferer"].freeze(self.config["network"])

    def prepare(self, case: Case) -> None:
        case |= self.config["preprocessing"](case)

    def predict(self, case: Case) -> None:
        case["pred"] = self.config["inferer"](case["image"][None].to(self.device), self.network)[0]

    def restore(self, case: Case) -> None:
        case |= self.config["postprocessing"](case)

    def write(self, case: Case) -> None:
        write_mask(case["target"], case["pred"], case.get("geometry"))
