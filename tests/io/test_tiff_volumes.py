"""TIFF stacks as volumes."""

import json

import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from hybridseg.data.cache import get_content_digests
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.io.images import is_volume
from hybridseg.io.volumes import read_volume
from hybridseg.transforms.load import LoadCased

STACK = np.random.default_rng(0).integers(0, 250, (2, 6, 20, 24), np.uint8)  # (c, z, y, x)


def append_pages(path):
    for page in STACK[0]:
        tifffile.imwrite(path, page, append=True)


def write_with_pillow(path):
    first, *others = map(Image.fromarray, STACK[0])
    first.save(path, save_all=True, append_images=others)


WRITERS = {
    "tifffile": lambda path: tifffile.imwrite(path, STACK[0], compression="zlib"),
    "appended": append_pages,
    "pillow": write_with_pillow,
    "itk": lambda path: SimpleITK.WriteImage(SimpleITK.GetImageFromArray(STACK[0]), path),
    "truncate": lambda path: tifffile.imwrite(
        path, STACK[0], imagej=True, truncate=True, metadata={"axes": "ZYX"}
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_stack_is_read_without_spacing(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "a.tif")
    assert is_volume(path)
    values, geometry, _ = read_volume(path)
    assert np.array_equal(values[0].T, STACK[0])
    assert not geometry.has_spacing
    assert not geometry.has_orientation


@pytest.mark.parametrize("writer", WRITERS)
def test_truncated_stack_is_refused(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "a.tif")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=r"a\.tif"):
        LoadCased(None)({"image": path})


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX", "ZYXC"])
def test_channel_axis_is_found_in_any_position(tmp_path, axes):
    stored = STACK.transpose(["CZYX".index(axis) for axis in axes])
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="minisblack")
    assert np.array_equal(read_volume(path).values, STACK.transpose(0, 3, 2, 1))


@pytest.mark.parametrize("is_ome", [True, False])
def test_metadata_gives_channels_and_spacing_in_mm(tmp_path, is_ome):
    ome = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3.0}
    metadata = {"axes": "ZCYX"} | (ome if is_ome else {"spacing": 3.0, "unit": "um"})
    options = {"ome": True} if is_ome else {"imagej": True, "resolution": (2, 4)}
    tifffile.imwrite(path := tmp_path / "a.tif", STACK.swapaxes(0, 1), metadata=metadata, **options)
    values, geometry, _ = read_volume(path)
    assert np.array_equal(values, STACK.transpose(0, 3, 2, 1))
    assert geometry.spacing == pytest.approx([0.0005, 0.00025, 0.003])


def test_ambiguous_axes_are_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((5, 6, 20, 24), np.uint8))
    with pytest.raises(UserError, match="slices or the channels"):
        read_volume(path)


@pytest.mark.parametrize("slice_count", [3, 6])
def test_nnunet_directory_uses_spacing_file(tmp_path, slice_count):
    stack = STACK[:, :slice_count]
    options = {"photometric": "rgb", "planarconfig": "separate"} if slice_count == 3 else {}
    arrays = {"imagesTr/a_0000": stack[0], "imagesTr/a_0001": stack[1], "labelsTr/a": stack[0] % 3}
    for name, array in arrays.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"{name}.tif", array, **options)
    spacing_file = tmp_path / "imagesTr/a.json"
    spacing_file.write_text(json.dumps({"spacing": [2.5, 0.8, 0.5]}), "utf-16")
    if slice_count == 3:
        (tmp_path / "labelsTr/a.json").write_bytes(spacing_file.read_bytes())
    (case,) = LabeledDataset(tmp_path, image_kind="volume").get_cases("train")
    assert not LabeledDataset(tmp_path, image_kind="volume").excluded_files
    loaded, digests = LoadCased("volume")(case), get_content_digests(case)
    assert np.array_equal(loaded["original"], stack.transpose(0, 3, 2, 1))
    assert np.array_equal(loaded["label"].T, arrays["labelsTr/a"])
    assert loaded["geometry"].spacing.tolist() == [0.5, 0.8, 2.5]
    assert [c["image"] for c in find_images(tmp_path, "volume", 2)] == [case["image"]]
    spacing_file.write_text(json.dumps({"spacing": [2.5, 0, 0.5]}))
    assert get_content_digests(case) != digests
    with pytest.raises(UserError, match=r"a\.json.*three numbers above 0"):
        LoadCased("volume")(case)


@pytest.mark.parametrize("image_kind", ["photo", None])
def test_stack_with_2d_mask_names_both_readings(tmp_path, image_kind):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0])
    tifffile.imwrite(tmp_path / "b.tif", STACK[0, 0] % 2)
    with pytest.raises(UserError, match=r"slices of a volume.*If they are channels"):
        LoadCased(image_kind)({"image": tmp_path / "a.tif", "label": tmp_path / "b.tif"})


def test_2d_image_with_channels_is_no_volume(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0].transpose(1, 2, 0), photometric="minisblack")
    tifffile.imwrite(tmp_path / "b.tif", STACK[0], imagej=True, metadata={"axes": "CYX"})
    assert not any(map(is_volume, tmp_path.iterdir()))
