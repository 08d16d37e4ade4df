from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hybridseg.training.augment import RandCameraIntensity, RandPlanarAffine
from hybridseg.training.dataset import PreparedDataset
from hybridseg.training.sampling import RandomPatchSampler, crop_with_padding
from hybridseg.training.tiles import TileSampler
from hybridseg.transforms.grid import GridTransform

UNCHANGED = RandCameraIntensity(contrast=1, brightness=0, blur_prob=0, noise_prob=0)


def make_dataset(image, label, **extra):
    case = {
        "image": torch.from_numpy(image).float()[None],
        "label": label.astype(np.uint8),
        "files": {"label": "a.png"},
        "content": [],
        "notes": [],
        "grid": GridTransform(label.shape, tuple(slice(0, n) for n in label.shape), label.shape),
    }
    return PreparedDataset([case | extra], lambda case: case, {"0": "background", "1": "blob"})


def generate_blobs(shape, seed=0):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2) > 0


@given(
    shape=st.lists(st.integers(8, 40), min_size=2, max_size=3),
    size=st.integers(8, 17),
    prob=st.sampled_from([0, 1]),
    seed=st.integers(0, 99),
)
def test_images_and_labels_stay_aligned(shape, size, prob, seed):
    label = generate_blobs(shape, seed)
    label.flat[0] = False
    patch = (size, size, 4)[: len(shape)]
    batches = RandomPatchSampler(
        make_dataset(label, label), patch, 3, RandPlanarAffine(prob), UNCHANGED, seed
    )
    batch = next(iter(batches))
    assert batch["image"].shape == (3, 1, *patch)
    torch.testing.assert_close(batch["label"].sum(1), torch.ones(3, *patch))
    # 90° rotations and flips must not blur; free warps interpolate the two differently.
    assert (batch["image"][:, 0] - batch["label"][:, 1]).abs().max() < (0.4 if prob else 1e-4)
    assert prob or (batch["label"] - batch["label"].round()).abs().max() < 1e-4


def test_warps_never_run_out_of_image_and_centres_lie_in_the_region():
    ramp = np.indices((200, 200))[0]
    region = np.zeros((200, 200), bool)
    region[60:140, 60:140] = True
    dataset = make_dataset(ramp, ramp > 100, region=region)
    image = next(iter(RandomPatchSampler(dataset, (32, 32), 16, RandPlanarAffine(1), UNCHANGED)))[
        "image"
    ]
    assert image.diff(2, dim=2).abs().max() < 0.4  # Still planes, with no flat corners.
    assert ((image.mean((1, 2, 3)) - 100).abs() < 42).all()


def test_late_patches_stay_upright():
    ramp = np.indices((99, 99))[1]
    warp = RandPlanarAffine(0.5, upright_from=0.7)
    batches = RandomPatchSampler(make_dataset(ramp, ramp > 50), (8, 8), 32, warp, UNCHANGED)
    for batches.progress, upright in ((0.6, False), (0.7, True)):
        slopes = next(iter(batches))["image"][:, 0, 3, 3:5].diff(dim=1)
        assert bool((slopes > -0.01).all()) == upright


def test_batch_depends_only_on_seed_and_step():
    def draw_images(seed, step, count):
        label = generate_blobs((40, 40))
        batches = RandomPatchSampler(
            make_dataset(label, label), (8, 8), 4, RandPlanarAffine(), UNCHANGED, seed
        )
        batches.step = step
        return [batch["image"] for batch in islice(batches, count)]

    assert draw_images(1, 0, 4)[3].equal(draw_images(1, 3, 1)[0])
    assert not draw_images(1, 3, 1)[0].equal(draw_images(2, 3, 1)[0])


@given(start=st.tuples(st.integers(-3, 5), st.integers(-3, 6)))
def test_crop_pads_what_lies_outside(start):
    array = np.arange(42).reshape(1, 6, 7)
    padded = np.pad(array, ((0, 0), (3, 9), (3, 9)), constant_values=-1)
    expected = padded[:, start[0] + 3 : start[0] + 7, start[1] + 3 : start[1] + 8]
    assert np.array_equal(crop_with_padding(array, np.array(start), np.array([4, 5]), -1), expected)


def test_paper_batches_are_full_images_in_five_equal_groups():
    label = generate_blobs((48, 48))
    batches = TileSampler(make_dataset(0.2 + 0.3 * label, label), (16, 16), 81, block=4)
    with_block = rotated_count = 0
    for batch in islice(batches, 300):
        assert batch["image"].shape == (9, 1, 16, 16)
        white = batch["image"] == 1
        assert white.sum() in (0, 16)
        pair = torch.stack([batch["image"][~white], batch["label"][:, 1:][~white]])
        assert torch.corrcoef(pair)[0, 1] > 0.97
        with_block += bool(white.any())
        rotated_count += not batch["label"].equal(batch["label"].round())
    assert (with_block / 300, rotated_count / 300) == pytest.approx((0.4, 0.4), abs=0.08)
