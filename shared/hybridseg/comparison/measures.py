"""The computational cost and the scores of each network in a comparison."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hybridseg.config.resolution import load_config
from hybridseg.data.case import Case
from hybridseg.metrics.paired import Result
from hybridseg.reports.comparison import Gallery
from hybridseg.runs.checkpoints import read_checkpoint
from hybridseg.runs.layout import list_fold_directories
from hybridseg.workflows.evaluation import evaluate_with

Costs = dict[str, Any]


def measure_network(network: nn.Module, channels: int, patch_size: Sequence[int]) -> Costs:
    """Return the parameter count, and the convolution and matrix GFLOPs of one patch.

    It leaves ``network`` in evaluation mode, without gradients.
    """
    patch = next(network.parameters()).new_zeros(1, channels, *patch_size)
    # The counter does not support the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network.eval().requires_grad_(False)(patch)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return {"parameters": parameters, "gflops": counter.get_total_flops() / 1e9}


def get_training_length(run: Path) -> Costs:
    """Return the steps and minutes of ``run``, averaged over any folds."""
    checkpoints = filter(None, map(read_checkpoint, (run, *list_fold_directories(run))))
    last_records = [checkpoint["trainer"]["history"][-1] for checkpoint in checkpoints]
    return {
        "steps": round(fmean(record["step"] for record in last_records)),
        "minutes": fmean(record["minutes"] for record in last_records),
    }


def score_run(
    name: str, run: Path, flags: dict[str, Any], gallery: Gallery
) -> tuple[Result, Costs, dict[str, Any]]:
    """Evaluate a run, and draw its masks. Also returns its ``metrics.json``."""
    # Out-of-distribution cases are scored too.
    config = load_config(run, "evaluation", flags | {"refuse_unfamiliar": False})
    result, seconds = Result(), []

    def collect(case: Case) -> None:
        result.add(case["patient"], case["scores"])
        seconds.append(case["seconds"])
        gallery.add(name, case)

    summary = evaluate_with(config, collect)
    return result, {"seconds_per_case": median(seconds)}, summary
