import json

import pytest

from hybridseg.data.case import get_image_paths
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.splits import Split
from hybridseg.errors import UserError


def create_dataset(root, names, description=None, input_path="."):
    for name in names.replace("*", ".nii.gz").split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, content in (description or {}).items():
        (root / name).write_text(json.dumps(content), "utf-8-sig")
    return LabeledDataset(root / input_path, image_kind=None)


def describe_cases(dataset):
    """Return each case of a usable part as its part and the names of its files."""
    return [
        " ".join(
            [case["part"], *(f.name for f in (*get_image_paths(case), case["label"]))]
        ).replace(".nii.gz", "*")
        for case in dataset.get_cases(*dataset.parts)
    ]


ISIC = "ISIC-2017_{}_Data/ISIC_0{n}.jpg ISIC-2017_{}_Part1_GroundTruth/ISIC_0{n}_segmentation.png "


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Task/imagesTr/a* Task/imagesTr/._a* Task/labelsTr/a* Task/imagesTs/b*", ["train a* a*"]),
        (
            "imagesTr/a_0000* imagesTr/a_0001* labelsTr/a* imagesTs/a_0000* labelsTs/a*",
            ["train a_0000* a_0001* a*", "test a_0000* a*"],
        ),
        (
            "imagesTr/amos_0000* imagesTr/amos_0001* labelsTr/amos_0000* labelsTr/amos_0001* "
            "imagesVa/amos_0008* labelsVa/amos_0008* imagesTs/amos_0002*",
            [
                f"{p} amos_000{n}* amos_000{n}*"
                for p, n in (("train", 0), ("train", 1), ("validation", 8))
            ],
        ),
        (
            ISIC.format("Test_v2", "Test_v2", n=2)
            + ISIC.format("Training", "Training", n=1)
            + "ISIC-2017_Training_Data/ISIC_01_superpixels.png",
            [
                "test ISIC_02.jpg ISIC_02_segmentation.png",
                "train ISIC_01.jpg ISIC_01_segmentation.png",
            ],
        ),
        (
            "RawData/Training/img/img0001* RawData/Training/label/label0001* "
            "RawData/Testing/img/img0061*",
            ["train img0001* label0001*"],
        ),
        (
            "training/patient001/patient001_frame01* training/patient001/patient001_frame01_gt* "
            "training/patient001/patient001_4d*",
            ["train patient001_frame01* patient001_frame01_gt*"],
        ),
    ],
    ids=["decathlon", "nnunet", "amos", "isic", "btcv", "acdc"],
)
def test_known_layouts_are_read_as_distributed(tmp_path, caplog, names, expected):
    dataset = create_dataset(tmp_path, names)
    assert describe_cases(dataset) == expected
    dataset.warn_of_unused_files()
    assert "Left out" not in caplog.text


def test_cardiac_frames_belong_to_one_patient(tmp_path):
    names = [f"p{patient}_frame{frame}" for patient in (1, 2) for frame in ("01", "12")]
    dataset = create_dataset(tmp_path, " ".join(f"imagesTr/{n}_0000* labelsTr/{n}*" for n in names))
    assert len({case["patient"] for case in dataset.get_cases("train")}) == 2


def test_missing_channel_is_not_skipped(tmp_path):
    dataset = create_dataset(tmp_path, "imagesTr/a_0000* imagesTr/a_0002* labelsTr/a*")
    assert describe_cases(dataset) == ["train a_0000* a_0001* a_0002* a*"]


@pytest.mark.parametrize("input_path", [".", "list.json"])
def test_data_list_defines_pairs_and_parts(tmp_path, input_path):
    data_list = {
        "training": [{"image": ["x\\t1.nii.gz", "./x/t2.nii.gz"], "label": "x/truth.nii.gz"}],
        "validation": [{"image": str(tmp_path / "b.nii.gz"), "label": "c.nii.gz"}],
        "test": ["d.nii.gz"],
        "modality": {"1": "CT", "0": "PET"},
        "labels": {"tumour": 4},
    }
    dataset = create_dataset(
        tmp_path, "x/t1* x/t2* x/truth* b* c* d*", {"list.json": data_list}, input_path
    )
    assert describe_cases(dataset) == ["train t1* t2* truth*", "validation b* c*"]
    assert [case["id"] for case in dataset.get_cases("validation")] == ["b.nii.gz"]
    assert (dataset.modalities, dataset.labels) == (
        ["PET", "CT"],
        {"0": "background", "4": "tumour"},
    )


