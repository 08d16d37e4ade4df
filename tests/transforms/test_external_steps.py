"""MONAI's and users' transforms around the planned resampling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as mt
from PIL import Image

from hybridseg.errors import UserError, find_user_error
from hybridseg.transforms import LoadCased, Postprocessing, Preprocessd, Preprocessing, RestoreMaskd
from scans import save
from support import compute_dice
from user_components import (
    SEEN,
    DropClassd,
    EdgeMagnituded,
    InvertibleFlipd,
    RecordInput,
    Rolld,
    UntrackedFlipd,
)

LABELS = {"0": "background", "1": "block"}
AFFINE = np.array([[0, -1.5, 0, 30], [1.0, 0, 0, -20], [0, 0, 2.0, 5], [0, 0, 0, 1]])
BOTH = ["image", "label"]
SPATIAL = {
    "flip": lambda dims: mt.Flipd("image", 0),
    "flip with label": lambda dims: mt.Flipd(BOTH, 1),
    "lazy flip": lambda dims: mt.Flipd("image", 1, lazy=True),
    "rotate90": lambda dims: mt.Rotate90d("image"),
    "spacing": lambda dims: mt.Spacingd(BOTH, [0.8] * dims, mode=["bilinear", "nearest"]),
    "orientation": lambda dims: mt.Orientationd("image", "LPI"[:dims], labels=None),
    "resize": lambda dims: mt.Resized(
        "image", [50] * dims, mode=("bilinear", "trilinear")[dims - 2]
    ),
    "zoom": lambda dims: mt.Zoomd("image", 1.2, mode=("bilinear", "trilinear")[dims - 2]),
    "rotate": lambda dims: mt.Rotated("image", 0.3, keep_size=False),
    "affine": lambda dims: mt.Affined("image", translate_params=[2, -3, 1][:dims]),
    "pad": lambda dims: mt.SpatialPadd("image", [55] * dims),
    "pad at the end": lambda dims: mt.SpatialPadd("image", [55] * dims, method="end"),
    "crop": lambda dims: mt.SpatialCropd("image", roi_start=[2] * dims, roi_end=[99] * dims),
    "crop foreground": lambda dims: mt.CropForegroundd(
        "image", "image", lambda x: x > 50, margin=2
    ),
    "transpose": lambda dims: mt.Transposed("image", [0, 2, 1, 3][: dims + 1]),
    "own inverse": lambda dims: InvertibleFlipd("image"),
}


def write_case(directory, dims, affine=AFFINE):
    """The image is bright exactly on the label, which lies off the center along every axis."""
    label = np.zeros((40, 32, 24)[:dims], np.uint8)
    label[(slice(8, 22), slice(16, 28), slice(4, 14))[:dims]] = 1
    arrays = {"image": 1 + 99 * label, "label": label}
    if dims == 3:
        return {key: save(directory / f"{key}.nii", v, affine) for key, v in arrays.items()}
    for key, values in arrays.items():
        Image.fromarray(values.T).save(directory / f"{key}.png")
    return {key: directory / f"{key}.png" for key in arrays}


def preprocess(files, before=(), after=()):
    dims = 3 if files["image"].suffix == ".nii" else 2
    resample = Preprocessd([1.2] * dims, [{"scheme": "none"}] * (1 if dims == 3 else 3))
    return call_unwrapped(Preprocessing([LoadCased(None), *before, resample, *after]), files)


def postprocess(case, before=(), after=()):
    """The logits are those of a network that finds the bright voxels."""
    pipeline = Postprocessing([*before, RestoreMaskd(LABELS, threshold=0.45), *after])
    return call_unwrapped(pipeline, case | {"pred": (case["image"][:1] - 50) / 5})["pred"]


def call_unwrapped(pipeline, case):
    try:
        return pipeline(case)
    except RuntimeError as error:
        raise find_user_error(error) or error from None


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("name", SPATIAL)
def test_spatial_transform_moves_the_label_and_is_inverted(name, position, dims, tmp_path):
    files, steps = write_case(tmp_path, dims), {position: [SPATIAL[name](dims)]}
    case, expected = preprocess(files, **steps), LoadCased(None)(files)["label"]
    assert np.array_equal(case["label"], expected)
    training_label = case["grid"].apply_to_labels(expected, 2)
    assert compute_dice(training_label, case["image"][0].numpy() > 50) > 0.9
    assert compute_dice(postprocess(case), expected) > 0.95
    assert np.array_equal(
        postprocess(preprocess({"image": files["image"]}, **steps)), postprocess(case)
    )
    probabilities = case["grid"].restore_map(case["image"][0], 0)
    assert compute_dice(probabilities > 50, expected) > 0.95


@given(st.permutations(range(3)), st.lists(st.sampled_from([-1, 1]), min_size=3, max_size=3))
def test_every_step_sees_the_true_affine(tmp_path_factory, axes, signs):
    affine = AFFINE[:, [*axes, 3]] * [*signs, 1]
    files = write_case(tmp_path_factory.mktemp("case"), 3, affine)
    SEEN.clear()
    record = RecordInput("image")
    case = preprocess(files, [record], [record, mt.Transposed("image", [0, 2, 1, 3]), record])
    postprocess(case, [RecordInput("pred")], [RecordInput("pred")])
    expected = affine @ [14.5, 21.5, 8.5, 1]
    assert len(SEEN) == 5
    for tensor in SEEN:
        centroid = torch.nonzero(tensor[0] > (tensor.max() + tensor.min()) / 2).double().mean(0)
        assert tensor.affine.numpy() @ [*centroid, 1] == pytest.approx(expected, abs=0.7)


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize(
    "step",
    [
        UntrackedFlipd("image"),
        Rolld("image"),
        mt.Lambdad("image", lambda x: x.flip(1)),
        mt.Lambdad("image", lambda x: x[:, 2:]),
        mt.GridDistortiond("image", 2, [[1.5, 0.7, 1.0]] * 2),
    ],
)
def test_transform_that_cannot_be_inverted_is_refused_by_name(step, position, tmp_path):
    with pytest.raises(
        UserError, match=f"{type(step).__name__} in preprocessing.*cannot be inverted"
    ):
        preprocess(write_case(tmp_path, 2), **{position: [step]})


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(
    "step",
    [
        mt.GaussianSmoothd("image", 2.0),
        mt.Lambdad("image", lambda x: (x - x.mean()) / x.std()),
        mt.Lambdad("image", mt.GaussianSharpen()),
        EdgeMagnituded("image"),
    ],
)
def test_intensity_transform_changes_the_image_and_not_the_grid(step, dims, tmp_path):
    plain, changed = (preprocess(write_case(tmp_path, dims), after=steps) for steps in ([], [step]))
    assert changed["grid"] == plain["grid"]
    assert not torch.allclose(changed["image"], plain["image"])


def test_label_transforms_change_the_label_or_are_refused(tmp_path):
    files = write_case(tmp_path, 3)
    assert preprocess(files, after=[mt.MapLabelValued("label", [1], [7])])["label"].max() == 7
    assert not preprocess(files, before=[DropClassd("label", 1)])["label"].any()
    with pytest.raises(UserError, match=r"DropClassd .* changes the label"):
        preprocess(files, after=[DropClassd("label", 1)])
    with pytest.raises(UserError, match=r"Flipd .* off its image"):
        preprocess(files, after=[mt.Flipd("label", 0)])
    with pytest.raises(UserError, match=r"RandFlipd .* train#random_transforms"):
        preprocess(files, after=[mt.RandFlipd("image")])


def test_mask_transforms_may_pass_through_one_hot(tmp_path):
    case = preprocess(write_case(tmp_path, 3))
    steps = [
        mt.AsDiscreted("pred", to_onehot=2),
        mt.FillHolesd("pred"),
        mt.AsDiscreted("pred", argmax=True),
    ]
    assert np.array_equal(postprocess(case, after=steps), postprocess(case))
    assert not postprocess(case, after=[DropClassd("pred", 1)]).any()


@pytest.mark.parametrize(
    ("position", "step", "message"),
    [
        ("after", mt.Flipd("pred", 0), "off its image"),
        ("before", mt.Flipd("pred", 0), "off its image"),
        ("after", UntrackedFlipd("pred"), "cannot be inverted"),
        ("after", mt.AsDiscreted("pred", argmax=True), "repeats what RestoreMaskd does"),
        ("before", mt.Activationsd("pred", sigmoid=True), "repeats what RestoreMaskd does"),
        ("after", mt.GaussianSmoothd("pred", 1.0), "one channel of class ids"),
        ("after", mt.MapLabelValued("pred", [1], [5]), "id 5"),
    ],
)
def test_postprocessing_that_would_spoil_the_mask_is_refused(position, step, message, tmp_path):
    with pytest.raises(UserError, match=f"{type(step).__name__} in postprocessing.*{message}"):
        postprocess(preprocess(write_case(tmp_path, 2)), **{position: [step]})
