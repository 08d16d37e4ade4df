import gzip

import nibabel
import numpy as np
import pytest

from hybridseg.errors import UserError
from hybridseg.io.images import is_hybridseg_mask, write_mask
from hybridseg.io.volumes import read_volume, read_volume_mask
from scans import generate_scene, save

IMAGE, LABEL, AFFINE = generate_scene(0)


def write_edited_nifti(path, kind=nibabel.Nifti1Image, values=IMAGE, **fields):
    image = kind(values, None, kind(values, AFFINE).header)
    for name, value in fields.items():
        image.header[name] = value
    image.to_filename(path)
    return path


ONE_MM = {"srow_x": [1, 0, 0, 0], "srow_y": [0, 1, 0, 0], "srow_z": [0, 0, 1, 0]}
METERS = {
    name: np.array(row) * size
    for (name, row), size in zip(ONE_MM.items(), (2e-3, 2e-3, 3e-3), strict=True)
}


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({}, None),
        ({"kind": nibabel.Nifti2Image}, None),
        ({"sform_code": 0, "qform_code": 1}, None),
        ({"srow_x": 0, "qform_code": 1}, None),
        (METERS | {"pixdim": [1, 2e-3, 2e-3, 3e-3, 1, 1, 1, 1], "xyzt_units": 1}, None),
        (ONE_MM, "placeholder"),
        ({"pixdim": 1}, "contradicts"),
        ({"sform_code": 0}, "left and right"),
    ],
)
def test_spacing_is_in_mm_and_the_mask_keeps_the_grid_fields(tmp_path, fields, warning):
    path = write_edited_nifti(tmp_path / "a.NII.GZ", descrip=b"Jane Doe", **fields)
    values, geometry, warnings = read_volume(path)
    assert np.array_equal(values, IMAGE[None])
    assert geometry.spacing == pytest.approx([2, 2, 3])
    assert (warning in warnings[0]) if warning else not warnings

    write_mask(written := tmp_path / "a_seg.nii.gz", LABEL, geometry)
    scan, mask = nibabel.load(path), nibabel.load(written)
    assert np.array_equal(mask.dataobj, LABEL)
    assert np.array_equal(mask.affine, scan.affine)
    assert np.array_equal(mask.header.get_qform(), scan.header.get_qform())
    assert mask.header.get_xyzt_units() == scan.header.get_xyzt_units()
    assert b"Jane" not in gzip.decompress(written.read_bytes())
    assert is_hybridseg_mask(written)
    assert not is_hybridseg_mask(path)


@pytest.mark.parametrize(
    ("stored", "read"),
    [((4, 5), (1, 4, 5, 1)), ((4, 5, 6, 1), (1, 4, 5, 6)), ((4, 5, 6, 1, 3), (3, 4, 5, 6))],
)
def test_extra_axes_are_channels(tmp_path, stored, read):
    values = np.random.default_rng(0).random(stored, np.float32)
    volume = read_volume(save(tmp_path / "a.nii", values, AFFINE))
    assert np.array_equal(volume.values, np.moveaxis(values.reshape(*read[1:], -1), -1, 0))
    write_mask(tmp_path / "b.nii.gz", np.ones(read[1:], np.uint8), volume.geometry)
    assert nibabel.load(tmp_path / "b.nii.gz").shape == stored[:3]


def test_scaled_big_endian_and_missing_values(tmp_path):
    image = nibabel.Nifti1Image(IMAGE, AFFINE, nibabel.Nifti1Header(endianness=">"), dtype=">i2")
    image.to_filename(tmp_path / "big.nii")
    assert np.array_equal(read_volume(tmp_path / "big.nii").values[0], IMAGE)
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename(tmp_path / "scaled.nii")
    assert np.array_equal(read_volume(tmp_path / "scaled.nii").values[0], IMAGE / 2 - 1024)
    with_nan = np.where(LABEL == 2, np.nan, IMAGE)
    values, _, warnings = read_volume(save(tmp_path / "nan.nii", with_nan, AFFINE))
    assert np.array_equal(values[0], np.nan_to_num(with_nan, nan=IMAGE.min()))
    assert "NaN" in warnings[0]


def test_invalid_file_error_names_file_and_cause(tmp_path):
    original = save(tmp_path / "whole.nii.gz", IMAGE, AFFINE).read_bytes()
    flipped = bytearray(original)
    flipped[-6] ^= 1
    oversized = nibabel.Nifti1Header()
    oversized.set_data_shape((4000, 4000, 4000))
    contents = {"cut": original[:-900], "bit": flipped, "empty": b"", "page": b"<html>" * 99}
    for name, content in (
        contents | {"huge": gzip.compress(oversized.binaryblock + bytes(4))}
    ).items():
        (tmp_path / f"{name}.nii.gz").write_bytes(content)
    save(tmp_path / "nan.nii.gz", IMAGE * np.nan, AFFINE)
    write_edited_nifti(tmp_path / "flat.nii.gz", srow_x=0)
    causes = {"cut": "truncated", "bit": "damaged", "empty": "empty", "page": "not an image"}
    causes |= {"huge": "limit", "nan": "NaN", "flat": "affine", "absent": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.nii.gz: .*{cause}"):
            read_volume(tmp_path / f"{name}.nii.gz")


def test_labels_must_be_one_volume_of_ids(tmp_path):
    ids = read_volume_mask(save(tmp_path / "a.nii", LABEL.astype(float), AFFINE)).values
    assert np.array_equal(ids, LABEL)
    for values in (LABEL / 7, -LABEL, np.stack([LABEL] * 2, -1), LABEL * np.nan):
        with pytest.raises(UserError, match="class ids"):
            read_volume_mask(save(tmp_path / "a.nii", values, AFFINE))
