"""The networks of a comparison: parsing each command-line argument into a ``network_def``."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.networks import nets

from hybridseg.comparison.network_specs import NETWORK_SPECS, Values
from hybridseg.config.variant import select_variant
from hybridseg.errors import UserError, suggest_match
from hybridseg.io.json_file import read_json

JSON_LITERALS = {"true": True, "false": False, "null": None}  # Accepted besides Python's.
MAX_NAME_LENGTH = 150
# The constructor parameters that receive the class count and the patch size.
CLASS_COUNT_KEYS, PATCH_SIZE_KEYS = (
    ("num_classes", "out_channels", "classes"),
    ("image_size", "img_size"),
)


@dataclass(frozen=True, eq=False)
class Candidate:
    """``name`` is as typed, and ``target`` one of ``NETWORK_SPECS`` or a ``_target_``.

    ``flags`` are training flags for this candidate alone, as in an ablation of the loss.
    """

    name: str
    target: str
    arguments: dict[str, Any]
    flags: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Candidate:
        """Parse ``TARGET``, ``TARGET:key=value,...``, or a JSON file with a ``network_def``."""
        if text.lower().endswith(".json"):
            definition = read_json(path := Path(text).expanduser())
            definition = definition.get("network_def", definition)
            if not isinstance(definition, dict) or not isinstance(
                target := definition.pop("_target_", None), str
            ):
                raise UserError(f"{path}: needs a _target_, which names the network's class.")
            candidate = cls(path.stem, target, definition)
        else:
            target, _, argument_text = text.partition(":")
            candidate = cls(text, target, _parse_arguments(argument_text, text))
        if len(candidate.name) > MAX_NAME_LENGTH:
            raise UserError(f"{text}: is too long for a folder's name. Give it as a JSON file.")
        candidate._check_arguments()
        return candidate

    @property
    def directory(self) -> str:
        return re.sub(r"[^\w.+-]+", "_", self.name).strip("_.")

    def build_definition(self, values: Values) -> dict[str, Any]:
        """Return the ``network_def`` for the resolved ``values`` of a training config.

        The bundle's network keeps the arguments that the bundle gives it.
        """
        spec, dims = NETWORK_SPECS.get(self.target), len(values["patch_size"])
        if spec and dims not in spec.dims:
            raise UserError(f"{self.name}: is not a {dims}D network, as this comparison's are.")
        target = spec.target if spec else self.target
        arguments = dict(self.arguments)
        if (variant := arguments.pop("variant", None)) is not None:
            arguments = (
                select_variant(target, {"spatial_dims": dims} | arguments, variant) | arguments
            )
        if spec and values["network_def"]["_target_"] == target:
            return values["network_def"] | arguments
        available = {"spatial_dims": dims, "in_channels": values["in_channels"]}
        available |= dict.fromkeys(CLASS_COUNT_KEYS, "$len(@labels)") | dict.fromkeys(
            PATCH_SIZE_KEYS, "@patch_size"
        )
        accepted = {key: value for key, value in available.items() if key in self._get_parameters()}
        planned = spec.get_arguments(values) if spec else {}
        definition = {"_target_": target} | accepted | planned | arguments
        if missing := [
            key
            for key, p in self._get_parameters().items()
            if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and key not in definition
        ]:
            form = ",".join(f"{key}=..." for key in missing)
            raise UserError(f'{self.name}: needs more arguments. Give "{self.target}:{form}".')
        return definition

    def _get_parameters(self) -> Mapping[str, inspect.Parameter]:
        target = NETWORK_SPECS[self.target].target if self.target in NETWORK_SPECS else self.target
        factory: Any = locate(target) if "." in target else getattr(nets, target, None)
        if not callable(factory):
            suggestion = suggest_match(target, NETWORK_SPECS) or _suggest_monai_network(target)
            raise UserError(
                f"{target}: is neither one of {', '.join(NETWORK_SPECS)}, nor a MONAI network, "
                f"nor the dotted path of a class that can be imported.{suggestion}"
            )
        return inspect.signature(factory).parameters

    def _check_arguments(self) -> None:
        parameters = self._get_parameters()
        accepts_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for key, value in self.arguments.items():
            if key not in (*parameters, "variant") and not accepts_kwargs:
                raise UserError(
                    f"{self.name}: has no argument {key}.{suggest_match(key, parameters)}"
                )
            is_switch = key in parameters and isinstance(parameters[key].default, bool)
            if is_switch and isinstance(value, str):  # Any string would be truthy.
                raise UserError(f"{self.name}: {key} must be True or False, not {value}.")


def require_distinct(candidates: Sequence[Candidate]) -> None:
    by_directory: dict[str, Candidate] = {}
    for candidate in candidates:
        if (
            other := by_directory.setdefault(candidate.directory.casefold(), candidate)
        ) is not candidate:
            raise UserError(f"{other.name} and {candidate.name} would share a folder. List one.")


def _suggest_monai_network(target: str) -> str:
    names = {name.lower(): name for name, _ in inspect.getmembers(nets, inspect.isclass)}
    return re.sub(r"\w+(?=\?)", lambda match: names[match[0]], suggest_match(target, names))


def _parse_arguments(argument_text: str, candidate_text: str) -> dict[str, Any]:
    """Parse keyword arguments in Python syntax, in which a bare identifier is a string."""

    def evaluate_node(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return JSON_LITERALS.get(node.id, node.id)
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(evaluate_node, node.elts))
        return ast.literal_eval(node)

    try:
        call = ast.parse(f"f({argument_text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            arguments = {key.arg: evaluate_node(key.value) for key in call.keywords if key.arg}
            if len(arguments) == len(call.keywords):
                return arguments
    except SyntaxError, ValueError:
        pass
    raise UserError(
        f'{candidate_text}: give each argument once, like "cotr:layers=2,depths=[1,1,1]".'
    )
