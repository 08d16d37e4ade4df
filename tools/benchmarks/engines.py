"""Other inference engines against ``FusedNetwork``, on batches of a run's windows."""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.pipelines import HybridsegPipeline
from benchmarks.subjects import Subject
from benchmarks.workers import PEERS, measure_seconds, run_in_subprocess
from hybridseg.hardware import select_device, to_channels_last

Predict = Callable[[Tensor], Tensor]
Engine = Callable[[HybridsegPipeline, list[Tensor], Path], Predict]


def compare(subject: Subject) -> Iterator[str]:
    """Yield a row of each engine's relative speed, setup time and agreement with fp32."""
    fused_seconds, _, agreement = run_in_subprocess(_measure, subject, _get_fused_network)
    cells = [f"{1000 * fused_seconds:.0f} ms, {agreement:.2%}"]
    on_cpu = select_device(subject.flags.get("device", "auto")).type == "cpu"
    for engine in list(ENGINES.values())[: None if on_cpu else 1]:
        try:
            seconds, setup_seconds, agreement = run_in_subprocess(_measure, subject, engine)
            cells.append(f"{fused_seconds / seconds:.2f}x, {setup_seconds:.0f} s, {agreement:.2%}")
        except RuntimeError as error:
            print(f"{subject.title}: {str(error)[-300:]}", file=sys.stderr)
            cells.append("failed")
    yield " | ".join(cells)


def _measure(subject: Subject, engine: Engine) -> tuple[float, float, float]:
    pipeline, directory = (
        HybridsegPipeline(subject.run, subject.full_inference_flags),
        subject.create_directory(),
    )
    calibration, *others = batches = _collect_batches(pipeline, subject)
    built: list[Predict] = []

    def set_up() -> None:
        built.append(engine(pipeline, batches[:1], directory))
        built[0](calibration)

    try:
        setup_seconds = measure_seconds(set_up)
    except Exception as error:  # Some engines' exceptions cannot be pickled.
        raise RuntimeError(str(error)) from None
    seconds = median(
        measure_seconds(partial(built[0], calibration)) for _ in range(5 * subject.rounds)
    )
    with torch.no_grad():
        reference = pipeline.config["network"].eval()
        agreement = [
            _to_classes(built[0](x)) == _to_classes(reference(x)) for x in others or batches
        ]
    return seconds, setup_seconds, float(torch.stack(agreement).float().mean())


def _collect_batches(pipeline: HybridsegPipeline, subject: Subject) -> list[Tensor]:
    """Return each image's middle batch, among those with the shape of the first batch."""
    inputs: list[Tensor] = []
    batches: list[Tensor] = []
    with pipeline.network.register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
        for image in subject.images:
            pipeline.prepare(case := {"image": image})
            pipeline.predict(case)
            same_shape = [x for x in inputs if x.shape == (batches or inputs)[0].shape]
            batches += [x.clone() for x in same_shape[len(same_shape) // 2 :][:1]]
            inputs.clear()
    return batches


def _to_classes(logits: Tensor) -> Tensor:
    return logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0


def _get_fused_network(
    pipeline: HybridsegPipeline, batches: list[Tensor], directory: Path
) -> Predict:
    return pipeline.network


def _compile_with_torch(
    pipeline: HybridsegPipeline, batches: list[Tensor], directory: Path
) -> Predict:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
    dtype, network = pipeline.network.dtype, copy.deepcopy(pipeline.config["network"]).eval()
    import_module("torch._inductor.config").load_config({"freezing": True})
    compiled = torch.compile(network, dynamic=False)

    @torch.no_grad()
    def predict(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, dtype, dtype != torch.float32):
            return compiled(to_channels_last(x)).float()

    return predict


def _export_onnx(
    pipeline: HybridsegPipeline, batches: list[Tensor], directory: Path, int8: bool
) -> Path:
    """Export the network. With ``int8``, quantize Conv and MatMul, calibrated on ``batches``."""
    network, path = pipeline.config["network"].eval(), directory / "network.onnx"
    torch.onnx.export(network, (batches[0],), path, input_names=["x"], external_data=False)
    if not int8:
        return path
    quantization, feed = (
        import_module("onnxruntime.quantization"),
        ({"x": x.numpy()} for x in batches),
    )
    reader = SimpleNamespace(get_next=lambda: next(feed, None))
    options = {
        "activation_type": quantization.QuantType.QUInt8,
        "op_types_to_quantize": ["Conv", "MatMul"],
    }
    quantization.quantize_static(path, directory / "int8.onnx", reader, per_channel=True, **options)
    return directory / "int8.onnx"


def _build_onnx_runtime(
    int8: bool, pipeline: HybridsegPipeline, batches: list[Tensor], directory: Path
) -> Predict:
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    runtime.set_default_logger_severity(3)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(_export_onnx(pipeline, batches, directory, int8), options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _build_openvino(
    int8: bool, pipeline: HybridsegPipeline, batches: list[Tensor], directory: Path
) -> Predict:
    sys.path.append(str(PEERS))
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It holds the telemetry.
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {
        "INFERENCE_PRECISION_HINT": "f32" if pipeline.network.dtype == torch.float32 else "bf16"
    }
    core = import_module("openvino").Core()
    model = core.compile_model(_export_onnx(pipeline, batches, directory, int8), "CPU", settings)
    return lambda x: torch.from_numpy(model(x.numpy())[0])


ENGINES: dict[str, Engine] = {
    "`torch.compile`": _compile_with_torch,
    "OpenVINO": partial(_build_openvino, False),
    "OpenVINO, int8": partial(_build_openvino, True),
    "ONNX Runtime": partial(_build_onnx_runtime, False),
    "ONNX Runtime, int8": partial(_build_onnx_runtime, True),
}
HEADING = " | ".join(("hybridseg", *ENGINES))
