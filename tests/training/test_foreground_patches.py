import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.training.dataset import PreparedDataset
from hybridseg.training.nnunet_augment import RandNNUNetAffine, RandNNUNetIntensity
from hybridseg.training.sampling import ForegroundPatchSampler
from hybridseg.transforms.grid import GridTransform

NEVER = {name: 0 for name in vars(RandNNUNetIntensity()) if name.endswith("_prob")}
STILL = {"rotation_prob": 0, "scale_prob": 0}


def make_sampler(image, label, patch, batch_size=4, mirrors=(), warp=STILL, **options):
    case = {
        "image": torch.from_numpy(image).float()[None],
        "label": label.astype(np.uint8),
        "grid": GridTransform(label.shape, tuple(map(slice, label.shape)), label.shape),
        **{"files": {"label": "a"}, "content": [], "notes": []},
    }
    dataset = PreparedDataset([case], lambda case: case, {str(n): f"c{n}" for n in range(6)})
    return iter(
        ForegroundPatchSampler(
            dataset=dataset,
            patch_size=patch,
            batch_size=batch_size,
            geometry=RandNNUNetAffine(patch, mirrors, **warp),
            intensity=RandNNUNetIntensity(**NEVER),
            **options,
        )
    )


@given(
    position=st.tuples(*[st.integers(0, 39)] * 3),
    dims=st.integers(2, 3),
    batch_size=st.integers(2, 9),
    seed=st.integers(0, 99),
)
def test_last_third_of_batch_contains_foreground(position, dims, batch_size, seed):
    label = np.zeros((40, 40, 40))
    label[position] = 5
    batch = next(make_sampler(label + 1, label, [6] * dims, batch_size, range(dims), seed=seed))
    shown = batch["label"][:, 5].flatten(1).sum(1)
    assert (shown[round(0.67 * batch_size) :] == 1).all()
    assert (batch["image"] > 0.99).all()  # No patch leaves the image.
    torch.testing.assert_close(
        batch["image"][:, 0], 1 + 5 * batch["label"][:, 5], atol=1e-3, rtol=0
    )


def test_small_classes_are_sampled_as_often_as_large_ones():
    label = np.zeros((60, 60))
    label[:20], label[50, 50] = 1, 2
    batch = next(make_sampler(label, label, [4, 4], 400, foreground=1))
    assert 160 < batch["label"][:, 2].sum() < 240


def test_image_smaller_than_patch_is_centered():
    label = np.ones((3, 4))
    image = next(make_sampler(label, label, [8, 8], foreground=0))["image"]
    assert np.allclose(image, np.pad(label, ((3, 2), (2, 2))), atol=1e-4)


@pytest.mark.parametrize("soft", [False, True])
def test_warped_labels_stay_on_their_images(soft):
    label = 5 * (np.indices((40, 40, 40)) // 9 % 2).prod(0)
    warp = {"rotation_prob": 1, "scale_prob": 1}
    batch = next(make_sampler(label / 5, label, [12, 16, 12], 4, [0, 2], warp, soft=soft))
    difference = (batch["image"][:, 0] - batch["label"][:, 5]).abs()
    assert (difference.max() < 1e-4) if soft else (0.1 < difference.max() <= 0.5001)
    torch.testing.assert_close(batch["label"].sum(1), torch.ones(4, 12, 16, 12))


@pytest.mark.parametrize(
    ("patch", "mirrors", "degrees"),
    [
        ([64, 64], [0, 1], 180),
        ([64, 128], [0, 1], 15),
        ([64, 64], [1], 30),
        ([8, 64, 64], [1, 2], 180),
    ],
)
def test_planes_rotate_within_nnunet_limits(patch, mirrors, degrees):
    rng, warp = np.random.default_rng(0), RandNNUNetAffine(patch, mirrors, rotation_prob=1)
    matrices = np.stack([warp.draw(len(patch), 0, rng) for _ in range(400)])
    off_axis = np.degrees(np.arctan(np.abs(matrices[:, -1, -2] / matrices[:, -1, -1])))
    assert off_axis.max() == pytest.approx(min(degrees, 90), abs=2)
    scales = np.linalg.norm(matrices[:, -1], axis=1)
    assert 0.7 <= scales.min() < 0.75 < 1.35 < scales.max() <= 1.4
    assert 0.14 < (np.abs(scales - 1) > 1e-9).mean() < 0.26
    assert len(patch) == 2 or (matrices[:, 0] == [1, 0, 0]).all()


@pytest.mark.parametrize("change", NEVER)
@pytest.mark.parametrize("shape", [(12, 10), (6, 8, 7)])
def test_intensity_transforms_match_their_probabilities(change, shape):
    images = torch.randn(200, 1, *shape)
    changed = RandNNUNetIntensity(**NEVER | {change: 0.5})(images.clone(), np.random.default_rng(0))
    fraction = (changed != images).flatten(1).any(1).float().mean()
    per_channel = 0.5 if change in ("blur_prob", "low_resolution_prob") else 1
    assert fraction == pytest.approx(0.5 * per_channel, abs=0.1)
    assert np.corrcoef(changed.flatten(), images.flatten())[0, 1] > 0.8
    if "gamma" in change:
        torch.testing.assert_close(*(torch.std_mean(x.flatten(1), 1) for x in (changed, images)))


def test_foreground_can_be_sampled_off_center():
    label = np.zeros((60, 60))
    label[30, 30] = 1
    batch = next(make_sampler(label, label, [20, 20], 200, foreground=1, off_centre=0.35))
    positions = batch["label"][:, 1].nonzero()[:, 1:]
    assert (len(positions), positions.min(), positions.max()) == (200, 10 - 7, 10 + 7)
