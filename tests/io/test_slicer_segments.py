import json

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from formats import get_itk_affine, save_itk
from hybridseg.data.inputs import find_images
from hybridseg.data.segment_names import SegmentNames
from hybridseg.errors import UserError
from hybridseg.inference.mask_formats import write_case_mask
from hybridseg.io.images import is_hybridseg_mask
from hybridseg.io.masks import get_class_color
from hybridseg.io.slicer_segments import write_segmentation
from hybridseg.monai_label.submissions import Submission
from hybridseg.transforms.load import LoadCased
from scans import generate_scene, save
from segment_files import OBLIQUE, load_cases, save_segmentation

IMAGE, LABEL, _ = generate_scene(0)
LIVER, CYST, SPLEEN = np.zeros((3, *IMAGE.shape), bool)
LIVER[2:12, 2:12, 2:9], CYST[4:7, 5:8, 3:6], SPLEEN[14:, 3:9, 5:] = True, True, True
EXPECTED = np.select([CYST, LIVER, SPLEEN], [2, 1, 3])
LABELS = {"0": "background", "1": "liver", "2": "cyst", "3": "spleen"}


def create_cases(directory, *files):
    image = save(directory / "image.nii", IMAGE, OBLIQUE)
    return [
        {"image": image, "label": save_segmentation(directory / f"{n}.seg.nrrd", segments, OBLIQUE)}
        for n, segments in enumerate(files)
    ]


@pytest.mark.parametrize("declared", [None, LABELS])
def test_layers_and_drawing_order_do_not_change_the_label(tmp_path, declared):
    cases = create_cases(
        tmp_path,
        [("liver", 0, 1, LIVER & ~CYST), ("cyst", 0, 2, CYST), ("spleen", 0, 3, SPLEEN)],
        [("Cysts", 0, 1, CYST), ("spleen", 0, 2, SPLEEN), ("Liver", 1, 1, LIVER)],
        [("spleen", 0, 7, SPLEEN), ("liver", 0, 2, LIVER), ("cyst", 1, 1, CYST)],
    )
    loaded, labels = load_cases(cases, declared)
    ids = {name.casefold().rstrip("s"): int(key) for key, name in labels.items()}
    assert len(labels) == 4
    assert labels == declared or not declared
    for case in loaded:
        assert np.array_equal(case["label"], np.array([*map(ids.get, LABELS.values())])[EXPECTED])
    assert [len(case["notes"]) for case in loaded] == [0, 1, 1]


def test_undeclared_segment_is_skipped_and_hides_no_class(tmp_path):
    cases = create_cases(tmp_path, [("cyst", 0, 1, CYST), ("liver", 1, 1, LIVER)])
    [case], _ = load_cases(cases, {"0": "background", "5": "liver"})
    assert np.array_equal(case["label"], 5 * LIVER)
    assert case["notes"] == ["These segments are no class, and were skipped: cyst."]


def test_possible_misspelling_is_refused_until_it_has_an_alias(tmp_path):
    cases = create_cases(tmp_path, [("Milz", 0, 1, SPLEEN), ("liver", 0, 2, LIVER)])
    with pytest.raises(UserError, match=r"0\.seg\.nrrd: segment Milz.*cyst, spleen.*segment_names"):
        load_cases(cases, LABELS)
    (description := tmp_path / "dataset.json").write_text('{"segment_names": {"mil*": "spleen"}}')
    for declared in (LABELS, None):
        [case], labels = load_cases(cases, declared, description)
        assert labels[str(case["label"][SPLEEN].min())] == "spleen"


def test_second_raters_segment_is_refused_unless_a_rule_is_set(tmp_path):
    other = LIVER.copy()
    other[2, 2] = False
    cases = create_cases(tmp_path, [("first", 0, 1, other), ("second", 1, 2, LIVER)])
    with pytest.raises(UserError, match=r"only 1% of second remains.*segment_overlap"):
        load_cases(cases)
    for rule, expected in (("smaller", 2 * LIVER - other), ("higher_id", 2 * LIVER)):
        (description := tmp_path / "dataset.json").write_text(json.dumps({"segment_overlap": rule}))
        assert np.array_equal(load_cases(cases, None, description)[0][0]["label"], expected)


