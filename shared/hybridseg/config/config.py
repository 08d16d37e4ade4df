"""An immutable config, which builds its components on demand."""

import copy
import json
import os
import re
from collections import UserDict, UserString
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from hybridseg.config.options import TEXT_FLAGS
from hybridseg.config.paths import CASE_LISTS, ConcatenablePath, protect_case_list
from hybridseg.errors import UserError, find_user_error, iterate_causes


@dataclass(frozen=True, eq=False)
class Config:
    """The result of ``resolve_config``. Each later stage derives a new one from it.

    Attributes:
        path: the bundle's own file for this command.
        values: the config as plain values, with nothing built. A run stores these.
        template: the bundle's own file, without the user's overrides.
        overridden: the top-level keys that the user set, by any route.
        bindings: objects that replace ids when components are built. No run stores them.

    Example:
        >>> load_config(run, "inference", {}).with_values(quality="fast")["inferer"].overlap
        0.25
    """

    path: Path
    values: Mapping[str, Any]
    template: Mapping[str, Any]
    overridden: frozenset[str]
    bindings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def bundle(self) -> Path:
        """The directory of the bundle or run that the config belongs to."""
        return self.path.parents[1]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.values["_meta_"]

    def with_values(self, **values: Any) -> Config:
        """Return a config with other top-level values."""
        return replace(self, values={**self.values, **values})

    def bind(self, objects: Mapping[str, Any]) -> Config:
        """Return a config that builds with these objects, by id.

        MONAI reads the strings in lists and dicts as config, so users' text goes in as a tuple.
        """
        return replace(self, bindings={**self.bindings, **objects})

    def __getitem__(self, config_id: str) -> Any:
        """Return the component with this id. Each is built once for this config."""
        try:
            return self._parser.get_parsed_content(config_id)
        except RuntimeError as error:
            *_, wrapper, cause = (error, *iterate_causes(error))
            if user_error := find_user_error(error):
                raise user_error from None
            if not isinstance(cause, TypeError | ValueError | ImportError | AttributeError):
                raise
            component = str(wrapper).split(" with keywords")[0]
            raise UserError(f"{self.path.name}: {component}: {cause}.") from error
        except (ModuleNotFoundError, ValueError) as error:  # An unknown class or reference.
            raise UserError(f"{self.path.name}: {error}") from error

    @cached_property
    def _parser(self) -> ConfigParser:
        """Wrap users' text in types that MONAI does not read as references or expressions."""
        values = copy.deepcopy(dict(self.values))
        values |= {k: ConcatenablePath(v) for k, v in values.items() if isinstance(v, os.PathLike)}
        values |= {key: UserDict(values[key]) for key in ("labels", "_meta_")}
        for key in TEXT_FLAGS:
            if isinstance(text := values.get(key), str):
                values[key] = {"_target_": "builtins.str", "object": UserString(text)}
        parser = ConfigParser(values)
        for key in CASE_LISTS:
            if isinstance(cases := parser.get(key), list):
                parser[key] = protect_case_list(cases, self.values)
        parser.update(dict(self.bindings))
        return parser

    def get_dependencies(self, config_id: str) -> dict[str, Any]:
        """Return the values of a component and of all that it refers to, by id."""
        tree, dependencies, pending = ConfigParser(dict(self.values)), {}, [config_id]
        while pending:
            if (name := pending.pop()) not in dependencies:
                dependencies[name] = tree.get(name)
                text = json.dumps(dependencies[name], default=str)
                pending += re.findall(r"@(\w+(?:(?:#|::)\w+)*)", text)
        return dependencies

    def get_required_path(self, key: str, meaning: str) -> Path:
        if self[key] is None:
            raise UserError(f"--{key} is missing. It names {meaning}.")
        return Path(self[key])
