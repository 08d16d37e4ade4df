import shutil
from contextlib import suppress

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st

from formats import (
    WRITERS,
    get_itk_affine,
    make_slices,
    reorient_volume,
    sample_at_voxels,
    save_itk,
    save_series,
)
from hybridseg.data.cache import get_content_digests
from hybridseg.data.inputs import find_images
from hybridseg.errors import UserError
from hybridseg.io.dicom_seg import write_seg
from hybridseg.io.images import is_hybridseg_mask, write_mask
from hybridseg.io.volumes import list_volume_files, read_volume
from hybridseg.transforms.load import LoadCased, compute_pixel_digest
from scans import generate_scene, load, save
from support import get_real_data

IMAGE, LABEL, AFFINE = generate_scene(0, spacing=(2.0, 1.5, 3.0))
ROTATION = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0, 0.3), [5, -9, 40])


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_voxels_and_an_aligned_mask(name, tmp_path):
    values, geometry, warnings = read_volume(
        WRITERS[name](tmp_path / name, IMAGE, ROTATION @ AFFINE)
    )
    assert np.array_equal(values[0], IMAGE)
    assert geometry.affine == pytest.approx(ROTATION @ AFFINE, abs=1e-4)
    assert not warnings
    write_mask(path := tmp_path / "mask.nii.gz", LABEL, geometry)
    for affine in (nibabel.load(path).affine, get_itk_affine(SimpleITK.ReadImage(path))):
        assert affine == pytest.approx(ROTATION @ AFFINE, abs=1e-3)


@settings(max_examples=60)
@given(
    st.sampled_from(sorted(WRITERS.keys() - {"enhanced.dcm", "export.1"})),
    st.tuples(*[st.integers(2, 9)] * 3),
    st.tuples(*[st.floats(0.2, 8)] * 3),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.tuples(*[st.floats(-0.5, 0.5)] * 3),
)
def test_mask_round_trip_preserves_voxel_positions(
    tmp_path_factory, name, shape, spacing, order, flips, angles
):
    directory, values = tmp_path_factory.mktemp("any"), np.arange(np.prod(shape), dtype="i2")
    axes = nibabel.eulerangles.euler2mat(*angles) * spacing
    values, affine = values.reshape(shape), nibabel.affines.from_matvec(axes, [70, -30, 11])
    path = WRITERS[name](directory / name, *reorient_volume(values, affine, order, flips))
    actual, geometry, _ = read_volume(path)
    write_mask(mask := directory / "mask.nii.gz", actual[0], geometry)
    itk_image = SimpleITK.ReadImage(mask)
    for loaded in (
        (load(mask), nibabel.load(mask).affine),
        (SimpleITK.GetArrayFromImage(itk_image).T, get_itk_affine(itk_image)),
    ):
        assert np.array_equal(sample_at_voxels(*loaded, shape, affine), values)


def read_itk_series(directory):
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def test_tilted_series_keeps_its_shear_and_mask_matches_itk_geometry(tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 0.8
    geometry = read_volume(directory := WRITERS["series"](tmp_path / "s", IMAGE, sheared)).geometry
    write_mask(path := tmp_path / "mask.nii.gz", LABEL, geometry)
    assert nibabel.load(path).affine == pytest.approx(sheared, abs=1e-4)
    assert get_itk_affine(SimpleITK.ReadImage(path)) == pytest.approx(
        get_itk_affine(read_itk_series(directory)), abs=1e-3
    )


def test_monochrome1_series_matches_itk(tmp_path):
    directory = WRITERS["inverted"](tmp_path / "s", IMAGE, AFFINE)
    assert np.array_equal(
        read_volume(directory).values[0].T, SimpleITK.GetArrayFromImage(read_itk_series(directory))
    )


def test_real_series_matches_itk_voxels_and_affine():
    files = sorted((directory := get_real_data("dicom/ct_series")).iterdir(), reverse=True)
    values, geometry, _ = read_volume(directory)
    itk_image = SimpleITK.ReadImage(files)
    assert np.array_equal(values[0].T, SimpleITK.GetArrayFromImage(itk_image))
    assert geometry.affine == pytest.approx(get_itk_affine(itk_image), abs=1e-3)


def test_series_is_selected_by_any_of_its_files(tmp_path):
    save_series(tmp_path, make_slices(IMAGE, AFFINE), "a{:02}")
    save_series(tmp_path, make_slices(IMAGE + 1, AFFINE, "2"), "b{:02}")
    with pytest.raises(UserError, match=r"(?s)several series.*a00: one of 14.*b00: one of 14"):
        read_volume(tmp_path)
    assert np.array_equal(read_volume(tmp_path / "b07").values[0], IMAGE + 1)
    assert get_content_digests({"image": tmp_path / "a07"}) != get_content_digests(
        {"image": tmp_path / "b07"}
    )


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])


