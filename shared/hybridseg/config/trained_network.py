"""Building a config's network for stored weights, without its random initialization."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybridseg.config.config import Config
from hybridseg.runs.metadata import get_network_definition

LOADER = {"_target_": "hybridseg.inference.load_network", "network": "@network_def"}
INITIALIZERS = frozenset(
    {
        *(nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_),
        *(Tensor.normal_, Tensor.uniform_),
        *(Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_),  # The truncated normal.
    }
)


def load_trained_network(config: Config) -> nn.Module:
    """Return the `network` of an inference or evaluation config, which then caches it.

    `load_network` overwrites every parameter or raises an error, so none needs initial values. A
    user's network may derive other state from them, and is initialized.
    """
    loader = config.values.get("network")
    if isinstance(loader, dict) and LOADER.items() <= loader.items():
        definition = get_network_definition(config.values)
        if isinstance(definition, dict) and str(definition.get("_target_")).startswith(
            "hybridseg."
        ):
            with _SkipInitialization():
                config["network_def"]
    return config["network"]


class _SkipInitialization(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)
