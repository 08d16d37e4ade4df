from contextlib import contextmanager
from typing import ClassVar

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import SlidingWindowInferer
from torch import nn

from hybridseg.inference import accumulator, blending
from hybridseg.inference.windows import WindowInferer, get_mirror_passes

CONVOLUTION = {2: nn.Conv2d, 3: nn.Conv3d}


@contextmanager
def set_slab_voxels(voxels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blending, "SLAB_VOXELS", voxels)
        patch.setattr(accumulator, "STAGE_VOXELS", voxels)
        yield


class ThresholdNetwork(nn.Module):
    """Predicts bright pixels, or dark ones with a negative gain. Logits depend on position."""

    windows: ClassVar[list[int]] = []

    def __init__(self, gain=20.0, outputs=2):
        super().__init__()
        self.gain, self.outputs = nn.Parameter(torch.tensor(gain)), outputs
        self.windows.clear()

    def forward(self, x):
        self.windows.append(len(x))
        logits = self.gain * (x - 0.5) + torch.linspace(-1, 1, x.shape[-1])
        return torch.cat([torch.zeros_like(x), logits], 1)[:, -self.outputs :]


@given(
    shape=st.lists(st.integers(8, 30), min_size=2, max_size=3),
    overlap=st.sampled_from([0, 0.25, 0.5]),
    mirrors=st.sampled_from([[[]], [[], [0]], [[], [0], [1], [0, 1]]]),
    voxels=st.sampled_from([1, 100, 10**6]),
)
def test_equals_monais_gaussian_windows(shape, overlap, mirrors, voxels):
    network, image = CONVOLUTION[len(shape)](2, 3, 3, padding=1), torch.randn(2, 2, *shape)
    window = (8, 6, 7)[: len(shape)]

    def predict_mirrored(x):
        flips = [[axis + 2 for axis in axes] for axes in mirrors]
        return sum(network(x.flip(axes)).flip(axes) for axes in flips) / len(flips)

    expected = SlidingWindowInferer(window, 64, overlap, mode="gaussian")(image, predict_mirrored)
    # If all windows are below the margin, a coarse pass on a subset of them has no effect.
    for margin in [None, 1e9][: 1 + (overlap == 0 or (overlap == 0.5 and len(shape) == 2))]:
        with set_slab_voxels(voxels):
            result = WindowInferer(window, overlap, mirrors, "fp32", margin=margin)(image, network)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_image_smaller_than_the_window_keeps_its_shape():
    network, image = nn.Conv2d(1, 1, 1), torch.randn(1, 1, 5, 40)
    torch.testing.assert_close(
        WindowInferer((16, 16), precision="fp32")(image, network), network(image)
    )


def test_changed_weights_take_effect():
    network, image, inferer = nn.Conv2d(1, 1, 1), torch.zeros(1, 1, 8, 8), WindowInferer((8, 8))
    for bias in (1.0, 2.0):
        network.bias.data.fill_(bias)
        torch.testing.assert_close(inferer(image, network), image + bias)


def test_2d_window_processes_volume_slice_by_slice():
    network, volume = nn.Conv2d(2, 3, 3, padding=1), torch.randn(1, 2, 5, 13, 6)
    inferer = WindowInferer((8, 8), 0.5, [[], [1]], "fp32", padding=0.0)
    slices = [inferer(plane, network) for plane in volume.unbind(2)]
    torch.testing.assert_close(inferer(volume, network), torch.stack(slices, 2))


def test_mirror_passes():
    assert get_mirror_passes([0, 2]) == [[], [0, 2], [0], [2]]
    assert get_mirror_passes([0, 1, 2], 2) == [[], [0, 1, 2]]
    assert get_mirror_passes([], 8) == [[]]


@given(
    corner=st.tuples(*[st.integers(0, 28)] * 3),
    outputs=st.sampled_from([1, 2]),
    voxels=st.sampled_from([1, 10**6]),
)
def test_margin_limits_windows_and_mirrors_to_foreground(corner, outputs, voxels):
    image = 0.2 * torch.rand(1, 1, 32, 32, 32)
    lesion = (..., *(slice(start, start + 3) for start in corner))
    image[lesion] = 1
    results, counts = [], []
    for margin in (None, 3):
        inferer = WindowInferer((8, 8, 8), 0.5, [[], [2]], "fp32", margin=margin)
        with set_slab_voxels(voxels):
            results.append(inferer(image, ThresholdNetwork(outputs=outputs))[:, -1:])
        counts.append(sum(ThresholdNetwork.windows))
    assert counts[0] == 2 * 7**3
    assert 4**3 < counts[1] <= 4**3 + 2 * 8
    assert (results[1] > 0).equal(image == 1)
    torch.testing.assert_close(results[1][lesion], results[0][lesion], atol=0.5, rtol=0)


def test_windows_of_air_share_one_prediction_unless_air_is_a_class():
    image = torch.zeros(1, 1, 32, 32)
    image[..., :8, :] = 0.25
    inferer = WindowInferer((8, 8), 0, precision="fp32", margin=1)
    assert not inferer(image, ThresholdNetwork()).argmax(1).any()
    assert sum(ThresholdNetwork.windows) == 4 + 1
    assert inferer(image, ThresholdNetwork(gain=-20.0)).argmax(1).all()
    assert sum(ThresholdNetwork.windows) > 16


def test_slabs_come_before_the_image_is_finished():
    inferer = WindowInferer((4, 8, 8), 0.5, precision="fp32", margin=1)
    with set_slab_voxels(1):
        slabs = inferer.iterate_slabs(torch.rand(1, 400, 8, 8), ThresholdNetwork())
        assert next(slabs).shape == (2, 1, 8, 8)
        assert sum(ThresholdNetwork.windows) <= 2
        assert sum(slab.shape[1] for slab in slabs) == 399


def test_logits_in_progress_do_not_grow_with_the_class_count():
    image, peaks = torch.randn(1, 300, 128, 128), []
    for class_count in (4, 32):
        network, slice_counts = nn.Conv2d(1, 1, 1), []
        network.register_forward_hook(
            lambda _, x, y, batch_sizes=slice_counts: batch_sizes.append(len(y))
        )
        next(WindowInferer([128, 128], precision="fp32").iterate_slabs(image, network, class_count))
        peaks.append(sum(slice_counts) * class_count)
    assert peaks[1] <= 2 * peaks[0]


@pytest.mark.parametrize("shape", [(3, 9), (3, 9, 5)])
def test_edge_padding_keeps_a_constant_image_constant(shape):
    network = CONVOLUTION[len(shape)](1, 2, 3, padding=1, padding_mode="replicate")
    image = torch.full((1, 1, *shape), 5.0)
    logits = WindowInferer([8] * len(shape), precision="fp32", padding="edge")(image, network)
    torch.testing.assert_close(logits, network(image))


def test_single_window_runs_its_mirrors_as_one_batch():
    WindowInferer((8, 8), 0.5, [[], [0]], margin=4)(torch.rand(1, 1, 8, 6), ThresholdNetwork())
    assert ThresholdNetwork.windows == [2]
