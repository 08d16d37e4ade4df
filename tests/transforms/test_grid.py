import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.transforms.grid import GridTransform, compute_argmax
from hybridseg.transforms.restore import RestoreMaskd


@st.composite
def draw_grid(draw):
    dims = draw(st.integers(2, 3))
    box = [slice(s := draw(st.integers(0, 5)), s + draw(st.integers(16, 30))) for _ in range(dims)]
    original = tuple(size.stop + draw(st.integers(0, 5)) for size in box)
    return GridTransform(original, tuple(box), tuple(draw(st.integers(12, 45)) for _ in box))


@given(draw_grid())
def test_round_trip_has_no_offset(grid):
    ramps = torch.from_numpy(np.indices(grid.original))
    returned = grid.restore(grid.apply(ramps))
    inner = tuple(slice(size.start + 4, size.stop - 4) for size in grid.box)
    for ramp, back in zip(ramps, returned, strict=True):
        assert (grid.uncrop(back, -1) - ramp)[inner].abs().max() < 0.15


@given(draw_grid())
def test_masks_lie_on_the_input_grid_with_the_data_sets_ids(grid):
    logits = torch.zeros(3, *grid.shape)
    logits[2] = 1
    case = RestoreMaskd({"0": "bg", "4": "a", "300": "b"})({"pred": logits, "grid": grid})
    expected = np.zeros(grid.original, int)
    expected[grid.box] = 300
    assert np.array_equal(case["pred"], expected)


def test_compute_argmax_matches_argmax():
    scores = torch.randn(7, 9, 11)
    assert compute_argmax(iter(scores)).equal(scores.argmax(0).byte())
