"""The functions that `test_simulated_cuda` runs in a subprocess, which must import them by name."""

import numpy as np
import pytest
import torch

from hybridseg import Segmenter
from hybridseg.training.gradient_step import GradientStep
from simulated_cuda import counts, install_simulated_cuda


def run_on_gpu(capability, function, *arguments, **options):
    """Return the result of `function`, and the simulator's counts."""
    install_simulated_cuda(capability)
    step, synchronizations = GradientStep.__call__, []

    def count_step(self, *batch):
        synchronizations.append(counts["synchronizations"])
        return step(self, *batch)

    GradientStep.__call__ = count_step
    result = function(*arguments, **options)
    return result, counts["replays"], np.diff(synchronizations).tolist()


def segment_image(bundle, image, **flags):
    return Segmenter(bundle, **flags)(image), counts["synchronizations"]


def trigger_cuda_faults():
    values, faults = torch.ones(3, device="cuda"), []

    def capture_read():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            values.sum().item()

    for action in (lambda: values + torch.ones(3), values.numpy, capture_read):
        with pytest.raises((RuntimeError, TypeError)) as fault:
            action()
        faults.append(str(fault.value))
    return faults
