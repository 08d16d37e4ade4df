from itertools import permutations

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.transform import resize

from hybridseg.errors import UserError
from hybridseg.transforms import class_maps
from hybridseg.transforms.load import LoadCased, compute_pixel_digest
from hybridseg.transforms.preprocess import Preprocessd
from hybridseg.transforms.separable import resample
from scans import generate_abdomen, generate_scene, save

SHAPES = st.tuples(*[st.integers(1, 14)] * 3)
CT = {"scheme": "ct", "low": -100, "high": 300, "mean": 100, "deviation": 50}


def load_and_preprocess(path, **plan):
    return Preprocessd(**plan)(LoadCased("volume")({"image": path}))


@given(old=SHAPES, new=SHAPES)
def test_cubic_resampling_is_scikit_images(old, new):
    values = torch.randn(old)
    expected = resize(values.numpy(), new, 3, "edge", clip=False, anti_aliasing=False)
    np.testing.assert_allclose(resample(values, new, [3] * 3), expected, atol=1e-4)


@given(
    old=SHAPES,
    new=SHAPES,
    thick=st.sampled_from([None, 0, 2]),
    slab=st.sampled_from([1, 200, 10_000]),
    arriving=st.integers(1, 14),
)
def test_classes_are_those_that_interpolating_every_score_gives(old, new, thick, slab, arriving):
    scores = torch.from_numpy(ndimage.gaussian_filter(torch.randn(4, *old), (0, 1.5, 1.5, 1.5)))
    orders, labels = [int(axis != thick) for axis in range(3)], scores.argmax(0)
    one_hot = (labels == torch.arange(4).view(4, 1, 1, 1)).float()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(class_maps, "SLAB_VOXELS", slab)
        from_scores = torch.cat(
            [*class_maps.resize_scores(scores.split(arriving, 1), old, new, orders)]
        )
        from_labels = class_maps.resize_labels(labels.byte(), 4, new, orders)
    for actual, maps in ((from_scores, scores), (from_labels, one_hot)):
        assert actual.shape == new
        dense = resample(maps, new, orders)
        assert (dense.amax(0) - dense.gather(0, actual[None].long())[0]).max() < 1e-5


@given(
    order=st.sampled_from(list(permutations(range(3)))),
    signs=st.tuples(*[st.sampled_from([-1, 1])] * 3),
    slice_axis=st.sampled_from(["S", "A", "R", "thickest"]),
)
def test_preprocessing_is_invariant_to_axis_order_and_restores_grid(
    tmp_path_factory, order, signs, slice_axis
):
    directory, (image, label, affine) = tmp_path_factory.mktemp("order"), generate_scene(0)
    image[:3] = image[:, -1:] = 0
    label[image == 0] = 0
    orientation = np.transpose([order, signs])
    reoriented, ids = (
        nibabel.Nifti1Image(v, affine).as_reoriented(orientation) for v in (image, label)
    )
    plan = {"spacing": [1.3, 1.2, 1.4], "slice_axis": slice_axis}
    clean = load_and_preprocess(save(directory / "a.nii", image, affine), **plan)
    case = load_and_preprocess(
        save(directory / "b.nii", reoriented.get_fdata(), reoriented.affine), **plan
    )
    torch.testing.assert_close(case["image"], clean["image"])
    assert compute_pixel_digest(case["original"], case["geometry"]) == compute_pixel_digest(
        image[None], clean["geometry"]
    )

    indices = np.searchsorted([0, 2, 300], ids.get_fdata()).astype(np.uint8)
    placed = torch.from_numpy(case["grid"].apply_to_labels(indices, 3))
    assert case["image"][0][placed == 1].mean() > 1.5 > -1.5 > case["image"][0][placed == 2].mean()
    one_hot = (placed == torch.arange(3).view(3, 1, 1, 1)).float()
    assert (case["grid"].restore_classes([one_hot]) != indices).mean() < 0.002


def test_2d_spacing_keeps_slices_and_thick_slices_are_not_blended(tmp_path):
    image, _, affine = generate_scene(0, spacing=(2, 2, 8))
    path = save(tmp_path / "a.nii", image, affine)
    assert load_and_preprocess(path, spacing=[1, 1])["image"].shape == (1, 14, 36, 40)
    doubled = load_and_preprocess(path, spacing=[4, 2, 2])["image"][0]
    assert doubled[::2].equal(doubled[1::2])
    blended = load_and_preprocess(path, spacing=[4, 2, 2], blend_slices=True)["image"][0]
    assert not blended[::2].equal(blended[1::2])


