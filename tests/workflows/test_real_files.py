"""Whole commands on files as users bring them."""

import gzip
import json
import shutil

import highdicom
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from formats import (
    LPS,
    WRITERS,
    make_slices,
    reorient_volume,
    sample_at_voxels,
    save_itk,
    save_series,
)
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.io.masks import read_mask
from scans import LABELS, generate_abdomen, generate_heart, generate_scene, load, save
from support import (
    BUNDLE,
    WNET_3D,
    compute_dice,
    get_real_data,
    read_csv,
    read_json,
    run,
    train_wnet,
)
from ultrasound import make_dicom, save_dicom

IMAGE, LABEL, AFFINE = generate_scene(99)


@pytest.mark.parametrize(
    ("trained", "make"),
    [
        ("trained_3d", generate_scene),
        ("trained_cotr", generate_abdomen),
        pytest.param("trained_synapse", generate_abdomen, marks=pytest.mark.slow),
        ("trained_acdc", generate_heart),
    ],
)
def test_every_volume_format_gives_reference_mask(trained, make, request, tmp_path):
    image, label, affine = make(99)
    image, directory = image.clip(-1024), tmp_path / "in"
    for name, write in WRITERS.items():
        write(directory / "a" / name, image, affine)
    save_series(directory / "gap", make_slices(image, affine)[:2] + make_slices(image, affine)[3:])
    with pytest.raises(UserError, match=r"no mask:\n.*gap: has missing or uneven slices.*$"):
        run("inference", request.getfixturevalue(trained), directory, out := tmp_path / "out")
    masks = {row["image"]: out / row["mask"] for row in read_csv(out / "measurements.csv")}
    assert masks.keys() == {f"a/{name}" for name in WRITERS}
    assert masks["a/export.1"] == out / "a/export.1_seg.nii.gz"
    clean = load(masks["a/plain.nii"])
    assert compute_dice(clean, label) > 0.6
    for path in masks.values():
        mask = sample_at_voxels(load(path), nibabel.load(path).affine, image.shape, affine)
        assert np.array_equal(mask, clean), path
    assert not any(b"Private" in path.read_bytes() for path in out.rglob("*.*") if path.is_file())


