"""The GPU code paths, on a simulated CUDA device."""

import numpy as np
import pytest

from fault_injection import run_in_subprocess
from hybridseg import Segmenter
from hybridseg.acceleration.cuda_graphs import WARM_UP_CALL_COUNT
from simulated_cuda_jobs import run_on_gpu, segment_image, trigger_cuda_faults
from support import (
    BUNDLE,
    COTR,
    WNET_2D,
    each_network,
    get_minimal_flags,
    list_pairs,
    read_json,
    read_trainer_state,
    run,
    train_wnet,
)

STEP_COUNT = WARM_UP_CALL_COUNT + 2
TURING, HOPPER = (7, 5), (9, 0)  # Without bf16, which many CPUs emulate slowly, and with it.


def test_simulator_refuses_what_cuda_refuses():
    faults, *_ = run_in_subprocess(run_on_gpu, TURING, trigger_cuda_faults)
    assert all(word in f for word, f in zip(("same device", "numpy", "graph"), faults, strict=True))


@each_network
def test_training_replays_graphs_without_synchronizing(bundle, data, tmp_path):
    flags = get_minimal_flags(bundle) | {"epochs": 1, "steps_per_epoch": STEP_COUNT}
    flags |= {"precision": "fp32"}
    gpu_run, replay_count, synchronizations = run_in_subprocess(
        run_on_gpu, TURING, run, "training", bundle, data, tmp_path / "gpu", **flags
    )
    assert replay_count == 2 * (STEP_COUNT - WARM_UP_CALL_COUNT)  # Gradients, and Muon.
    assert synchronizations == [0] * (STEP_COUNT - 1)
    if bundle in (BUNDLE, COTR):  # Training the larger networks twice would take too long.
        plan = {"plan": gpu_run / "plan.json"} if (gpu_run / "plan.json").exists() else {}
        cpu_run = run("training", bundle, data, tmp_path / "cpu", **flags | plan)
        gpu_loss, cpu_loss = (
            read_trainer_state(p)["history"][-1]["loss"] for p in (gpu_run, cpu_run)
        )
        assert gpu_loss == pytest.approx(cpu_loss, rel=0.01)


@each_network
def test_inference_gives_the_cpu_mask(ready, data):
    image, flags = list_pairs(data)[0]["image"], {"quality": "fast", "precision": "fp32"}
    (mask, transfer_count), *_ = run_in_subprocess(
        run_on_gpu, TURING, segment_image, ready, image, **flags
    )
    assert transfer_count > 0
    assert mask.any()
    assert np.mean(mask == Segmenter(ready, **flags)(image)) > 0.999


@pytest.mark.parametrize("capability", [TURING, HOPPER], ids=["fp16", "bf16"])
def test_mixed_precision_training_validates(lesions, tmp_path, capability):
    flags = {"steps_per_epoch": STEP_COUNT, "patch_size": [32, 32], "batch_size": 2}
    trained, *_ = run_in_subprocess(
        run_on_gpu, capability, train_wnet, WNET_2D, lesions, tmp_path / "run", **flags
    )
    assert bool(read_trainer_state(trained)["scaler"]) == (capability < (8, 0))
    assert "val_dice" in read_json(trained / "configs/metadata.json")["eval_metrics"]
