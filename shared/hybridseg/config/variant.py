"""Applying ``--variant``, and naming the variant of a resolved config."""

from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

from torch import nn

from hybridseg.errors import UserError, suggest_match
from hybridseg.networks.ensemble import Ensemble
from hybridseg.networks.variants import find_variant, get_variants
from hybridseg.runs.metadata import NetworkSummary, get_network_definition


def get_network_arguments(values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the network's ``_target_``, and its arguments with top-level references resolved."""
    arguments = {
        name: values.get(value[1:], value) if _is_plain_reference(value) else value
        for name, value in get_network_definition(values).items()
    }
    return arguments.pop("_target_", ""), arguments


def select_variant(target: str, arguments: Mapping[str, Any], name: object) -> dict[str, Any]:
    """Return the size arguments of the named variant of ``target``."""
    if not (variants := get_variants(target, arguments)):
        raise UserError(f"--variant does not apply to {target}. Set its arguments in network_def.")
    if str(name) not in variants:
        raise UserError(
            f"--variant must be one of {', '.join(variants)}, not {name}."
            + suggest_match(name, variants)
        )
    return variants[str(name)]


def expand_variant(
    values: Mapping[str, Any], template: Mapping[str, Any], overridden: Collection[str]
) -> dict[str, Any]:
    """Return the top-level values that ``variant`` stands for. A size that the user set wins."""
    sizes = select_variant(*get_network_arguments(values), values["variant"])
    definition, changes = dict(get_network_definition(values)), dict[str, Any]()
    for name, size in sizes.items():
        if _is_plain_reference(value := definition.get(name)):
            changes |= {} if value[1:] in overridden else {value[1:]: size}
        elif value != size and value in (None, get_network_definition(template).get(name)):
            changes["network_def"] = definition
            definition[name] = size
    return changes


def summarize_network(values: Mapping[str, Any], network: nn.Module) -> NetworkSummary:
    """Describe the network of a planned config, or one member of its ensemble."""
    target, arguments = get_network_arguments(values)
    member = network.members[0] if isinstance(network, Ensemble) else network
    parameter_count = sum(parameter.numel() for parameter in member.parameters())
    variant = find_variant(target, arguments)
    return NetworkSummary(target.rpartition(".")[2], variant, parameter_count)


def _is_plain_reference(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith("@") and value[1:].isidentifier()
