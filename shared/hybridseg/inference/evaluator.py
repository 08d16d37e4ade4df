"""The engine that takes cases through the network, for inference, validation and evaluation."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from torch import nn

from hybridseg import ranks
from hybridseg.acceleration.preparation import prepare_network
from hybridseg.data.case import Case
from hybridseg.errors import UserError, to_failure
from hybridseg.hardware import has_idle_core, is_out_of_memory, select_device
from hybridseg.inference.case_loader import CaseLoader
from hybridseg.inference.windows import WindowInferer
from hybridseg.io.weights import WEIGHTS, load_weights
from hybridseg.networks.blocks.shapes import to_scale_list
from hybridseg.progress import create_progress_bar

OUTPUT_KEYS = ("image", "label", "pred", "dice", "uncertainty")
TIMED_CASES, TIMED_SECONDS = 5, 1.5
MAX_FIRST_SECONDS = 8.0  # After a slower first case, no other is timed.


def load_network(
    network: nn.Module, bundle_root: str | Path, device: str = "auto", accelerate: bool = True
) -> nn.Module:
    """Return ``network`` with the bundle's weights. Raise ``UserError`` if it has none."""
    root = Path(bundle_root)
    if not (root / WEIGHTS).is_file():
        raise UserError(
            f"{root} has no trained weights ({WEIGHTS}). Train it, then use the run in its place:\n"
            f"  python -m monai.bundle run training --config_file {root / 'configs/train.json'} "
            "--dataset_dir DATA --output_dir RUN"
        )
    load_weights(root / WEIGHTS, network)
    return prepare_network(network, device, accelerate)


def count_outputs(network: nn.Module, channels: int, patch_size: Sequence[int]) -> int:
    """Return the output channel count, after testing ``network`` on one patch."""
    patch = next(network.parameters()).new_zeros(1, channels, *patch_size)
    try:
        with torch.no_grad():
            logits = to_scale_list(network.eval()(patch))[0]
        if logits.shape[2:] != patch.shape[2:]:
            raise ValueError(f"its output of {list(logits.shape[1:])} is no map of that size")
    except ImportError as error:
        raise UserError(f"The network needs a package: {str(error).splitlines()[0]}") from error
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The network cannot take patches of {patch_size} with {channels} channel"
            f"{'s' * (channels > 1)}: {str(error).rstrip('.')}. --patch_size sets their size."
        ) from error
    return logits.shape[1]


class CaseEvaluator(SupervisedEvaluator):
    """Predicts one case at a time, and gathers bad input in ``failures`` instead of stopping.

    ``state.output`` lists one dict with the case's ``OUTPUT_KEYS``, empty after a failure.
    Without a network, ``postprocessing`` gets each case as it was loaded. A case with a ``member``
    gets that one of an ensemble.

    Attributes:
        steps: what handlers do with each finished case. An error fails that case alone.
        keeps_logits: whether a loaded case must still have its ``logits`` in those steps.
    """

    def __init__(
        self,
        device: str,
        val_data_loader: CaseLoader,
        network: nn.Module | None,
        inferer: WindowInferer,
        postprocessing: Callable[[Case], Case],
        val_handlers: Sequence[Any] = (),
    ) -> None:
        self.steps: list[Callable[[Case], None]] = []
        self.keeps_logits: Callable[[Case], bool] = lambda case: False
        self._save: Callable[[Case], None] | None = None
        self._pending_save: tuple[Path, Future[None]] | None = None
        self._select: Callable[[Case], bool] = lambda case: True
        self.failures: list[UserError] = []
        self.handlers = val_handlers
        self._postprocess = postprocessing
        self._has_idle_core = has_idle_core(select_device(device))
        self._fused: Any = None
        super().__init__(
            select_device(device),
            val_data_loader,
            network,  # type: ignore[arg-type]
            inferer=inferer,
            val_handlers=val_handlers,
            decollate=False,
        )

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.freeze()
        self.failures = []
        if self.state.epoch_length:
            with ThreadPoolExecutor(1) as self._writer:
                super().run(global_epoch)
                self._finish_saving()
        self.failures = ranks.all_gather_lists(self.failures)

    def estimate_seconds(self) -> float:
        """Estimate the duration of a run from its first cases.

        The first case also pays for imports and kernel selection, so it counts only if it is alone.
        """
        self.freeze()
        times = [time.monotonic()]
        for item in islice(self.data_loader, TIMED_CASES):
            self._iteration(self, item)
            times.append(time.monotonic())
            if times[-1] - times[1] > TIMED_SECONDS or times[1] - times[0] > MAX_FIRST_SECONDS:
                break
        durations = [end - start for start, end in pairwise(times)]
        return fmean(durations[1:] or durations or [0]) * self.state.epoch_length

    def freeze(self) -> None:
        """Fuse a copy of the network's current weights, which later predictions use."""
        if self.network is not None:
            freeze = getattr(self.inferer, "freeze", lambda network: network)
            self._fused = freeze(self.network)

    def run_with_progress(
        self,
        title: str,
        select: Callable[[Case], bool] = lambda case: True,
        steps: Sequence[Callable[[Case], None]] = (),
        save: Callable[[Case], None] | None = None,
    ) -> None:
        """Run once.

        Args:
            select: loaded cases for which this is False are skipped.
            steps: further work on each finished case, after that of the handlers.
            save: the last step. It runs in another thread, concurrently with the next case.
        """
        self._select, self._save, self.steps = select, save, [*self.steps, *steps]
        with create_progress_bar(title, self.state.epoch_length) as bar:
            self.add_event_handler(Events.ITERATION_COMPLETED, lambda: bar.update())
            self.run()

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        if batchdata is None:
            return [{}]
        path, future = batchdata
        finished = None
        with self._isolate_failure(path):
            if self._select(case := future.result()):
                if not self._has_idle_core:  # Saving then overlaps only with reading.
                    self._finish_saving()
                case = self._postprocess(case) if self._fused is None else self.segment(case)
                for step in self.steps:
                    step(case)
                finished = case
        self._finish_saving()
        if finished is not None and self._save is not None:
            self._pending_save = path, self._writer.submit(self._save, finished)
        return [{k: v for k, v in (finished or {}).items() if k in OUTPUT_KEYS and v is not None}]

    def _finish_saving(self) -> None:
        if self._pending_save is not None:
            (path, future), self._pending_save = self._pending_save, None
            with self._isolate_failure(path):
                future.result()

    @contextmanager
    def _isolate_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                advice = " Try --device cpu." * (self.state.device.type != "cpu")
                self.failures.append(UserError(f"{path}: needs more memory than is free.{advice}"))
            else:
                self.failures.append(to_failure(error))

    def segment(self, case: Case) -> Case:
        started, image = time.monotonic(), case["image"].to(self.state.device)
        network = self._fused.get_member(case["member"]) if "member" in case else self._fused
        restore: Any = self._postprocess
        if self.keeps_logits(case):
            case["keeps_logits"] = True
        with self.mode(network):
            if isinstance(self.inferer, WindowInferer) and getattr(restore, "accepts_slabs", False):
                case["pred"] = self.inferer.iterate_slabs(image, network, len(restore.classes))
            else:  # Custom components get the full logits.
                case["pred"] = self.inferer(image[None], network)[0]
            return self._postprocess(case) | {"seconds": time.monotonic() - started}
