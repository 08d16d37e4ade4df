import shutil

import nibabel
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon

from formats import LPS, WRITERS, make_item, make_slices, reorient_volume, save_series
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.io.contours import fill_contours, trace_contours
from hybridseg.io.dicom_rtstruct_writer import write_rtstruct
from hybridseg.io.dicom_seg import write_seg
from hybridseg.io.images import is_hybridseg_mask
from scans import save
from segment_files import OBLIQUE, load_cases, make_rectangle, save_rtstruct

SHAPE = (20, 16, 4)
IMAGE = np.arange(np.prod(SHAPE), dtype="i2").reshape(SHAPE)
RING = [make_rectangle(*extent, z) for z in (1, 2) for extent in ((2, 12), (4, 10), (7, 7))]
EXPECTED = np.zeros(SHAPE, bool)
EXPECTED[2:13, 2:13, 1:3], EXPECTED[4:11, 4:11], EXPECTED[7, 7, 1:3] = True, False, True
PIXELS = np.indices(SHAPE[:2]).reshape(2, -1).T


def fill_with_matplotlib(contours):
    """Return the union of the contours' interiors, which has holes only if they are keyholes."""
    inside = [Polygon(contour).contains_points(PIXELS + 1e-3) for contour in contours]
    return np.any([np.zeros(len(PIXELS), bool), *inside], 0).reshape(SHAPE[:2])


@pytest.mark.parametrize("density", [0.2, 0.5, 0.7, 0.9, 1])
def test_traced_contours_give_the_same_pixels_in_any_reader(density):
    for mask in np.random.default_rng(0).random((10, *SHAPE[:2])) < density:
        contours = trace_contours(mask)
        assert np.array_equal(fill_contours(contours, mask.shape), mask)
        assert np.array_equal(fill_with_matplotlib(contours), mask)


def test_fill_matches_matplotlib_on_polygons_that_leave_the_grid():
    for polygon in np.random.default_rng(0).integers(-6, 26, (30, 7, 2)) + np.r_[0.3137, 0.5821]:
        expected = Polygon(polygon).contains_points(PIXELS).reshape(SHAPE[:2])
        assert np.array_equal(fill_contours([polygon], SHAPE[:2]), expected)


def test_contour_through_pixel_centers_includes_them():
    triangle = np.array([(1, 1), (5.004, 0.996), (1, 5)])
    x, y = np.indices((8, 8))
    assert np.array_equal(fill_contours([triangle] * 2, (8, 8)), (x > 0) & (y > 0) & (x + y <= 6))


@pytest.mark.parametrize("name", ["series", "enhanced.dcm", "plain.nii"])
def test_nested_contours_are_holes_and_rois_go_by_name(tmp_path, name):
    rois = {"BODY": [make_rectangle(0, 15, z) for z in range(4)], "iso": [[(1, 1, 0.4)]]}
    label = save_rtstruct(tmp_path / "RS.dcm", rois | {"Wall": RING}, OBLIQUE)
    order = ((2, 0, 1), (-1, 1, -1)) if name == "plain.nii" else ((0, 1, 2), (1, 1, 1))
    image = WRITERS[name](tmp_path / name, *reorient_volume(IMAGE, OBLIQUE, *order))
    expected = reorient_volume(EXPECTED.astype("u1"), OBLIQUE, *order)[0]
    [case], _ = load_cases([{"image": image, "label": label}], {"0": "background", "9": "wall"})
    assert np.array_equal(case["label"], 9 * expected)
    [case], labels = load_cases([{"image": image, "label": label}])
    assert labels == {"0": "background", "1": "BODY", "3": "Wall"}
    assert np.array_equal(case["label"] == 3, expected)


@pytest.mark.parametrize(
    ("contours", "options", "cause"),
    [
        ([make_rectangle(2, 5, 1.5)], {}, "do not lie in the slices"),
        ([make_rectangle(2, 5, 9)], {}, "all contours of a lie outside"),
        (RING, {"frame_of_reference": "1.9"}, "another FrameOfReferenceUID"),
    ],
)
def test_rtstruct_of_another_scan_is_refused(tmp_path, contours, options, cause):
    label = save_rtstruct(tmp_path / "RS.dcm", {"a": contours}, OBLIQUE, **options)
    with pytest.raises(UserError, match=rf"RS\.dcm: .*{cause}"):
        load_cases([{"image": WRITERS["series"](tmp_path / "s", IMAGE, OBLIQUE), "label": label}])


def test_contours_on_two_phases_of_one_slice_are_refused(tmp_path):
    dataset = pydicom.dcmread(label := save_rtstruct(tmp_path / "RS.dcm", {"a": RING}, OBLIQUE))
    for number, contour in enumerate(dataset.ROIContourSequence[0].ContourSequence):
        contour.ContourImageSequence = [make_item(ReferencedSOPInstanceUID=f"1.{number}")]
    dataset.save_as(label)
    with pytest.raises(UserError, match="several phases"):
        load_cases([{"image": save(tmp_path / "a.nii", IMAGE, OBLIQUE), "label": label}])


