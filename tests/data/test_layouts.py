from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.data.inputs import assign_mask_names, find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.scored_cases import list_cases_to_score
from hybridseg.data.splits import Split, split_by_patient
from hybridseg.errors import UserError
from hybridseg.inference.mask_manifest import MaskManifest
from hybridseg.io.images import write_mask

DRIVE = """
training/images/21_training.tif training/1st_manual/21_manual1.gif
training/mask/21_training_mask.gif
test/images/01_test.tif test/1st_manual/01_manual1.gif test/2nd_manual/01_manual2.gif
test/mask/01_test_mask.gif
"""


def create_files(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_label_names(cases):
    return {case["image"].name: case["label"].name for case in cases}


@pytest.mark.parametrize("wrapper", ["", "download/DRIVE"])
def test_drive_test_split_is_excluded_from_training(tmp_path, wrapper):
    create_files(tmp_path / wrapper, DRIVE)
    for fold in (0, "all"):
        split = Split(tmp_path, fold, paper_split=False)
        assert get_label_names(split.train + split.validation) == {
            "21_training.tif": "21_manual1.gif"
        }
    (case,) = LabeledDataset(tmp_path).get_cases("test")
    assert (case["label"].name, case["region"].name) == ("01_manual1.gif", "01_test_mask.gif")
    assert [c["image"].name for c in find_images(tmp_path)] == ["01_test.tif", "21_training.tif"]


@pytest.mark.parametrize(
    "directories", [("stare-images", "labels-ah", "labels-vk"), (".", ".", ".")]
)
def test_stare_uses_the_first_observer(tmp_path, directories):
    for number in ("im0001", "im0162"):
        create_files(
            tmp_path,
            "{}/N.ppm.gz {}/N.ah.ppm.gz {}/N.vk.ppm.gz".format(*directories).replace("N", number),
        )
    assert get_label_names(LabeledDataset(tmp_path).get_cases("train")) == {
        "im0001.ppm.gz": "im0001.ah.ppm.gz",
        "im0162.ppm.gz": "im0162.ah.ppm.gz",
    }
    assert list(get_label_names(LabeledDataset(tmp_path, paper_split=True).get_cases("test"))) == [
        "im0162.ppm.gz"
    ]


def test_cases_pair_by_name_not_by_order(tmp_path):
    create_files(tmp_path, "Images/case1.png Images/case10.JPG Images/._case1.png")
    create_files(tmp_path, "masks/case10_mask.png masks/Case1_mask.png")
    actual = get_label_names(LabeledDataset(tmp_path).get_cases("train"))
    assert actual == {"case1.png": "Case1_mask.png", "case10.JPG": "case10_mask.png"}


@pytest.mark.parametrize("template", ["{part}/{kind}/1.png", "{kind}/{part}/1.png"])
def test_declared_splits_are_used(tmp_path, template):
    for part in ("train", "val", "test"):
        create_files(
            tmp_path, " ".join(template.format(part=part, kind=k) for k in ("images", "labels"))
        )
    split = Split(tmp_path, 0, paper_split=False)
    for cases, part in ((split.train, "train"), (split.validation, "val")):
        assert [case["label"] for case in cases] == [
            tmp_path / template.format(part=part, kind="labels")
        ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/a.png images/b.png images/c.png labels/a.png", r"(?s)no label.*b\.png.*c\.png"),
        ("images/a.png labels/a.png labels/a.gif", r"a\.gif and labels/a\.png"),
        ("images/a.png images/a.jpg labels/a.png", r"a\.jpg and images/a\.png"),
        ("photos/a.png", "known layout"),
    ],
)
def test_ambiguous_directories_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        list_cases_to_score(LabeledDataset(create_files(tmp_path, names)))


def test_both_eyes_belong_to_one_patient(tmp_path):
    for name in ("10_left", "10_right", "Image_01L", "Image_01R", "girl", "gir"):
        create_files(tmp_path, f"images/{name}.png labels/{name}.png")
    assert len({case["patient"] for case in LabeledDataset(tmp_path).get_cases("train")}) == 4


@given(st.lists(st.integers(0, 30), min_size=5, unique=True), st.integers(1, 3))
def test_folds_partition_the_patients(patients, visits):
    cases = [{"patient": str(patient), "visit": n} for patient in patients for n in range(visits)]
    held_out = []
    for fold in range(5):
        train, validation = split_by_patient(cases, fold)
        assert len(train) + len(validation) == len(cases)
        assert not {c["patient"] for c in train} & {c["patient"] for c in validation}
        assert validation == split_by_patient(cases[::-1], fold)[1][::-1]
        held_out += validation
    assert sorted(map(str, held_out)) == sorted(map(str, cases))


def test_mask_names_are_unique_and_avoid_foreign_files(tmp_path):
    create_files(tmp_path, "drawn_seg.png")
    write_mask(tmp_path / "again_seg.png", np.ones((2, 2), np.uint8))
    expected = {
        "a/x.png": "a/x_seg.png",
        "b/x.ppm.gz": "b/x_seg.png",
        "twin.png": "twin_png_seg.png",
        "twin.bmp": "twin_bmp_seg.png",
        "TWIN.png": "TWIN_png_2_seg.png",
        "1.2.840.1.png": "1.2.840.1_seg.png",
        "drawn.png": "drawn_png_seg.png",
        "again.png": "again_seg.png",
    }
    can_write = partial(MaskManifest(tmp_path, "", []).can_write, case={})
    names = assign_mask_names(list(map(Path, expected)), [".png"] * 8, [can_write] * 8)
    assert names == list(map(Path, expected.values()))


def test_training_on_a_test_part_is_refused(tmp_path):
    with pytest.raises(UserError, match="is a test part"):
        _ = Split(create_files(tmp_path, DRIVE) / "test", 0, paper_split=False).train


def test_unused_files_are_logged(tmp_path, caplog):
    unused = "eval/images/b.png train/images/c.heic train/labels/d.png"
    create_files(tmp_path, f"train/images/a.png train/labels/a.png {unused}")
    LabeledDataset(tmp_path).warn_of_unused_files()
    assert all(name in caplog.text for name in unused.split())
    assert "a.png" not in caplog.text
