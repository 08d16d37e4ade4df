"""Training samples per second, with their loading and augmentation, against stock MONAI."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai import losses
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer

from benchmarks.stock_augmentation import build_stock_augmentation, list_samples
from benchmarks.subjects import Subject
from benchmarks.workers import Worker
from hybridseg.acceleration.cuda_graphs import WARM_UP_CALL_COUNT
from hybridseg.acceleration.layers import accelerate
from hybridseg.config.config import Config
from hybridseg.config.resolution import load_config

MAX_WORKERS = 8
HEADING = "Batch | hybridseg | Stock | Ratio | GPU busy"
WARM_UP_STEPS, SECONDS = {"cpu": 2, "cuda": WARM_UP_CALL_COUNT + 2}, 5.0


def compare(subject: Subject) -> Iterator[str]:
    with Worker() as first, Worker() as second:
        builders = {first: build_hybridseg_trainer, second: build_stock_trainer}
        rounds = [
            [w.run_task(partial(measure_rate, subject, b, SECONDS)) for w, b in builders.items()]
            for _ in range(subject.rounds)
        ]
    hybridseg_rate, stock_rate = (median(results[n][0] for results in rounds) for n in (0, 1))
    batch, utilization = describe_batch(subject), rounds[-1][0][1]
    speedup = hybridseg_rate / stock_rate
    yield f"{batch} | {hybridseg_rate:.3g}/s | {stock_rate:.3g}/s | {speedup:.1f}x | {utilization}"


def describe_batch(subject: Subject) -> str:
    return "×".join(
        map(str, (build_config(subject)["batch_size"], *subject.settings["patch_size"]))
    )


def build_config(subject: Subject) -> Config:
    flags = {key: value for key, value in subject.flags.items() if key != "quality"}
    flags |= {"output_dir": str(subject.create_directory()), "epochs": 10**6, "init_from": False}
    config = load_config(subject.run, "training", flags)
    return config.bind({"train#dataset#data": tuple(subject.cases), "train#handlers": []})


def build_hybridseg_trainer(config: Config) -> Engine:
    return config["train#trainer"]


def build_stock_trainer(config: Config) -> Engine:
    """Return MONAI's trainer on cases cached in memory. On a GPU it uses AMP and workers."""
    batches, network = config["batches"], accelerate(config["network_def"])
    prepared = (batches.dataset[index] for index in range(len(batches.dataset)))
    samples = [
        sample for case in prepared for sample in list_samples(case, len(batches.patch_size))
    ]
    dataset, on_gpu = (
        Dataset(samples * 10**3, build_stock_augmentation(batches)),
        batches.device.type == "cuda",
    )
    workers = min(torch.get_num_threads(), MAX_WORKERS) * on_gpu
    torch.backends.cudnn.benchmark = True  # As the zoo's training configs set it.
    loader = DataLoader(
        dataset, workers, batch_size=batches.batch_size, shuffle=True, pin_memory=on_gpu
    )
    is_binary = config.metadata["network_data_format"]["outputs"]["pred"]["num_channels"] == 1
    loss: Any = losses.DiceCELoss(
        to_onehot_y=not is_binary, softmax=not is_binary, sigmoid=is_binary, batch=True
    )
    return SupervisedTrainer(
        batches.device,
        1,
        loader,
        network.to(batches.device),
        torch.optim.AdamW(network.parameters(), 1e-4),
        losses.DeepSupervisionLoss(loss),
        inferer=config["train#inferer"],
        amp=on_gpu,
        decollate=False,
    )


def measure_rate(
    subject: Subject, build: Callable[[Config], Engine], seconds: float
) -> tuple[float, str]:
    """Return samples per second, and the GPU's utilization. Neither trainer freezes a layer."""
    config, end_times = build_config(subject), list[float]()
    trainer, warm_up = build(config), WARM_UP_STEPS[config["batches"].device.type]

    @trainer.on(Events.ITERATION_COMPLETED)
    def record_step() -> None:
        is_last = (
            len(end_times) >= warm_up and time.perf_counter() - end_times[warm_up - 1] > seconds
        )
        if is_last or len(end_times) < warm_up:
            output: Any = trainer.state.output  # The stock trainer does not decollate it.
            float((output[0] if isinstance(output, list) else output)["loss"])  # Waits for a GPU.
        end_times.append(time.perf_counter())
        if is_last:
            trainer.terminate()

    with _monitor_gpu(config["batches"].device) as percentages:
        trainer.run()
    utilization = f"{fmean(percentages[len(percentages) // 2 :]):.0f}%" if percentages else ""
    return config["batch_size"] * (len(end_times) - warm_up) / (
        end_times[-1] - end_times[warm_up - 1]
    ), utilization


@contextmanager
def _monitor_gpu(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that, after the context, holds the driver's GPU utilization percentages."""
    percentages: list[int] = []
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        yield percentages
        return
    query = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid} --query-gpu=utilization.gpu"
    command = f"nvidia-smi {query} --format=csv,noheader,nounits -lms 200".split()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield percentages
        finally:
            monitor.terminate()
        percentages += (int(word) for word in monitor.communicate()[0].split() if word.isdigit())