def test_truncated_rtstruct_is_refused(tmp_path):
    label = save_rtstruct(tmp_path / "RS.dcm", {"a": RING[:3], "b": RING[3:]}, OBLIQUE)
    content, image = label.read_bytes(), save(tmp_path / "a.nii", IMAGE, OBLIQUE)
    for size in range(content.index(b"\x06\x30\x39\x00"), len(content), 61):
        label.write_bytes(content[:size])
        with pytest.raises(UserError, match="truncated"):
            load_cases([{"image": image, "label": label}], {"1": "a", "2": "b"})


@pytest.mark.parametrize("name", ["series", "enhanced.dcm"])
def test_output_refers_to_its_slices_and_keeps_every_voxel(tmp_path, name):
    sheared = OBLIQUE + np.outer(OBLIQUE[:, 1], [0, 0, 0.4, 0])
    image, names = WRITERS[name](tmp_path / name, IMAGE, sheared), {2: "Größe", 300: "b", 301: "c"}
    mask = np.random.default_rng(0).choice([0, 2, 300], SHAPE, p=[0.2, 0.7, 0.1])
    write_rtstruct(path := tmp_path / "a_seg.rtstruct.dcm", mask, image, names)
    [case], labels = load_cases([{"image": image, "label": path}])
    assert np.array_equal(case["label"], mask)
    assert list(labels.values())[1:] == list(names.values())
    dataset, polygons = pydicom.dcmread(path), [[] for _ in range(SHAPE[2])]
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        points = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3))
        indices = nibabel.affines.apply_affine(np.linalg.inv(LPS @ sheared), points)
        [source] = contour.ContourImageSequence
        is_enhanced, number = name != "series", int(source.ReferencedSOPInstanceUID[-1])
        index = SHAPE[2] - source.ReferencedFrameNumber if is_enhanced else number - 1
        assert indices[:, 2] == pytest.approx(index, abs=1e-4)
        polygons[index].append(indices[:, :2])
    assert np.array_equal(np.stack(list(map(fill_with_matplotlib, polygons)), -1), mask == 2)
    assert [case["id"] for case in find_images(tmp_path, None)] == [name]
    assert is_hybridseg_mask(path, verify_checksum=True)
    del dataset.ROIContourSequence[0].ContourSequence[0]
    dataset.save_as(path)
    assert not is_hybridseg_mask(path, verify_checksum=True)


def test_output_copies_no_source_tag_that_a_seg_lacks(tmp_path):
    datasets = make_slices(IMAGE, OBLIQUE)
    private_tags = ("PatientID", "InstitutionName", "OperatorsName", "SeriesDescription")
    for dataset in datasets:
        dataset.update({tag: f"secret{tag}" for tag in (*private_tags, "OtherPatientNames")})
    series, secrets = save_series(tmp_path / "s", datasets), []
    for write in (write_rtstruct, write_seg):
        write(path := tmp_path / "a.dcm", EXPECTED.astype("u1"), series, {1: "a"})
        secrets.append({e.keyword for e in pydicom.dcmread(path).iterall() if "secret" in str(e)})
    assert {"PatientID"} == secrets[0] <= secrets[1]


def test_names_decide_between_series_that_share_a_uid(tmp_path):
    for name in ("images/a", "images/b", "labels/b"):
        save_series(tmp_path / name, make_slices(IMAGE, OBLIQUE))
    label = save_rtstruct(tmp_path / "labels/a.dcm", {"a": RING}, OBLIQUE)
    cases = LabeledDataset(tmp_path, image_kind=None).get_cases("train")
    assert [case["label"] for case in cases] == [label, tmp_path / "labels/b"]


def test_export_is_paired_by_uid_whatever_the_names(tmp_path):
    pairs = {
        "p1/CT": "p1/RS.1.2.3.dcm",
        "p2": "p2/RS",
        "p3/study/2.0-Chest": "p3/other/300.0-Segmentation/1-1.dcm",
        "test/p4/ct000.dcm": "test/p4/RS.dcm",
    }
    for number, (image, label) in enumerate(pairs.items(), 1):
        directory = tmp_path / image.removesuffix("/ct000.dcm")
        save_series(directory, make_slices(IMAGE, OBLIQUE, str(number)), "ct{:03}.dcm")
        save_rtstruct(tmp_path / label, {"a": RING}, OBLIQUE, f"1.2.{number}")
    save_series(tmp_path / "p1/PET", make_slices(IMAGE, OBLIQUE, "8"))
    save_series(tmp_path / "test/p4", make_slices(IMAGE[:5], OBLIQUE, "9"), "pet{}.dcm")
    dataset = LabeledDataset(tmp_path, image_kind=None)
    cases = dataset.get_cases("train", "test")
    assert {case["id"]: case["label"] for case in cases} == {
        image: tmp_path / label for image, label in pairs.items()
    }
    assert [case["id"] for case in dataset.get_cases("test")] == ["test/p4/ct000.dcm"]
    assert all(np.array_equal(case["label"], EXPECTED) for case in load_cases(cases)[0])

    shutil.copy(tmp_path / "p2/RS", tmp_path / "p2/old.dcm")
    with pytest.raises(UserError, match=r"(?s)label_pattern.*p2 matches p2/RS and p2/old\.dcm"):
        LabeledDataset(tmp_path, image_kind=None)
