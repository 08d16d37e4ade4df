"""Look up the named sizes of a network by the `_target_` of its config."""

import copy
from collections.abc import Mapping, Sequence
from pydoc import locate
from typing import Any, NamedTuple

CUSTOM = "custom"

type Variants = dict[str, dict[str, Any]]


class VariantTable(NamedTuple):
    """The result of a network's static method `get_variant_table(arguments)`."""

    variants: Variants
    """The size arguments of the constructor, by variant name."""
    default: str
    """The variant that the constructor builds without size arguments."""


def get_variants(target: str, arguments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the size arguments of each variant, or `{}` for a class of another library.

    It imports only the module of `target`, and never timm.

    Args:
        target: the dotted path of the network's class.
        arguments: its constructor arguments. WNet's variants depend on `spatial_dims`, and
            DouTransNet's on the length of `patches`.

    Example:
        >>> get_variants("hybridseg.networks.wnet.WNet", {"spatial_dims": 2})["2D-L"]
        {'widths': [32, 64, 128, 256, 512]}
    """
    return copy.deepcopy(_load_table(target, arguments).variants)


def find_variant(target: str, arguments: Mapping[str, Any]) -> str:
    """Return the name of the variant with the size that `arguments` give, or `"custom"`.

    Args:
        target: the dotted path of the network's class.
        arguments: its constructor arguments. A missing one, or None, is the constructor's default.

    Example:
        >>> find_variant("hybridseg.networks.cotr.CoTr", {"depths": (1, 1, 1), "layers": None})
        'CoTr-star'
    """
    variants, default = _load_table(target, arguments)
    if not variants:
        return CUSTOM
    size = {
        key: default_value if arguments.get(key) is None else _to_json_value(arguments[key])
        for key, default_value in variants[default].items()
    }
    return next((name for name, variant in variants.items() if variant == size), CUSTOM)


def _load_table(target: str, arguments: Mapping[str, Any]) -> VariantTable:
    network_class: Any = locate(target) if target.startswith("hybridseg.networks.") else None
    if hasattr(network_class, "get_variant_table"):
        return network_class.get_variant_table(arguments)
    return VariantTable({}, CUSTOM)


def _to_json_value(value: Any) -> Any:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
