"""Checks of a normalization against a data set, and the settings that the data adds to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridseg.planning.fingerprint import Fingerprint, round_values

ABSOLUTE_SCHEMES = ("none", "ct", "fixed")  # Their result depends on the scale of the values.

Scheme = dict[str, Any]


def complete_schemes(
    schemes: Sequence[Mapping[str, Any]], fingerprint: Fingerprint
) -> list[Scheme]:
    """Return ``schemes`` with ``true_values`` and ``signal_limit``, where the data needs them."""
    signal_limits = np.max([m["signal_limits"] for m in fingerprint.measures], axis=0)
    completed = []
    for scheme, signal_limit in zip(map(dict, schemes), signal_limits, strict=True):
        if fingerprint.has_deep_photos and scheme.get("scheme") in ABSOLUTE_SCHEMES:
            scheme.setdefault("true_values", True)
        if signal_limit:
            scheme.setdefault("signal_limit", round_values(signal_limit))
        completed.append(scheme)
    return completed
