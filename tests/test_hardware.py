"""What the library assumes of devices, containers and signals."""

import os
import signal

import pytest
import torch

from hybridseg import hardware, ranks, resources
from hybridseg.errors import UserError
from hybridseg.planning.costs import Machine
from hybridseg.runs.checkpoints import Checkpoints

GIB = 2**30


@pytest.fixture
def broken_gpu(monkeypatch):
    """A GPU that the driver lists, but for which PyTorch has no kernels."""

    def raise_no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with DSA")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "zeros", raise_no_kernel)
    hardware._find_cuda_fault.cache_clear()
    yield
    hardware._find_cuda_fault.cache_clear()


def test_unusable_gpu_falls_back_to_the_cpu_unless_it_was_requested(broken_gpu):
    assert hardware.select_device("auto") == torch.device("cpu")
    with pytest.raises(UserError, match=r"no kernel image is available\. Use --device cpu"):
        hardware.select_device("cuda:0")


def test_precision_follows_the_selected_gpu(monkeypatch):
    capabilities = [(8, 6), (7, 5)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    dtypes = [hardware.select_dtype("auto", torch.device("cuda", index)) for index in range(2)]
    assert dtypes == [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_out_of_memory_errors_are_recognized(message, expected):
    assert hardware.is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, False), (torch.bfloat16, True)])
def test_fp32_turns_tf32_off_within_its_context(dtype, expected):
    with hardware.configure_cudnn(torch.device("cuda"), dtype):
        assert torch.backends.cudnn.allow_tf32 == expected
        assert torch.backends.cudnn.enabled
    assert torch.backends.cudnn.allow_tf32


CGROUP_V2 = {
    "self": "0::/job/step\n",
    "job/memory.max": f"{GIB}\n",
    "job/cpu.max": "250000 100000\n",
    "job/step/memory.max": "max\n",
    "job/step/cpu.max": "max 100000\n",
}
CGROUP_V1 = {
    "self": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
    "memory/memory.limit_in_bytes": f"{GIB}\n",
    "cpu/cpu.cfs_quota_us": "300000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_plan_respects_container_limits_and_other_ranks(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "self")
    for affinity, expected in ((range(64), 3), (range(2), 2)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=affinity: cores, raising=False)
        assert resources.count_cores() == expected
    assert Machine.from_device("cpu", "fp32").memory == GIB
    monkeypatch.setattr(ranks, "count_local_ranks", lambda: 4)
    assert Machine.from_device("cpu", "fp32").memory == GIB // 4


def test_gpu_memory_excludes_other_processes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: GIB)
    assert hardware.get_device_memory(torch.device("cuda")) == 4 * GIB


def test_only_a_second_ctrl_c_skips_the_save(tmp_path):
    with Checkpoints(tmp_path, {}, set()).saving_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            pytest.fail("The forwarded SIGTERM interrupted the step.")
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