def update_tags(path, **tags):
    (dataset := pydicom.dcmread(path)).update(tags)
    dataset.save_as(path)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-2000] ^= 4
    path.write_bytes(content)


def add_second_phase(directory):
    update_tags(
        shutil.copy(directory / "004.dcm", directory / "x.dcm"),
        TriggerTime=40,
        SOPInstanceUID="1.9",
    )


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("series", lambda s: (s / "005.dcm").unlink(), "004.dcm and 006.dcm is 6 mm.* 3 mm"),
        ("series", lambda s: truncate_file(s / "005.dcm", -99), "005.dcm: is truncated"),
        ("series", lambda s: truncate_file(s / "013.dcm", 400), "013.dcm: is truncated"),
        ("series", lambda s: truncate_file(s / "013.dcm", 0), "013.dcm: is an empty file"),
        ("old", lambda s: truncate_file(s / "IM13", 0), "IM13: is an empty file"),
        ("jpeg", lambda s: truncate_file(s / "005.dcm", -99), "005.dcm: is truncated"),
        ("series", add_second_phase, "repeated positions.*004.dcm and x.dcm"),
        (
            "series",
            lambda s: update_tags(s / "002.dcm", PixelSpacing=None),
            "002.dcm: has no PixelSp",
        ),
        ("series", lambda s: update_tags(s / "002.dcm", PixelSpacing=[0, 0]), "002.dcm: .*invalid"),
        ("series", lambda s: update_tags(s / "002.dcm", ImageType=["A", "MOSAIC"]), "mosaic"),
        ("series", lambda s: update_tags(s / "002.dcm", Rows=60_000), "too large"),
        ("enhanced.dcm", lambda path: truncate_file(path, -999), "truncated"),
        ("packed.nrrd", lambda path: truncate_file(path, -99), "truncated"),
        ("packed.nrrd", flip_bit, "damaged"),
        ("packed.nrrd", lambda path: path.write_text("<html>"), "not an image"),
        ("whole.mha", lambda path: truncate_file(path, -2), "truncated"),
        ("whole.mha", flip_bit, "damaged"),
        ("whole.mha", lambda path: truncate_file(path, 0), "empty"),
        ("split.mhd", lambda path: truncate_file(path.with_suffix(".raw"), -2), "truncated"),
        ("split.mhd", lambda path: path.with_suffix(".raw").unlink(), "data file split.raw"),
        ("split.mhd", lambda p: p.write_text(p.read_text().replace("SHORT", "CHAR")), "not fit"),
        ("pair.hdr", lambda path: path.with_suffix(".img").unlink(), "pair.img is missing"),
        ("pair.hdr", nibabel.AnalyzeImage(IMAGE, AFFINE).to_filename, "Analyze"),
    ],
)
def test_damaged_volume_error_names_file_and_cause(tmp_path, name, damage, cause):
    damage(path := WRITERS[name](tmp_path / name, IMAGE, AFFINE))
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_volume(path)


@pytest.mark.parametrize("name", ["packed.nrrd", "whole.mha", "zipped.mhd"])
def test_bit_flip_is_refused_or_leaves_voxels_unchanged(tmp_path, name):
    data = list_volume_files(path := WRITERS[name](tmp_path / name, LABEL, AFFINE))[-1]
    original = data.read_bytes()
    for index in range(len(original) - 100, len(original)):
        data.write_bytes(original[:index] + bytes([original[index] ^ 8]) + original[index + 1 :])
        with suppress(UserError):
            assert np.array_equal(read_volume(path).values[0], LABEL)


def test_unrelated_files_in_a_series_directory_are_ignored(tmp_path):
    WRITERS["series"](tmp_path, IMAGE, AFFINE)
    screenshot = make_slices(IMAGE, AFFINE, "2")[0]
    screenshot.SOPClassUID, screenshot.PixelSpacing = pydicom.uid.SecondaryCaptureImageStorage, None
    save_series(tmp_path, [screenshot], "dose")
    update_tags(shutil.copy(tmp_path / "003.dcm", tmp_path / "sent_again"), StationName="other")
    WRITERS["enhanced.dcm"](tmp_path / "enhanced.dcm", LABEL, AFFINE)
    (tmp_path / "LOCKFILE").touch()
    assert np.array_equal(read_volume(tmp_path).values[0], IMAGE)
    assert {case["id"] for case in find_images(tmp_path, "volume")} == {
        tmp_path.name,
        "enhanced.dcm",
    }
    update_tags(
        tmp_path / "dose", SOPClassUID=pydicom.uid.MRImageStorage, ImageType=["A", "MOSAIC"]
    )
    assert np.array_equal(read_volume(tmp_path / "000.dcm").values[0], IMAGE)


