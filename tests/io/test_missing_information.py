"""Files that state no voxel size or orientation, unsupported formats, and optional decoders."""

import bz2
import gzip
import subprocess
import sys

import imagecodecs
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import FileMetaDataset, uid

from formats import make_item, make_slices, save_series
from hybridseg.errors import UserError
from hybridseg.io.dicom_pictures import read_stored
from hybridseg.io.photos import read_photo
from hybridseg.io.volumes import read_volume
from ultrasound import save_dicom

VALUES = np.random.default_rng(0).integers(0, 900, (6, 5, 4), np.int16)
NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 6 5 4\nendian: little\n"
META_IMAGE = "ObjectType = Image\nNDims = 3\nDimSize = 6 5 4\nElementType = MET_SHORT\n"
DIRECTIONS = "space directions: (2,0,0) (0,2,0) (0,0,2)\n"


def assert_geometry_flags(path, has_spacing, has_orientation):
    values, geometry, warnings = read_volume(path)
    np.testing.assert_array_equal(values[0], VALUES)
    assert (geometry.has_spacing, geometry.has_orientation) == (has_spacing, has_orientation)
    assert any("no voxel size" in warning for warning in warnings) != has_spacing
    assert any("no orientation" in warning for warning in warnings) != has_orientation


@pytest.mark.parametrize(
    ("fields", "pixdim", "has_spacing", "has_orientation"),
    [
        ({"sform_code": 1}, 1, True, True),
        ({"sform_code": 1}, 0, True, True),
        ({"qform_code": 1}, 1, True, True),
        ({"qform_code": 1}, 0, False, True),
        ({}, 2, True, False),
        ({"xyzt_units": 2}, 1, True, False),
        ({"xyzt_units": 2}, 0, False, False),
        ({}, 1, False, False),
    ],
)
def test_nifti_geometry_flags(tmp_path, fields, pixdim, has_spacing, has_orientation):
    content = nibabel.Nifti1Image(VALUES, np.eye(4)).to_bytes()
    header = nibabel.Nifti1Header(content[:348])
    for name, value in ({"sform_code": 0, "qform_code": 0} | fields).items():
        header[name] = value
    header["pixdim"][1:4] = pixdim
    (tmp_path / "a.nii").write_bytes(header.binaryblock + content[348:])
    assert_geometry_flags(tmp_path / "a.nii", has_spacing, has_orientation)


@pytest.mark.parametrize(
    ("name", "fields", "has_spacing", "has_orientation"),
    [
        ("a.nrrd", "", False, False),
        ("a.nrrd", "spacings: nan nan nan\n", False, False),
        ("a.nrrd", "spacings: 0.5 0.5 nan\n", False, False),
        ("a.nrrd", "spacings: 0.5 .5 3\n", True, False),
        ("a.nrrd", f"space dimension: 3\n{DIRECTIONS}", True, False),
        ("a.nrrd", f"space: left-posterior-superior\n{DIRECTIONS}", True, True),
        ("a.mha", "", False, False),
        ("a.mha", "ElementSpacing = 1 1 2\n", True, False),
        ("a.mha", "TransformMatrix = 1 0 0 0 1 0 0 0 1\n", False, True),
    ],
)
def test_itk_geometry_flags(tmp_path, name, fields, has_spacing, has_orientation):
    header = f"{NRRD}{fields}encoding: raw\n\n"
    if name == "a.mha":
        header = f"{META_IMAGE}{fields}BinaryData = True\nElementDataFile = LOCAL\n"
    (tmp_path / name).write_bytes(header.encode() + VALUES.tobytes("F"))
    assert_geometry_flags(tmp_path / name, has_spacing, has_orientation)


@pytest.mark.parametrize("tag", ["PixelSpacing", "ImageOrientationPatient"])
def test_dicom_geometry_flags(tmp_path, tag):
    datasets = make_slices(VALUES, np.diag([-1.0, -1.0, 2.0, 1.0]))
    for dataset in datasets:
        del dataset[tag]
    path = save_series(tmp_path, datasets)
    assert_geometry_flags(path, tag != "PixelSpacing", tag == "PixelSpacing")


MGH = nibabel.MGHImage(VALUES, np.eye(4)).to_bytes()
NIFTI = nibabel.Nifti1Image(VALUES, np.eye(4)).to_bytes()
PLANE = np.ascontiguousarray(VALUES[..., 0], np.uint16)
UNSUPPORTED_FILES = {
    "a.mgz": (gzip.compress(MGH), "MGZ, is not supported"),
    "a.mnc": (b"\x89HDF\r\n\x1a\n" + bytes(600), "MINC 2.* is not supported"),
    "a.nii.bz2": (bz2.compress(NIFTI), "bzip2.* is not supported"),
    "a.nrrd": (f"{NRRD}encoding: bzip2\n\n".encode() + bz2.compress(b"0"), "bzip2, is not supp"),
    "nifti.nrrd": (NIFTI, "is a NIfTI file, but its name"),
    "a.nii.gz": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "a.mp4": (b"\0\0\0\x18ftypmp42" + bytes(600), "video, is not supported"),
    "heic.jpg": (b"\0\0\0\x18ftypheic" + bytes(600), "HEIF or AVIF, is not supported"),
    "a.jp2": (imagecodecs.jpeg2k_encode(PLANE), "JPEG 2000, is not supported"),
    "12_bit.jpg": (imagecodecs.jpeg8_encode(PLANE, bitspersample=12), "more than 8 bits"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_intact_file_is_refused_for_its_format(tmp_path, name):
    content, cause = UNSUPPORTED_FILES[name]
    (tmp_path / name).write_bytes(content)
    read = read_photo if name.endswith((".jpg", ".jp2", ".mp4")) else read_volume
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("read", [read_stored, read_volume])
def test_rtstruct_is_refused_by_its_type(tmp_path, read):
    dataset = make_item(
        SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID="1.5", Modality="RTSTRUCT"
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    with pytest.raises(UserError, match=r"RTSTRUCT.*not supported"):
        read(save_dicom(tmp_path / "a.dcm", dataset))


WITHOUT_DECODERS = """
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(("pydicom", "highdicom", "SimpleITK", "imagecodecs", "tifffile")))
from hybridseg.errors import UserError
from hybridseg.io import dicom_privacy, images, photos, volumes

directory = Path(sys.argv[1])
print(volumes.read_volume(directory / "a.nii").values.shape)
print({photos.read_photo(directory / name).shape for name in ("a.png", "a.tif", "a.jpg")})
try:
    photos.read_photo(directory / "16_bit.png")
except UserError as error:
    print(error)
"""


def test_nifti_and_8_bit_2d_images_need_no_other_decoder(tmp_path):
    (tmp_path / "a.nii").write_bytes(NIFTI)
    (tmp_path / "16_bit.png").write_bytes(imagecodecs.png_encode(VALUES.astype("u2")))
    for name in ("a.png", "a.tif", "a.jpg"):
        Image.new("RGB", (7, 5)).save(tmp_path / name)
    command = [sys.executable, "-c", WITHOUT_DECODERS, tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[:2] == ["(1, 6, 5, 4)", "{(3, 7, 5)}"]
    assert "decoder is not installed" in lines[2]


def test_one_slice_without_a_thickness_has_no_voxel_size(tmp_path):
    [dataset] = make_slices(VALUES[..., :1], np.eye(4))
    assert read_volume(save_dicom(tmp_path / "a.dcm", dataset)).geometry.has_spacing
    del dataset.SliceThickness
    assert not read_volume(save_dicom(tmp_path / "a.dcm", dataset)).geometry.has_spacing
