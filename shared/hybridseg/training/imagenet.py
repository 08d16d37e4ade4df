"""Loading pretrained weights into a network's encoders: the only download that hybridseg makes."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hybridseg.errors import UserError, iterate_causes
from hybridseg.io.weights import load_state
from hybridseg.networks.blocks.encoders import PretrainedSpec, State

log = logging.getLogger(__name__)

FILE_NAME = "model.safetensors"
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
CLASSIFIER_PREFIXES = ("head", "fc", "classifier", "pre_logits")
# Commits on Hugging Face, so that a seed gives the same run after a repository changes.
# A model that is not listed comes from its main branch.
REVISIONS = {
    "convnext_pico.d1_in1k": "0d879cb0cfd9b851a13f007d3ed170dd049f1476",
    "convnext_tiny.in12k_ft_in1k": "aa096f03029c7f0ec052013f64c819b34f8ad790",
    "efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "swin_base_patch4_window12_384.ms_in22k_ft_in1k": "006b1859d333de1eaf2c2c5e332a8d530df6cb8a",
    "swin_small_patch4_window7_224.ms_in22k_ft_in1k": "221ee757828e4772df860bd42ef476de78dd5fc6",
    "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k": "d80a6aa3419a7f825d780d7dfe7fbf78f4a65039",
    "vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "vit_base_patch16_224.augreg_in21k": "bb70896cd6bffdd579c3d4f7284f39d0c4ab46c3",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
# As their model cards state them.
LICENSES = {
    "convnext_pico.d1_in1k": "Apache-2.0",
    "convnext_tiny.in12k_ft_in1k": "Apache-2.0",
    "resnet34.a1_in1k": "Apache-2.0",
    "resnet50.tv_in1k": "BSD-3-Clause",
    "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k": "MIT",
    "vit_base_patch16_224.augreg_in21k": "Apache-2.0",
    "vit_small_patch14_dinov2.lvd142m": "Apache-2.0",
}
MAX_TIMEOUT = 600  # In seconds. A very large HF_HUB_ETAG_TIMEOUT overflows in the HTTP client.
BATCH_COUNTER = "num_batches_tracked"  # Old files lack it, and nothing reads it.


class DownloadError(UserError):
    """Pretrained weights are not available. `advice` says how to supply them."""

    def __init__(self, advice: str) -> None:
        super().__init__(
            f"{advice}\nOr train from scratch, less accurately, with --pretrained False."
        )
        self.advice = advice


@dataclass(frozen=True)
class PretrainedAvailability:
    """Tells a planner whether a model's weights can be loaded, and downloads them to find out.

    Attributes:
        enabled: the config's `pretrained`.
        local_path: the config's `pretrained_path`. If it lacks the model, loading says so.
    """

    enabled: bool = True
    local_path: Path | None = None

    def __call__(self, source: str) -> bool:
        if not self.enabled or self.local_path is not None:
            return self.enabled
        try:
            _fetch_weights(source)
        except DownloadError as error:
            log.warning(
                f"{error.advice}\n"
                "Training continues with a network that needs no download, and is less accurate."
            )
            return False
        return True


def get_pretrained_specs(network: Any) -> list[PretrainedSpec]:
    """Return the modules of `network` that have ImageNet weights, if it declares any."""
    return network.get_pretrained_specs() if hasattr(network, "get_pretrained_specs") else []


def list_pretrained_models(network: nn.Module) -> list[str]:
    """Return timm's names for the ImageNet weights that `network` uses."""
    return list(dict.fromkeys(spec.source for spec in get_pretrained_specs(network)))


def format_with_license(source: str) -> str:
    return f"{source}, {LICENSES[source]}" if source in LICENSES else source


def list_pretrained_parameters(network: nn.Module) -> set[str]:
    """Return the names of the parameters of `network` that `load_pretrained` initializes."""
    pretrained = {
        parameter
        for spec in get_pretrained_specs(network)
        for parameter in spec.module.parameters()
    }
    return {name for name, parameter in network.named_parameters() if parameter in pretrained}


