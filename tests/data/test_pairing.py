"""Directory and file names that pair, and those that are refused."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.matching import ImageIndex
from hybridseg.data.naming import get_split
from hybridseg.data.predictions import find_predictions
from hybridseg.errors import UserError
from hybridseg.io.images import write_mask


def create_files(root, names, **description):
    """Create the ``;``-separated files, each with its own name as content."""
    for name in names.split(";"):
        (path := root / name.strip()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    if description:
        (root / "dataset.json").write_text(json.dumps(description))
    return root


def list_labels(root, *splits):
    """Return the labels of each image, all as paths relative to ``root``."""
    return {
        case["image"].relative_to(root).as_posix(): [
            label.relative_to(root).as_posix()
            for label in filter(None, [case.get("label"), *case.get("extra_labels", ())])
        ]
        for case in LabeledDataset(root, image_kind=None).get_cases(*splits or ["train"])
    }


def write_inference_output(output_directory, name):
    (output_directory / ".hybridseg").mkdir(parents=True, exist_ok=True)
    write_mask(output_directory / name, np.ones((2, 2), np.uint8))


@pytest.mark.parametrize("case_count", [1, 12])
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/aN.png", "labels/aN_labels.png"),
        ("images/pN.png", "labels/mask_pN.png"),
        ("images/aN.png", "masks/aNmask.png"),
        ("images/aN.png", "masks/gt-aN.png"),
        ("images/aN.png", "masks/aN Ground Truth.png"),
        ("images/aN.png", "masks/aN.png.png"),
        ("images/aN.png", "masks/aN_mask_1.png"),
        ("images/N.png", "masks/N_mask.png"),
        ("images/aN_ct.nii.gz", "labels/aN_seg.nii.gz"),
        ("images/aN_ct.nii.gz", "labels/aN_liver.nii.gz"),
        ("images/aN.nii.gz", "labels/aN.seg.nrrd"),
        ("images/ct_N.nii.gz", "labels/mask_ct_N.nii.gz"),
        ("images/case_img_N.png", "labels/case_mask_N.png"),
        ("images/frame_N.png", "labels/mask_N.png"),
        ("images/N_sat.jpg", "labels/N_mask.png"),
        ("images/sub-N_T1w.nii", "labels/sub-N_dseg.nii"),
        ("images/sub-N_T1w.nii", "labels/sub-N_T1w_label-lesion_mask.nii"),
        ("images/pN/image.nii.gz", "labels/pN/label.nii.gz"),
        ("images/pN/ct.nii.gz", "labels/pN.nii.gz"),
        ("images/pN.nii.gz", "labels/pN/pN_seg.nii.gz"),
        ("images/pN/1.png", "masks/pN_mask/1.png"),
        ("images/Mu\u0308llerN.png", "labels/M\u00fcllerN.png"),
        ("images/Jose\u0301N/1.png", "labels/Jos\u00e9N/1.png"),
        ("images/aN.png", "mask/aN.png"),
        ("image/aN.png", "label/aN.png"),
        ("img/aN.png", "gt/aN.png"),
        ("imgs/aN.png", "ground_truth/aN.png"),
        ("Original/N.tif", "Ground Truth/N.tif"),
        ("images/training/aN.png", "annotations/training/aN.png"),
        ("img_dir/train/aN.png", "ann_dir/train/aN.png"),
        ("JPEGImages/aN.jpg", "SegmentationClass/aN.png"),
        ("CXR_png/aN.png", "Lung Masks/aN_mask.png"),
        ("Train_Images/aN.png", "training-gt/aN.png"),
        ("train/aN.tif", "train_masks/aN_mask.gif"),
        ("frames/clip/N.png", "masks/clip/N.png"),
        ("images/train/aN.png", "labels/aN.png"),
        ("images/img_00N.png", "labels/mask_N.png"),
        ("sub-N/anat/sub-N_T1w.nii", "derivatives/labels/sub-N/anat/sub-N_T1w_seg.nii"),
        ("ct/aN.nii", "seg/aN.nii"),
        ("aN.png", "masks/aN.png"),
        ("aN.png", "aN_mask.png"),
        ("images/aN.png", "images/aN_mask.png"),
        ("seg_study_N.png", "seg_study_N_mask.png"),
        ("volume-N.nii", "segmentation-N.nii"),
        ("training_set/N_HC.png", "training_set/N_HC_Annotation.png"),
        ("case_N/imaging.nii.gz", "case_N/segmentation.nii.gz"),
        ("CT_N/image.nii.gz", "CT_N/mask.nii.gz"),
        ("pN/pN_flair.nii", "pN/pN_seg.nii"),
        ("sN/ct.nii.gz", "sN/segmentations/liver.nii.gz"),
        ("pN/t1/images/1.png", "pN/t1/masks/1.png"),
        ("pN/images/1.png", "pN/masks/1.png"),
        ("benign/benign (N).png", "benign/benign (N)_mask.png"),
        ("Image_NL.jpg", "Image_NL_1stHO.png"),
    ],
)
def test_usual_names_pair(tmp_path, image, label, case_count):
    numbers = [str(number) for number in range(1, case_count + 1)]
    expected = {image.replace("N", n): [label.replace("N", n)] for n in numbers}
    create_files(tmp_path, ";".join([*expected, *(labels[0] for labels in expected.values())]))
    assert list_labels(tmp_path) == expected
    kind = "volume" if ".nii" in image else "photo"
    assert {case["id"] for case in find_images(tmp_path, kind)} == expected.keys()


@pytest.mark.parametrize(
    "names",
    [
        "images/a.png; labels/a.png; images/b.png; labels/b_left.png",
        "images/a.png; labels/a.png; images/b.png; labels/b_pred.png",
        "images/1_left.png; labels/1_right.png",
        "images/a_ct.png; labels/a_ct.png; images/b_ct.png; labels/b_mr_seg.png",
        "images/a.png; labels/a.png; images/b/1.png; labels/c/1.png",
        "images/a.png; labels/a.png; images/b_0000.png; labels/b_0005.png",
    ],
)
def test_label_of_another_image_is_not_used(tmp_path, caplog, names):
    *_, image, orphan = names.split("; ")
    assert list_labels(create_files(tmp_path, names))[image] == []
    LabeledDataset(tmp_path).warn_of_unused_files()
    assert orphan in caplog.text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("masks/a.png", "masks/a_1.png"),
        ("masks/a.png", "masks/a_seg.png"),
        ("masks/a.png", "masks/a (1).png"),
        ("masks/a.png", "masks/Copy of a.png"),
        ("masks/a_mask.png", "masks/a_mask2.png"),
        ("masks/a_mask.png", "masks/a_lesion2_mask.png"),
        ("masks/a_mask_1.png", "masks/a_mask_2.png"),
        ("masks/a_rater1.png", "masks/a_rater2.png"),
        ("masks/mask_a.png", "masks/mask_a_2.png"),
        ("masks/a/1.png", "masks/a/2.png"),
        ("masks_rater1/a.png", "masks_rater2/a.png"),
        ("gt/a.png", "masks/a.png"),
    ],
)
def test_second_mask_is_refused_selected_or_merged(tmp_path, first, second):
    create_files(tmp_path, f"images/a.png; {first}; {second}")
    with pytest.raises(UserError, match=r"label_pattern.*merge_labels") as error:
        LabeledDataset(tmp_path)
    assert first in str(error.value)
    assert second in str(error.value)
    create_files(tmp_path, second, label_pattern=second)
    assert list_labels(tmp_path) == {"images/a.png": [second]}
    create_files(tmp_path, second, merge_labels=True)
    assert set(list_labels(tmp_path)["images/a.png"]) == {first, second}


def test_busi_lesion_masks_belong_to_their_image(tmp_path):
    expected = {
        "benign/benign (1).png": ["benign/benign (1)_mask.png", "benign/benign (1)_mask_1.png"],
        "benign/benign (11).png": ["benign/benign (11)_mask.png"],
        "normal/normal (1).png": ["normal/normal (1)_mask.png"],
    }
    for image, labels in expected.items():
        create_files(tmp_path, ";".join([image, *labels]))
    assert list_labels(tmp_path) == expected


def test_image_with_numbered_name_keeps_its_mask(tmp_path):
    create_files(tmp_path, "images/a.png; images/a_1.png; masks/a_mask.png; masks/a_1_mask.png")
    assert list_labels(tmp_path) == {
        "images/a.png": ["masks/a_mask.png"],
        "images/a_1.png": ["masks/a_1_mask.png"],
    }


def test_previews_and_secondary_directories_are_listed_but_unused(tmp_path, caplog):
    unused = (
        "labels/a_overlay.png; labels/a_pred.png; masks/a.png; predictions/a.png; "
        "images_small/a.png; backup/images/a.png; figure.png"
    )
    create_files(tmp_path, f"images/a.png; labels/a.png; backup/labels/a.png; {unused}")
    assert list_labels(tmp_path) == {"images/a.png": ["labels/a.png"]}
    LabeledDataset(tmp_path).warn_of_unused_files()
    assert [name for name in unused.split("; ") if name not in caplog.text] == []


@pytest.mark.parametrize("options", [{"label_pattern": 1}, {"merge_labels": "yes"}])
def test_invalid_pairing_option_is_refused(tmp_path, options):
    with pytest.raises(UserError, match=f"{min(options)} must be"):
        LabeledDataset(create_files(tmp_path, "images/a.png; labels/a.png", **options))


def test_images_that_share_a_mask_are_refused(tmp_path):
    create_files(tmp_path, "p1/p1_t1.nii; p1/p1_scan.nii; p1/p1_seg.nii")
    with pytest.raises(UserError, match=r"(?s)channels.*p1_scan.nii and p1_t1.nii"):
        LabeledDataset(tmp_path, image_kind=None)


def test_separate_data_sets_are_not_mixed(tmp_path):
    names = [f"{a}/{b}/{n}.png" for a in ("liver", "spleen") for b in ("img", "gt") for n in "12"]
    with pytest.raises(UserError, match=r"several data sets.*\s+liver\s+spleen"):
        LabeledDataset(create_files(tmp_path, ";".join(names)))
    assert len(find_images(tmp_path)) == 4


@pytest.mark.parametrize("wrapper", ["set", "my_test", "training_data", "Kvasir-SEG"])
@pytest.mark.parametrize("other_files", ["README.md", "run/docs/curves.png; out/a_seg.png"])
def test_wrapper_directory_is_not_part_of_case_ids(tmp_path, wrapper, other_files):
    create_files(tmp_path, f"{wrapper}/images/a.png; {wrapper}/labels/a.png; {other_files}")
    assert [case["id"] for case in LabeledDataset(tmp_path).get_cases("train")] == ["images/a.png"]


def test_subdirectory_with_a_role_word_keeps_its_labels(tmp_path):
    create_files(tmp_path, "images/a.png; images/raw/a.png; labels/a.png; labels/raw/a.png")
    assert list_labels(tmp_path) == {
        "images/a.png": ["labels/a.png"],
        "images/raw/a.png": ["labels/raw/a.png"],
    }


def test_inference_keeps_an_image_that_is_named_like_a_mask(tmp_path):
    create_files(tmp_path, "1.png; 2.png; 3.png; target_1.png")
    assert len(find_images(tmp_path)) == 4


def test_run_inside_the_input_is_not_segmented(tmp_path):
    create_files(tmp_path, "a.png; run/configs/metadata.json; run/docs/curves.png; docs/b.png")
    assert [case["id"] for case in find_images(tmp_path)] == ["a.png", "docs/b.png"]


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "Test_Set TestDataset testset testA test2 holdout held-out external_test eval"),
        ("validation", "Val valset val2017 Validation_Data valid valid_set dev imagesVa"),
        ("train", "Training train_val trainval TrainDataset imagesTr"),
        (None, "latest contest testis test_retest train_test_split valve interval Dev_Patel va"),
    ],
)
def test_split_spellings(split, names):
    assert {name: get_split(name) for name in names.split()} == dict.fromkeys(names.split(), split)


@pytest.mark.parametrize(
    "template",
    [
        "{split}/{role}/1.png",
        "{role}/site/2024/{split}/1.png",
        "site_a/{split}/{role}/1.png",
        "{split}/p1/{role}/1.png",
        "{split}/p1/{role}.png",
        "{split}_{role}/1.png",
        "{role}/{split}_1.png",
    ],
)
def test_splits_are_recognized_at_any_depth(tmp_path, template):
    spellings = {"train": "Training", "validation": "val_set", "test": "Hold-Out"}
    for spelling in spellings.values():
        for role in ("images", "masks"):
            create_files(tmp_path, template.format(split=spelling, role=role))
    for split, spelling in spellings.items():
        image, label = (template.format(split=spelling, role=role) for role in ("images", "masks"))
        assert list_labels(tmp_path, split) == {image: [label]}


def test_nested_test_split_beside_a_training_split_is_used(tmp_path):
    for directory in ("train", "external/site/test", "backup/train", "backup/test"):
        create_files(tmp_path / directory, "images/a.png; masks/a.png")
    assert list(list_labels(tmp_path, "train", "test")) == [
        "external/site/test/images/a.png",
        "train/images/a.png",
    ]


def test_test_image_does_not_get_the_label_of_a_training_image(tmp_path):
    create_files(tmp_path, "images/1.png; labels/1.png; images/test/1.png")
    assert list_labels(tmp_path, "train", "test") == {
        "images/1.png": ["labels/1.png"],
        "images/test/1.png": [],
    }


def test_known_layout_accepts_other_split_spellings(tmp_path):
    for directory in ("train/patient1/patient1", "Test Set/patient2/patient2"):
        create_files(
            tmp_path, ";".join(f"{directory}_{n}.nii" for n in ("frame1", "frame1_gt", "4d"))
        )
    assert list(list_labels(tmp_path, "test")) == ["Test Set/patient2/patient2_frame1.nii"]


def test_directory_below_a_test_split_is_a_test_part(tmp_path):
    for directory in ("TrainDataset", "TestDataset/site", "test_retest"):
        create_files(tmp_path / directory, "images/a.png; masks/a.png")
        assert LabeledDataset(tmp_path / directory).is_test_part == ("site" in directory)


@pytest.mark.parametrize("output_directory", ["masks", "labels", "images", "."])
def test_inference_output_does_not_replace_labels(tmp_path, output_directory):
    create_files(tmp_path, "images/a.png; masks/a.png; images/b.png; masks/b_seg.png")
    for name in ("a_seg.png", "a_seg_uncertainty.png", "b_png_seg.png", "b_seg.stale-1.png"):
        write_inference_output(tmp_path / output_directory, name)
    assert list_labels(tmp_path) == {
        "images/a.png": ["masks/a.png"],
        "images/b.png": ["masks/b_seg.png"],
    }


@pytest.mark.parametrize("names", ["images/a.png", "images/a.png; images/b.png; masks/b.png"])
def test_inference_output_is_a_label_only_on_request(tmp_path, names):
    write_inference_output(create_files(tmp_path, names) / "masks", "a_seg.png")
    with pytest.raises(UserError, match=r"(?s)unedited predictions.*label_pattern.*a_seg\.png"):
        LabeledDataset(tmp_path)
    create_files(tmp_path, names, label_pattern="*")
    assert list_labels(tmp_path)["images/a.png"] == ["masks/a_seg.png"]


def find_prediction_names(root, names, pred_dir="pred"):
    create_files(root, "images/a.png; labels/a.png; images/b.png; labels/b.png")
    create_files(root / pred_dir, names)
    cases = LabeledDataset(root).get_cases("train")
    masks = find_predictions(root / pred_dir, cases, lambda mask, case: False)
    return [mask.as_posix() for mask in masks.values()]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.png; a_gt.png; b_gt.png", ["a.png"]),
        ("a_seg.png; a_label.png; a_overlay.png; a_seg_uncertainty.png", ["a_seg.png"]),
        ("a_pred.png; a_mask.png; a.png; b_mask.png", ["a_pred.png"]),
        ("gt/a.png; unet/a.png", ["unet/a.png"]),
        ("a.png; old/a.png; a_2.png", ["a.png"]),
        ("a/a_seg.png; b/b_seg.png", ["a/a_seg.png", "b/b_seg.png"]),
        ("a_unet.png; a_gt.png; b_unet.png", ["a_unet.png", "b_unet.png"]),
        ("a_manual2.png; b_manual2.png", ["a_manual2.png", "b_manual2.png"]),
    ],
)
def test_pred_dir_prefers_predictions_to_references(tmp_path, names, expected):
    assert find_prediction_names(tmp_path, names) == expected


@pytest.mark.parametrize("names", ["a.png; a_seg.png", "a_mask.png; a_mask_1.png"])
def test_pred_dir_with_two_candidates_is_refused(tmp_path, names):
    with pytest.raises(UserError, match=names.replace(";", " and")):
        find_prediction_names(tmp_path, names)


def test_stale_mask_is_no_prediction(tmp_path):
    with pytest.raises(UserError, match="holds no mask"):
        find_prediction_names(tmp_path, "a_seg.stale-1.png")


def test_labels_inside_pred_dir_are_not_scored_against_themselves(tmp_path):
    with pytest.raises(UserError, match="other than the labels"):
        find_prediction_names(tmp_path, "notes.txt", ".")
    assert find_prediction_names(tmp_path, "unet/a.png", ".") == ["unet/a.png"]


def test_lookup_count_does_not_grow_with_case_count(tmp_path, monkeypatch):
    """Every case has the same file name, and a list omits the channel numbers."""
    calls = []
    for owner, name in ((os, "scandir"), (ImageIndex, "_find_images")):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=function: calls.append(f) or f(*a))
    counts = []
    for case_count in (10, 40):
        root, numbers = tmp_path / str(case_count), range(case_count)
        for n in numbers:
            create_files(root / "a", f"images/p{n}/scan.png; labels/p{n}/scan.png")
            create_files(root / "b", f"imagesTr/c{n}_0000.nii; labelsTr/c{n}.nii")
        entries = [{"image": f"imagesTr/c{n}.nii", "label": f"LabelsTr/C{n}.nii"} for n in numbers]
        (root / "b/dataset.json").write_text(json.dumps({"training": entries}))
        for directory in "ab":
            calls.clear()
            assert (
                len(LabeledDataset(root / directory, image_kind=None).get_cases("train"))
                == case_count
            )
            counts.append(len(calls))
    assert counts[2] <= 4 * counts[0]
    assert counts[3] == counts[1]


def test_missing_prediction_is_not_taken_from_another_directory():
    first, second = Path("images/p1/eye.png"), Path("images/p2/eye.png")
    index = ImageIndex({first: first, second: second}, any_depth=True)
    assert index.find_match(Path("out/p2/eye_seg.png")).images == [second]
