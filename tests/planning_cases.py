"""Inspected cases with chosen measures, for testing planners."""

import numpy as np


def make_case(spacing, shape, thickness=4.0, position=0.0, lowest=0.0, retained=1.0):
    """Return an inspected case with these measures."""
    class_measures = {
        "thickness": thickness,
        "place": [position] * len(shape),
        "spread": [0.01] * len(shape),
    }
    class_measures |= {
        "size": 1000,
        "chords": [[2 * thickness / step for step in spacing]],
        "stray_size": 0,
    }
    class_measures |= {"cropped_fraction": {}, "quartiles": [[25, 50, 75]]}
    intensities = {"mean": 50, "variance": 100, "quantiles": list(range(101))}
    measures = {"spacing": spacing, "shape": shape, "retained": retained, "lowest": [lowest]}
    measures |= {
        "coarseness": spacing,
        "intensities": [intensities],
        "structures": {"1": class_measures},
    }
    measures |= {"highest": [3000], "hounsfield": [lowest < -20], "has_display_scale": False}
    measures |= {"uncropped_shape": shape, "gaps": [np.inf] * len(shape), "span": shape}
    return {"measures": measures, "label_values": [0, 1], "label": "a", "channels": 1}
