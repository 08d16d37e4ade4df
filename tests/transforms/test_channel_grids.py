"""Channels on other grids than the first, and labels whose header has lost its geometry."""

import nibabel
import numpy as np
import pytest

from formats import WRITERS, reorient_volume, save_itk
from hybridseg.errors import UserError
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.transforms.load import LoadCased
from scans import generate_scene, save
from segment_files import OBLIQUE

IMAGE, LABEL, _ = generate_scene(0)
LOAD = LoadCased("volume")


def sample_gradient(shape, affine):
    """Return a linear function of the position, which linear interpolation reproduces."""
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ (3, 5, 1)


def create_pet_affine(shift):
    affine = nibabel.affines.from_matvec(np.diag([-4.0, 4, 5]), [0, 0, 0])
    affine[:3, 3] = (OBLIQUE @ [10, 9, 7, 1])[:3] - (affine @ [8, 8, 8, 1])[:3] + shift
    return affine


@pytest.mark.parametrize("name", ["plain.nii", "packed.nrrd"])
def test_second_channel_is_resampled_by_its_geometry(tmp_path, name):
    affine = create_pet_affine(0)
    pet = WRITERS[name](tmp_path / name, sample_gradient((17, 17, 17), affine), affine)
    case = LOAD({"image": [WRITERS["series"](tmp_path / "ct", IMAGE, OBLIQUE), pet]})
    assert np.array_equal(case["original"][0], IMAGE)
    assert case["original"][1] == pytest.approx(sample_gradient(IMAGE.shape, OBLIQUE), abs=0.01)
    assert len(case["notes"]) == 1


def test_partial_channel_is_filled_and_its_label_follows_it(tmp_path):
    affine = OBLIQUE + np.outer(OBLIQUE[:, 2], [0, 0, 0, 4])
    pet, label = (
        save(tmp_path / name, *reorient_volume(values[..., 4:], affine, (1, 0, 2), (-1, 1, 1)))
        for name, values in (("pet.nii", IMAGE), ("label.nii", LABEL))
    )
    case = LOAD({"image": [save(tmp_path / "ct.nii", IMAGE, OBLIQUE), pet], "label": label})
    is_covered = np.arange(IMAGE.shape[2]) >= 4
    expected = np.where(is_covered, IMAGE, IMAGE[..., 4:].min())
    assert case["original"][1] == pytest.approx(expected, abs=0.1)
    assert np.array_equal(case["label"], LABEL * is_covered)
    assert "covers only a part" in " ".join(case["notes"])


@pytest.mark.parametrize(
    ("shape", "affine", "cause"),
    [
        ((17, 17, 17), create_pet_affine(60), "overlap by 0%"),
        ((17, 17, 17), None, "lost its geometry"),
        (IMAGE.shape, np.eye(4), "lost its geometry"),
    ],
)
def test_channel_that_geometry_does_not_relate_is_refused(tmp_path, shape, affine, cause):
    pet = save(tmp_path / "pet.nii", np.ones(shape), affine)
    with pytest.raises(UserError, match=rf"pet\.nii: .*{cause}"):
        LOAD({"image": [save(tmp_path / "ct.nii", IMAGE, OBLIQUE), pet]})


@pytest.mark.parametrize(
    ("write", "name", "affine"),
    [
        (save, "a.nii", None),
        (save, "a.nii", np.eye(4)),
        (save, "a.nii", np.diag([0.7, 1.3, 3, 1])),
        (save_itk, "a.nrrd", np.diag([-1.0, -1, 1, 1])),
    ],
)
def test_label_without_geometry_needs_the_flag(tmp_path, write, name, affine):
    case = {
        "image": save(tmp_path / "ct.nii", IMAGE, OBLIQUE),
        "label": write(tmp_path / name, LABEL, affine),
    }
    with pytest.raises(UserError, match="--assume_label_geometry True"):
        LOAD(case)
    case["label_encoding"] = MaskEncoding({0: 0, 2: 2, 300: 300}, assume_geometry=True)
    loaded = LOAD(case)
    assert np.array_equal(loaded["label"], LABEL)
    assert loaded["notes"] == ["A mask's header has lost its geometry, so it was given the scan's."]
    save(case["image"], IMAGE, OBLIQUE)
    case["label"] = save(
        tmp_path / "b.nii", *reorient_volume(LABEL, OBLIQUE, (0, 1, 2), (-1, 1, 1))
    )
    with pytest.raises(UserError, match=r"other directions\.$"):
        LOAD(case)
