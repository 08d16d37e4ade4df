"""Exporting the names that configs use from a package, without importing their modules."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any


def export_lazily(package: str, **names_by_module: Sequence[str]) -> Callable[[str], Any]:
    """Return a module ``__getattr__`` that imports each name from its module on first use.

    A run stores these names, so modules may move while they stay. A command then also starts
    without the imports of the other two.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def import_name(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return import_name