def test_oblique_slices_stay_slices_and_another_plane_is_flagged(tmp_path):
    image, _, affine = generate_scene(0, spacing=(2, 2, 8))
    for degrees, keeps_slices in ((55, True), (90, False)):
        tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(x=np.radians(degrees)))
        case = load_and_preprocess(
            save(tmp_path / "a.nii", image, tilt @ affine), spacing=[8, 2, 2]
        )
        assert (case["image"].shape[1] == 14) == keeps_slices == (not case["notes"])


def test_normalisation_schemes(tmp_path):
    image, _, affine = generate_scene(0)
    image[:5, :5], image[10, 10, 7] = 0, 0
    channels = save(tmp_path / "a.nii", np.stack([image] * 4, -1), affine)
    schemes = [{"scheme": name} for name in ("zscore", "zscore_nonzero", "none")]
    plain, masked, raw, ct = load_and_preprocess(channels, normalisation=[*schemes, CT])[
        "image"
    ].numpy()
    body = np.ones_like(image, bool)
    body[:5, :5] = False
    inside = np.where(body, (image - image[body].mean()) / image[body].std(), 0)
    np.testing.assert_allclose(plain.T, (image - image.mean()) / image.std(), atol=1e-5)
    np.testing.assert_allclose(masked.T, inside, atol=1e-5)
    np.testing.assert_allclose(ct.T, (image.clip(-100, 300) - 100) / 50, atol=1e-5)
    assert np.array_equal(raw.T, image)


@pytest.mark.parametrize(
    ("scale", "voxel", "message"),
    [(0.001, 1, "Hounsfield"), (0, 1, "blank"), (1, 1000, "units"), (1, 0.001, "units")],
)
def test_scan_that_would_get_a_meaningless_mask_is_refused(tmp_path, scale, voxel, message):
    image, _, _ = generate_scene(0)
    path = save(tmp_path / "odd.nii", image * float(scale), np.diag([2 * voxel] * 3 + [1]))
    with pytest.raises(UserError, match=f"odd.nii.*{message}"):
        load_and_preprocess(path, spacing=[2, 2, 2], normalisation=[CT])


OTHER_UNITS = {
    "0 to 1": lambda ct: (ct + 1000) / 2000,
    "8 bits": lambda ct: ((ct + 200).clip(0, 400) / 400 * 255).astype(np.uint8),
    "signed 8 bits": lambda ct: (ct.clip(-200, 200) * 0.63).astype(np.int8),
    "shifted": lambda ct: ct + 1024,
    "shifted, with noisy air": lambda ct: ct + np.random.default_rng(0).normal(1000, 40, ct.shape),
    "shifted and padded": lambda ct: np.where(np.indices(ct.shape)[0] < 4, -1024.0, ct + 1024),
    "shifted down": lambda ct: ct - 1024,
    "standardised": lambda ct: (ct - ct.mean()) / ct.std(),
    "stretched": lambda ct: ct.clip(-1000, 300) * 30,
    "MRI": lambda ct: np.where(ct < -500, ct + 1000, ct + 400),
}


@pytest.mark.parametrize("spoil", OTHER_UNITS.values(), ids=OTHER_UNITS)
def test_other_units_than_hounsfields_are_refused_and_clipped_ones_are_not(tmp_path, spoil):
    image, _, affine = generate_abdomen(0)
    plan = {"normalisation": [CT | {"low": -958, "hounsfield": True}]}
    padded, clipped = np.where(image < -900, -3024, image), image.clip(-125, 275)
    for fine, notes in ((image, 0), (padded, 0), (clipped, 1)):
        assert (
            len(load_and_preprocess(save(tmp_path / "ct.nii", fine, affine), **plan)["notes"])
            == notes
        )
    with pytest.raises(UserError, match=r"odd\.nii.*not in Hounsfield units"):
        load_and_preprocess(save(tmp_path / "odd.nii", spoil(image), affine), **plan)
