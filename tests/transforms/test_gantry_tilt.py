from pathlib import Path

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridseg.io.geometry import Geometry
from hybridseg.transforms.gantry_tilt import GantryTilt
from hybridseg.transforms.preprocess import Preprocessd

slides = st.floats(0.2, 0.6) | st.floats(-0.6, -0.2)


def make_tilted_geometry(slide, order):
    steps = np.array([[1, 0, slide[0]], [0, 1, slide[1]], [0, 0, 1.0]]) * [1, 1, 2]
    affine = np.eye(4)
    affine[:3, :3] = steps[:, order]
    return Geometry(tuple(np.array([9, 11, 7])[order].tolist()), affine)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.tuples(slides, slides | st.just(0.0)), st.permutations([0, 1, 2]))
def test_tilt_correction_preserves_world_positions_and_is_invertible(slide, order):
    geometry = make_tilted_geometry(slide, order)
    gantry_tilt, indices = GantryTilt.from_geometry(geometry), np.indices(geometry.shape)
    steps = gantry_tilt.upright.affine[:3, :3]
    assert np.allclose(np.triu(steps.T @ steps, 1), 0)
    upright = np.array(
        [gantry_tilt.restore(axis) for axis in np.indices(gantry_tilt.upright.shape)]
    )
    here, there = (
        np.tensordot(grid.affine[:3, :3], at, 1).T + grid.affine[:3, 3]
        for grid, at in ((geometry, indices), (gantry_tilt.upright, upright))
    )
    assert np.abs(here - there).max() <= 0.5 + 1e-9
    assert np.array_equal(
        [gantry_tilt.restore(axis) for axis in gantry_tilt.correct_tilt(indices)], indices
    )


def test_tilted_label_survives_grid_round_trip():
    geometry = make_tilted_geometry((0, 0.5), [0, 1, 2])
    label = np.random.default_rng(0).integers(3, size=geometry.shape, dtype=np.uint8)
    case = {"image": label[None] + 1.0, "geometry": geometry, "files": {"image": Path()}}
    prepared = Preprocessd((2, 1, 1), [{"scheme": "none"}])(case | {"notes": []})
    placed = prepared["grid"].apply_to_labels(label, 3)
    assert placed.shape == (7, 17, 9)
    assert np.array_equal(prepared["image"][0] - 1, placed)
    scores = torch.eye(3)[torch.tensor(placed).long()].movedim(-1, 0)
    assert np.array_equal(prepared["grid"].restore_classes([scores]), label)


def test_oblique_grid_has_no_gantry_tilt():
    rotated = np.eye(4)
    rotated[:3, :3] = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0] * [1, 2, 3]
    assert GantryTilt.from_geometry(Geometry((4, 5, 6), rotated)) is None