def test_differences_between_data_list_and_directory_are_logged(tmp_path, caplog):
    entries = [
        {"image": f"imagesTr/{n}.nii.gz", "label": f"labelsTr/{n}.nii.gz"} for n in ("a", "gone")
    ]
    names = "imagesTr/a* labelsTr/a* imagesTr/new* labelsTr/new* imagesTs/t* labelsTs/t*"
    dataset = create_dataset(tmp_path, names, {"dataset.json": {"training": entries}})
    assert describe_cases(dataset) == ["train a* a*", "test t* t*"]
    dataset.warn_of_unused_files()
    assert "gone.nii.gz" in caplog.text
    assert "new.nii.gz" in caplog.text


def test_data_list_folds_are_used(tmp_path):
    entries = [{"image": f"{n}.nii.gz", "label": "l.nii.gz", "fold": n % 2} for n in range(6)]
    create_dataset(tmp_path, "0* 1* 2* 3* 4* 5* l*", {"list.json": {"training": entries}})
    assert [case["id"][0] for case in Split(tmp_path, 1, image_kind=None).validation] == list("135")
    with pytest.raises(UserError, match="--fold 2"):
        _ = Split(tmp_path, 2, image_kind=None).train
    del entries[4]["fold"]
    create_dataset(tmp_path, "", {"list.json": {"training": entries}})
    with pytest.raises(UserError, match=r"not for these:\s+4.nii.gz"):
        _ = Split(tmp_path, 0, image_kind=None).train


def test_numbered_files_are_channels_only_for_a_network_with_several(tmp_path):
    create_dataset(tmp_path, "imagesTr/a_0000* imagesTr/a_0001* imagesTr/b* labelsTr/a* view.png")
    ids = [[case["id"] for case in find_images(tmp_path / "imagesTr", "volume", n)] for n in (1, 2)]
    assert ids == [["a_0000.nii.gz", "a_0001.nii.gz", "b.nii.gz"], ["a.nii.gz", "b.nii.gz"]]
    (case,) = find_images(tmp_path / "imagesTr/a_0000.nii.gz", "volume", 2)
    assert (case["id"], len(case["image"])) == ("a.nii.gz", 2)


@pytest.mark.parametrize("name", ["BraTS_00002", "case_0000"])
def test_zeros_in_a_case_name_are_not_a_channel_suffix(tmp_path, name):
    dataset = create_dataset(
        tmp_path, f"imagesTr/{name}_0000* imagesTr/{name}_0001* labelsTr/{name}*"
    )
    assert describe_cases(dataset) == [f"train {name}_0000* {name}_0001* {name}*"]


def test_data_list_may_omit_channel_suffixes(tmp_path):
    data_list = {"training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}]}
    names = "imagesTr/a_0000* imagesTr/a_0001* labelsTr/a*"
    assert describe_cases(create_dataset(tmp_path, names, {"dataset.json": data_list})) == [
        "train a_0000* a_0001* a*"
    ]


def test_files_outside_the_data_list_directory_have_distinct_ids(tmp_path):
    names = [f"scans/p{number}/anat/t1.nii.gz" for number in range(2)]
    data_list = {"training": [{"image": str(tmp_path / n), "label": f"../{n}"} for n in names]}
    dataset = create_dataset(
        tmp_path, " ".join([*names, "lists/x"]), {"lists/a.json": data_list}, "lists"
    )
    for cases in (dataset.get_cases("train"), find_images(tmp_path / "lists/a.json", "volume")):
        assert [case["id"] for case in cases] == ["p0/anat/t1.nii.gz", "p1/anat/t1.nii.gz"]