@pytest.mark.parametrize(
    ("files", "classes", "expected"),
    [
        ([{"Segment_1": 1, "Segment_2": 2}], ["a", "b"], {"Segment_1": 1, "Segment_2": 2}),
        ([{"GTV": 7}], ["foreground"], {"GTV": 1}),
        ([{"CD4-": 1, "CD4+": 2}], ["CD4+", "CD4-"], {"CD4+": 1, "CD4-": 2}),
        ([{"BODY": 1, "GTV": 2}, {"BODY": 1}], ["gtv"], {"GTV": 1}),
        ([{"b": 1}, {"Segment_1": 1}], ["a", "b"], "Segment_1 is named after no class"),
        ([{"a": 1, "b": 2}, {"b": 1, "a": 2}], ["class_1", "class_2"], "different classes"),
        ([{"spleen": 1}], ["liver"], "no segment for liver"),
    ],
)
def test_segment_numbers_count_only_where_names_say_nothing(files, classes, expected):
    names = SegmentNames({f"{n}": segments for n, segments in enumerate(files)}, {})
    labels = {str(n): name for n, name in enumerate(["background", *classes])}
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            names.match_labels(labels)
    else:
        assert names.match_labels(labels) == expected


def test_monai_label_submission_goes_by_the_names_in_its_file(tmp_path):
    segments = [("spleen", 0, 1, SPLEEN), ("Cyst", 0, 2, CYST), ("liver", 1, 1, LIVER)]
    [case] = create_cases(tmp_path, segments)
    submission = Submission.from_files("a", case["image"], case["label"], {})
    loaded = LoadCased(None)({"image": case["image"]})
    assert np.array_equal(submission.load_label(loaded, LABELS), EXPECTED)


def test_value_without_a_segment_is_refused(tmp_path):
    [case] = create_cases(tmp_path, [("liver", 0, 1, LIVER)])
    fields = {"Segment0_Name": "liver", "Segment0_LabelValue": "1"}
    save_itk(case["label"], EXPECTED.astype("u1"), OBLIQUE, **fields)
    with pytest.raises(UserError, match="holds the value 2, which no segment"):
        load_cases([case])


def test_output_has_names_colors_and_geometry_and_is_no_input(tmp_path):
    names, image = {2: "Niere\\links: groß", 300: "b", 301: "absent"}, tmp_path / "a.nii"
    write_segmentation(path := tmp_path / "a_seg.seg.nrrd", LABEL, OBLIQUE, names)
    stored = SimpleITK.ReadImage(path)
    assert np.array_equal(SimpleITK.GetArrayFromImage(stored).T, LABEL)
    assert get_itk_affine(stored) == pytest.approx(OBLIQUE)
    assert [stored.GetMetaData(f"Segment{n}_Name") for n in range(3)] == list(names.values())
    color = np.array(stored.GetMetaData("Segment1_Color").split(), float)
    assert tuple(np.rint(255 * color)) == get_class_color(300)
    [case], labels = load_cases([{"image": save(image, IMAGE, OBLIQUE), "label": path}])
    assert np.array_equal(case["label"], LABEL)
    assert list(labels.values())[1:] == list(names.values())
    assert [case["id"] for case in find_images(tmp_path, None)] == ["a.nii"]
    assert is_hybridseg_mask(path, verify_checksum=True)
    stored[0, 0, 0] = 2
    SimpleITK.WriteImage(stored, path)
    assert not is_hybridseg_mask(path, verify_checksum=True)


def test_2d_image_round_trips_with_the_spacing_that_itk_reads(tmp_path):
    Image.new("L", IMAGE.shape[:2]).save(image := tmp_path / "a.tif", dpi=(254, 127))
    case = LoadCased()({"image": image}) | {"pred": EXPECTED[..., 5]}
    write_case_mask(path := tmp_path / "a.seg.nrrd", case, {1: "a", 2: "b", 3: "c"}, "seg_nrrd")
    assert SimpleITK.ReadImage(path).GetSpacing() == pytest.approx((0.1, 0.2, 1))
    [case], _ = load_cases([{"image": image, "label": path}])
    assert np.array_equal(case["label"], EXPECTED[..., 5])