def load_pretrained(network: nn.Module, local_path: Path | None) -> None:
    """Load ImageNet weights into every pretrained module of `network`, or raise `UserError`.

    Args:
        network: a module with a method `get_pretrained_specs`.
        local_path: a weights file or a directory of them, which are identified by their content.
            Models that it lacks are downloaded.
    """
    if not (all_specs := get_pretrained_specs(network)):
        return
    specs_by_source = {
        source: [spec for spec in all_specs if spec.source == source]
        for source in list_pretrained_models(network)
    }
    paths: dict[str, Path] = {}
    for path in _list_weight_files(local_path):
        state = load_state(path)
        for source in [
            source for source, specs in specs_by_source.items() if _try_load(specs, state, path)
        ]:
            if paths.setdefault(source, path).resolve() != path.resolve():
                raise UserError(
                    f"--pretrained_path: both {paths[source]} and {path} fit {source}. Keep one."
                )
    if local_path is not None and not paths:
        raise UserError(
            f"--pretrained_path: {local_path} does not hold the weights of "
            f"{' or '.join(specs_by_source)}, in timm's form."
        )
    for source, specs in specs_by_source.items():
        if source not in paths:
            paths[source] = _fetch_weights(source)
            if not _try_load(specs, load_state(paths[source]), paths[source]):
                raise UserError(f"{paths[source]}: is not {source}. Delete it, and try again.")
        count = sum(p.numel() for spec in specs for p in spec.module.parameters())
        log.info(f"Loaded {count:,} pretrained weights for {source} from {paths[source]}")


def _list_weight_files(local_path: Path | None) -> list[Path]:
    if local_path is None:
        return []
    if not local_path.exists():
        raise UserError(f"--pretrained_path: {local_path} does not exist.")
    paths = (
        path for path in local_path.rglob("[!.]*") if path.suffix in SUFFIXES and path.is_file()
    )
    return sorted(paths) if local_path.is_dir() else [local_path]


def _try_load(specs: Sequence[PretrainedSpec], checkpoint: State, path: Path) -> bool:
    """Load `checkpoint` into the modules of `specs` if it is their model. Return whether it is."""
    from timm.models import adapt_input_conv

    model_keys = _list_model_keys(specs[0].source)
    states = []
    for spec in specs:
        try:
            with warnings.catch_warnings(action="ignore"):  # timm warns on resizing Swin's biases.
                converted = {
                    _flatten_key(name): tensor for name, tensor in spec.convert(checkpoint).items()
                }
        except AttributeError, AssertionError, IndexError, RuntimeError:
            return False
        # A deeper model of the same family has all the required tensors, and more.
        if any(
            name not in model_keys and not name.startswith(CLASSIFIER_PREFIXES)
            for name in converted
        ):
            return False
        state = spec.module.state_dict()
        for name, target in state.items():
            tensor = converted.get(
                _flatten_key(name), target if name.endswith(BATCH_COUNTER) else None
            )
            if not isinstance(tensor, torch.Tensor):
                return False
            if tensor.ndim == target.ndim == 4 and tensor.shape[1] == 3 != target.shape[1]:
                tensor = adapt_input_conv(target.shape[1], tensor)
            if tensor.shape != target.shape:
                return False
            if not tensor.isfinite().all():
                raise UserError(f"{path}: some weights are NaN or infinite.")
            state[name] = tensor
        states.append(state)
    for spec, state in zip(specs, states, strict=True):
        spec.module.load_state_dict(state)
    return True


def _flatten_key(name: str) -> str:
    """Return `name` as in timm's feature extractors, which have `features_0` for `features.0`."""
    return name.replace(".", "_")


def _list_model_keys(source: str) -> set[str]:
    import timm

    with torch.device("meta"):
        return set(map(_flatten_key, timm.create_model(source).state_dict()))


def _fetch_weights(source: str) -> Path:
    """Return the weights file of `source`, downloading it unless Hugging Face's cache has it."""
    import huggingface_hub as hub

    repository, revision = f"timm/{source}", REVISIONS.get(source, "main")
    if isinstance(
        cached := hub.try_to_load_from_cache(repository, FILE_NAME, revision=revision), str
    ):
        return Path(cached)
    log.info(f"Downloading {repository} from Hugging Face.")
    hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    try:
        return Path(hub.hf_hub_download(repository, FILE_NAME, revision=revision, token=False))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        *_, cause = iterate_causes(error)
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0]
        raise DownloadError(
            f"The pretrained weights {source} could not be downloaded: {reason}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/{revision}/{FILE_NAME} elsewhere, "
            "and give it, or a folder of such files, as --pretrained_path."
        ) from error