@settings(max_examples=15)
@given(
    st.sampled_from(["plain.nii", "packed.nrrd", "series"]),
    st.tuples(*[st.floats(1.2, 3.2)] * 3),
    st.tuples(*[st.floats(36, 50)] * 3),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_structures_are_aligned_on_any_grid(
    trained_3d, tmp_path_factory, name, spacing, lengths, order, flips
):
    directory, shape = tmp_path_factory.mktemp("grid"), np.divide(lengths, spacing).astype(int)
    image, label, affine = generate_scene(7, tuple(shape), spacing)
    path = WRITERS[name](directory / name, *reorient_volume(image, affine, order, flips))
    (written,) = run("inference", trained_3d, path, directory / "out").glob("*_seg.nii.gz")
    mask = sample_at_voxels(load(written), nibabel.load(written).affine, shape, affine)
    assert min(compute_dice(mask == i, label == i) for i in (2, 300)) > 0.7


@pytest.mark.parametrize(
    ("model", "data"),
    [("trained", "phantoms"), ("trained_2d", "lesions"), ("trained_thyroid", "ddti")],
)
def test_every_2d_format_and_loop_frame_gives_reference_mask(model, data, request, tmp_path):
    source = min(p for p in request.getfixturevalue(data).rglob("*.*g") if p.is_file())
    image, directory = Image.open(source).convert("RGB"), tmp_path / "in"
    rgb, rotated_exif = np.array(image), Image.Exif()
    rotated_exif[0x0112] = 6
    save_dicom(directory / "1.2.3", make_dicom(rgb, "RGB"))
    save_dicom(directory / "loop.dcm", make_dicom(np.stack([rgb] * 3), "RGB"))
    image.save(directory / "clean.png")
    image.save(directory / "a.webp", lossless=True)
    image.rotate(90, expand=True).save(directory / "b.TIF", exif=rotated_exif)
    image.save(directory / "c.ppm")
    (directory / "d.ppm.gz").write_bytes(gzip.compress((directory / "c.ppm").read_bytes()))
    (directory / "e.png").write_bytes(imagecodecs.png_encode(rgb.astype("u2") * 16))
    out = run("inference", request.getfixturevalue(model), directory, tmp_path / "out")
    clean = read_mask(out / "clean_seg.png")[0]
    stills = [read_mask(out / f"{name}_seg.png")[0] for name in ("1.2.3", *"abcde")]
    for mask in (*stills, *np.moveaxis(load(out / "loop_seg.nii.gz"), -1, 0)):
        assert compute_dice(mask, clean) > 0.99


@pytest.mark.parametrize("name", ["series", "export.1", "enhanced.dcm"])
def test_dicom_seg_refers_to_its_slices_and_reads_back(trained_3d, tmp_path, name):
    image, affine = reorient_volume(IMAGE, AFFINE, (0, 1, 2), (-1, -1, -1))
    path = WRITERS[name](tmp_path / name, image, affine)
    (plain,) = run("inference", trained_3d, path, tmp_path / "out").glob("*.nii.gz")
    (written,) = run(
        "inference", trained_3d, path, tmp_path / "out", output_format="dicom_seg"
    ).glob("*_seg.dcm")
    seg, mask = highdicom.seg.segread(written), load(plain)
    assert [s.SegmentLabel for s in seg.SegmentSequence] == list(LABELS.values())[1:]
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == ("1.3", "1.4")
    if name == "enhanced.dcm":
        numbers = range(len(image.T), 0, -1)
        actual = seg.get_pixels_by_source_frame(
            "1.2.1.14", list(numbers), combine_segments=True, assert_missing_frames_are_empty=True
        )
    else:
        sources = [dataset.SOPInstanceUID for dataset in make_slices(image, affine)]
        actual = seg.get_pixels_by_source_instance(sources, combine_segments=True)
    expected = sample_at_voxels(mask, nibabel.load(plain).affine, image.shape, affine)
    assert set(np.unique(expected)) == {0, 2, 300}
    assert np.array_equal(np.array([0, 2, 300])[actual.T], expected)
    volume = seg.get_volume(combine_segments=True)
    in_space = sample_at_voxels(expected, affine, volume.shape, LPS @ volume.affine)
    assert np.array_equal(np.array([0, 2, 300])[volume.array], in_space)


def test_real_anonymized_series_gets_a_seg(trained_cotr, tmp_path):
    out = run(
        "inference",
        trained_cotr,
        get_real_data("dicom/ct_series"),
        tmp_path,
        refuse_unfamiliar=False,
        output_format="dicom_seg",
    )
    assert len(highdicom.seg.segread(out / "ct_series_seg.dcm").get_source_image_uids()) == 20
    assert "no StudyInstanceUID" in (out / "report.html").read_text()


def test_dicom_seg_needs_a_series(trained_3d, scans, tmp_path):
    with pytest.raises(UserError, match="is for DICOM series"):
        run("inference", trained_3d, scans / "imagesTr", tmp_path / "o", output_format="dicom_seg")
    assert not (tmp_path / "o").exists()


def test_series_train_and_are_scored_with_labels_of_any_format(trained_3d, tmp_path):
    data, subdirectories = tmp_path / "data", ["1.2.1", "1.2.2", "c/study/series", "d", "e"]
    labels = ["1.2.1.nii.gz", "1.2.2.seg.nrrd", "c.mha", "d", "e_mask.hdr"]
    writers = [save, save_itk, save_itk, WRITERS["series"], WRITERS["pair.hdr"]]
    for seed, (subdirectory, name, write) in enumerate(
        zip(subdirectories, labels, writers, strict=True), 50
    ):
        image, label, affine = generate_scene(seed)
        WRITERS["series"](data / "images" / subdirectory, image, affine)
        write(data / "labels" / name, *reorient_volume(label, affine, (1, 0, 2), (1, -1, 1)))
    split = read_json(train_wnet(WNET_3D, data, tmp_path / "run") / "split.json")
    assert {*split["train"], *split["validation"]} == {
        f"images/{subdirectory}" for subdirectory in subdirectories
    }

    direct = read_json(run("evaluation", trained_3d, data, tmp_path / "direct") / "metrics.json")
    assert (direct["cases"], direct["mean"]["dice"] > 0.8) == (5, True)
    masks = run("inference", trained_3d, data, tmp_path / "masks", output_format="dicom_seg")
    scores = run("evaluation", trained_3d, data, tmp_path / "stored", pred_dir=masks)
    assert read_json(scores / "metrics.json")["mean"] == direct["mean"]

    (data / "labels/1.2.1.nii.gz").unlink()
    seg = pydicom.dcmread(masks / "images/1.2.1_seg.dcm")
    for segment in seg.SegmentSequence:
        del segment.SegmentDescription  # As another program would number them.
    seg.save_as(data / "labels/1.2.1.dcm")
    named = {"Segment0_Name": "Right ball", "Segment0_LabelValue": "2"}
    save_itk(data / "labels/1.2.2.seg.nrrd", *generate_scene(51)[1:], **named)
    with pytest.raises(UserError, match=r"dcm: gives right ball id 1, and .*nrrd gives it 2"):
        train_wnet(WNET_3D, data, tmp_path / "other")
    with pytest.raises(UserError, match=r"1\.2\.1\.dcm: gives right ball id 1"):
        run("evaluation", trained_3d, data, tmp_path / "direct")


@pytest.mark.parametrize(
    ("image", "zoom", "refused", "message"),
    [
        (IMAGE, 8, True, "voxel spacing is 16 mm, and training had 2 mm"),
        (IMAGE, 0.1, True, "voxel spacing is 0.2 mm"),
        (generate_abdomen(0)[0], 1, True, "is a CT, and no training scan was"),
        (LABEL, 1, True, "as a mask has"),
        (IMAGE, 3, False, "voxel spacing is 6 mm"),
        (IMAGE, (1, 1, 3), False, "slice spacing is 9 mm"),
        (np.tile(IMAGE, (3, 3, 1)), 1, False, "field of view is 108 mm"),
        (np.exp(IMAGE / 20), 1, False, "intensities are spread unlike"),
    ],
)
def test_out_of_distribution_input_is_refused_or_flagged(
    trained_3d, tmp_path, image, zoom, refused, message
):
    path = save(tmp_path / "a.nii", image, AFFINE * [*np.broadcast_to(zoom, 3), 1])
    if refused:
        with pytest.raises(UserError, match=f"a.nii: .*{message}"):
            run("inference", trained_3d, path, tmp_path)
        assert not (tmp_path / "a_seg.nii.gz").exists()
    if zoom not in (0.1, 8):  # Those leave nothing to resample, or 512 times the voxels.
        run("inference", trained_3d, path, tmp_path, refuse_unfamiliar=not refused)
        assert message in read_csv(tmp_path / "measurements.csv")[0]["notes"]


def test_in_distribution_images_get_no_warning_and_gray_image_does(
    trained_3d, trained_2d, lesions, tmp_path
):
    path = save(tmp_path / "a.nii", 40.0 * IMAGE + 9, AFFINE)
    assert not read_csv(run("inference", trained_3d, path, tmp_path) / "measurements.csv")[0][
        "notes"
    ]
    Image.open(lesions / "images/lesion0.jpg").getchannel("G").save(path := tmp_path / "grey.png")
    assert (
        "It is grey" in (run("inference", trained_2d, path, tmp_path) / "report.html").read_text()
    )


BY_HAND = r"""// Edited on Windows
{
  "Labels": {"0": "background", " 02": "right ball", "300": "left block",},
  "url": "https://example.org/a,]", /* not a comment above */
  "training": [
    {"Image": ".\imagesTr\scan_00.nii.gz", "label": "labelsTr\new.nii.gz", "fold": 0.0},
    {"image": " imagestr/SCAN_01.nii.gz", "label": "labelsTr\\scan_01.nii.gz", "fold": "1"},
    {"image": "imagesTr/scan_01.nii.gz", "label": "labelsTr/scan_01.nii.gz", "fold": 1},
  ],
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_that_was_edited_on_windows_reads_as_a_clean_one(scan_copy, encoding):
    (scan_copy / "labelsTr/scan_00.nii.gz").rename(scan_copy / "labelsTr/new.nii.gz")
    entries = [
        {"image": f"imagesTr/scan_0{n}.nii.gz", "label": f"labelsTr/{label}.nii.gz", "fold": n}
        for n, label in enumerate(("new", "scan_01"))
    ]
    (path := scan_copy / "dataset.json").write_text(json.dumps({"training": entries}))
    clean = LabeledDataset(scan_copy, image_kind=None).get_cases("train")
    path.write_text(BY_HAND, encoding, newline="\r\n")
    edited = LabeledDataset(scan_copy, image_kind=None)
    assert (edited.get_cases("train"), edited.labels) == (clean, LABELS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"labels": {"1": "a", "1": "b"}}', '"1" has two values'),
        (b'{"labels": {"a": 1, "b": 1}}', "id 1 must have exactly one name"),
        ('{\n"labels": {"1": "Ösophagus"}}'.encode("cp1252"), "line 2 .* UTF-8"),
        ("{\u201clabels\u201d: {}}".encode(), "plain ones"),
        (b'// a\n{"labels": {"1": "a"\n"2": "b"}}', "line 3"),
    ],
)
def test_ambiguous_description_names_its_fault(scan_copy, content, cause):
    (scan_copy / "dataset.json").write_bytes(content)
    with pytest.raises(UserError, match=f"dataset.json: .*{cause}"):
        _ = LabeledDataset(scan_copy, image_kind=None).labels


def test_series_in_patient_directory_belong_to_that_patient(tmp_path):
    for name in (f"p{patient}/{series}" for patient in range(5) for series in ("early", "late")):
        WRITERS["series"](tmp_path / "images" / name, IMAGE[..., :2], AFFINE)
        save(tmp_path / f"labels/{name}.nii", LABEL[..., :2], AFFINE)
    cases = LabeledDataset(tmp_path, image_kind=None).get_cases("train")
    assert [case["patient"] for case in cases] == [f"p{n // 2}" for n in range(10)]


def test_2d_network_refuses_directory_of_slices(tmp_path):
    WRITERS["series"](tmp_path / "s", IMAGE, AFFINE)
    shutil.copy(tmp_path / "s/000.dcm", tmp_path / "IM1")
    with pytest.raises(UserError, match="holds no photos"):
        run("inference", BUNDLE, tmp_path, tmp_path / "out")