def test_seg_tolerates_invalid_tags_and_detects_edits(tmp_path):
    directory = WRITERS["series"](tmp_path / "s", IMAGE, AFFINE)
    with pytest.warns(UserWarning, match="Invalid value"):
        update_tags(
            directory / "000.dcm", PatientSex="U", PatientBirthDate="00000000", StudyTime="10:11:12"
        )
    update_tags(directory / "005.dcm", ImageOrientationPatient=[-1, 1e-6, 0, 0, -1, 0])
    write_seg(path := tmp_path / "a.dcm", LABEL, directory, {2: "ball", 300: "Blöck\\" * 20})
    assert np.array_equal(LoadCased("volume")({"image": directory, "label": path})["label"], LABEL)
    assert is_hybridseg_mask(path, verify_checksum=True)
    update_tags(path, PixelData=pydicom.dcmread(path).PixelData[::-1])
    assert not is_hybridseg_mask(path, verify_checksum=True)


def write_and_read_nrrd(path, fields, values=IMAGE):
    sizes = " ".join(map(str, values.shape))
    start = f"NRRD0004\ntype: short\ndimension: {values.ndim}\nsizes: {sizes}\nendian: little\n"
    path.write_bytes(f"{start}encoding: raw\n{fields}\n\n".encode() + values.tobytes("F"))
    return read_volume(path)


def test_nrrd_in_other_spaces_and_units_and_with_channels(tmp_path):
    axes = "(0.2,0,0) (0,0.15,0) (0,0,0.3)"
    space = f'space: RAS\nspace units: "cm" "cm" "cm"\nspace directions: {axes}'
    _, geometry, warnings = write_and_read_nrrd(tmp_path / "A.NRRD", space)
    assert (geometry.affine, warnings) == (pytest.approx(np.diag([2, 1.5, 3, 1])), [])
    assert (
        "left and right" in write_and_read_nrrd(tmp_path / "a.nrrd", "spacings: 2 1.5 3").notes[0]
    )
    channels = np.stack([IMAGE, LABEL])
    list_fields = f"space: LPS\nkinds: list domain domain domain\nspace directions: none {axes}"
    assert np.array_equal(
        write_and_read_nrrd(tmp_path / "a.nrrd", list_fields, channels).values, channels
    )


@pytest.mark.parametrize("name", ["pair.hdr", "split.mhd", "apart.nhdr", "series"])
def test_content_digest_covers_every_file_of_a_volume(tmp_path, name):
    paths = [WRITERS[name](tmp_path / str(n) / name, IMAGE + n % 2, AFFINE) for n in range(3)]
    first, second, third = (get_content_digests({"image": path}) for path in paths)
    assert first == third != second


@pytest.mark.parametrize("name", ["packed.nrrd", "whole.mha", "pair.hdr", "series", "enhanced.dcm"])
def test_labels_in_any_format_and_axis_order_align_with_the_image(tmp_path, name):
    image = save(tmp_path / "image.nii", IMAGE, AFFINE)
    label = WRITERS[name](tmp_path / name, *reorient_volume(LABEL, AFFINE, (1, 0, 2), (-1, 1, -1)))
    assert np.array_equal(LoadCased("volume")({"image": image, "label": label})["label"], LABEL)
    case = LoadCased("volume")({"image": label})
    assert compute_pixel_digest(case["original"], case["geometry"]) == compute_pixel_digest(
        LABEL, read_volume(image).geometry
    )


def test_only_slicers_segmentations_may_be_cropped(tmp_path):
    image, shifted_affine = save(tmp_path / "image.nii", IMAGE, AFFINE), AFFINE.copy()
    shifted_affine[:3, 3] += AFFINE[:3, :3] @ [1, 2, 1]
    cropped, segment_fields = (
        LABEL[1:-1, 2:, 1:],
        {"Segment0_Name": "ball", "Segment0_LabelValue": "2"},
    )
    label = save_itk(tmp_path / "a.seg.nrrd", cropped, shifted_affine, **segment_fields)
    assert np.array_equal(LoadCased("volume")({"image": image, "label": label})["label"], LABEL)
    with pytest.raises(UserError, match=r"a\.nrrd: is 18×16×13"):
        LoadCased("volume")(
            {"image": image, "label": save_itk(tmp_path / "a.nrrd", cropped, shifted_affine)}
        )
    with pytest.raises(UserError, match="is shifted"):
        LoadCased("volume")(
            {"image": image, "label": save_itk(tmp_path / "a.mha", LABEL, shifted_affine)}
        )
