"""Validating a network's constructor arguments."""

from collections.abc import Collection


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raise `ValueError` unless `value`, of the argument `name`, is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value}")
