"""Fitting the plan of a trained run to new data, with as few changes as its labels allow."""

import numpy as np

from hybridseg.planning.base import Plan
from hybridseg.planning.ct import clips_labels
from hybridseg.planning.fingerprint import Fingerprint, round_values
from hybridseg.planning.intensity import ABSOLUTE_SCHEMES, Scheme

GRID_KEYS = ("spacing", "photo_size", "patch_size")
DATA_DEPENDENT_KEYS = ("mirror_axes", "normalisation", "crop", "one_piece")


def adapt_grid(inherited: Plan, given: Plan, fingerprint: Fingerprint) -> Plan:
    """Return ``inherited`` with a resolution that keeps the labels. ``given`` values stand."""
    limits, adapted = fingerprint.resolution, dict(inherited)
    if "patch_size" in inherited and "spacing" not in inherited | given:
        if not limits.allows_photo_size(inherited["patch_size"]):  # Photos are scaled to it.
            del adapted["patch_size"]
    elif inherited.get("photo_size") and not limits.allows_photo_size(inherited["photo_size"]):
        adapted["photo_size"] = []
        adapted.pop("spacing", None)  # It was not in use.
    elif "spacing" in inherited and not (inherited | given).get("photo_size"):
        adapted["spacing"] = round_values(limits.limit_spacing(np.array(inherited["spacing"])))
    return adapted


def adapt_settings(inherited: Plan, fresh: Plan, fingerprint: Fingerprint) -> Plan:
    """Return the ``DATA_DEPENDENT_KEYS`` of ``inherited`` that suit the data.

    Args:
        fresh: the plan that the data gets without those keys.
    """
    adapted: Plan = {}
    if "mirror_axes" in inherited:
        adapted["mirror_axes"] = [a for a in inherited["mirror_axes"] if a in fresh["mirror_axes"]]
    if "crop" in inherited:
        adapted["crop"] = fingerprint.select_crop(inherited["crop"])
    if "one_piece" in inherited:
        adapted["one_piece"] = inherited["one_piece"] and fingerprint.is_one_piece
    if len(old_schemes := inherited.get("normalisation", [])) == fingerprint.channels:
        adapted["normalisation"] = [
            old if _suits_data(old, new, fingerprint, channel) else new
            for channel, (old, new) in enumerate(
                zip(old_schemes, fresh["normalisation"], strict=True)
            )
        ]
    return adapted


def _suits_data(old: Scheme, new: Scheme, fingerprint: Fingerprint, channel: int) -> bool:
    if old.get("scheme") not in ABSOLUTE_SCHEMES:
        return new["scheme"] != "none"  # The data set declares that its scale has a meaning.
    if old.get("true_values") and not fingerprint.has_deep_photos:
        return False
    if old["scheme"] != "ct":
        return True
    is_hounsfield = np.mean([m["hounsfield"][channel] for m in fingerprint.measures]) > 0.5
    has_other_units = old.get("hounsfield") and not is_hounsfield
    return not (has_other_units or clips_labels(old, fingerprint, channel))
