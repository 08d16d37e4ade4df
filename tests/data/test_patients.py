import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.patient_names import infer_patients
from hybridseg.data.splits import Split
from hybridseg.errors import UserError
from ultrasound import make_dicom, save_dicom

FIRST_NAMES = ("amy", "bob", "cem", "dee", "eve")


def create_case_files(root, names, image_directory="images", label_directory="labels"):
    for directory in (image_directory, label_directory):
        for name in names:
            (root / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (root / directory / name).touch()
    return root


def write_data_list(root, **sections):
    content = {}
    for section, entries in sections.items():
        create_case_files(root, entries)
        content[section] = [
            {"image": f"images/{name}", "label": f"labels/{name}", **keys}
            for name, keys in entries.items()
        ]
    (root / "list.json").write_text(json.dumps(content))
    return root / "list.json"


def write_dicom_cases(root, patient_ids):
    for name, patient_id in patient_ids.items():
        dataset = make_dicom(np.arange(64, dtype=np.uint8).reshape(8, 8))
        dataset.PatientID = patient_id
        save_dicom(root / f"images/{name}.dcm", dataset)
        (root / "labels").mkdir(exist_ok=True)
        Image.new("L", (8, 8)).save(root / f"labels/{name}.png")
    return root


def get_stems(cases):
    return sorted(Path(case["id"]).stem for case in cases)


@pytest.mark.parametrize(
    ("template", "patient_count"),
    [
        ("images/p{patient:02}_{index:03}.png", 2),
        ("images/p{patient:02}/{index:03}.png", 2),
        ("Patient {patient}/images/{index}.png", 2),
        ("images/case{patient:04}_slice{index:03}.png", 5),
        ("images/case{patient}_day{index}_slice_0001.png", 5),
        ("images/sub-{patient:02}_ses-{index}_T1w.nii.gz", 5),
        ("images/visit{index}/p{patient}.png", 5),
        ("images/slice_{index}_patient_{patient}.png", 5),
        ("images/{patient}_{index}.png", 3),
        ("images/{patient:03}_{letter}.png", 3),
        ("images/img{patient}slice{index}.png", 5),
        ("images/BraTS20_Training_{patient:03}_{index}.png", 5),
        ("images/TCGA_CS_494{patient}_19960909_{index}.tif", 5),
        ("images/LIDC-IDRI-{patient:04}/nodule-{index}/a.png", 5),
        ("images/site{parity}/{patient:03}/{index}.png", 5),
        ("images/benign/{patient} ({index}).png", 5),
        ("images/{name}/{index}.png", 3),
        ("images/{name}/p{index}.png", 5),
        ("images/{name}_{index}.png", 5),
        ("images/img{patient}_jpg.rf.{index}ab.jpg", 5),
    ],
)
def test_images_of_one_patient_are_grouped(template, patient_count):
    patients, paths = [], []
    for patient in range(patient_count):
        for index in range(1, 4):
            fields = {"name": FIRST_NAMES[patient], "letter": "abc"[index - 1], "index": index}
            paths.append(Path(template.format(patient=patient + 1, parity=patient % 2, **fields)))
            patients.append(patient)
    inferred = infer_patients(paths, ["train"] * len(paths))
    assert len(set(inferred)) == len(set(zip(inferred, patients, strict=True))) == patient_count


@pytest.mark.parametrize(
    "templates",
    [
        "imagesTr/hippocampus_{:03}.nii.gz",
        "imagesTr/case_{:04}_0000.nii.gz",
        "imagesTr/Task04_{:03}.nii.gz",
        "training/images/{}_training.tif",
        "images/{:02}_h.jpg images/{:02}_dr.jpg images/{:02}_g.jpg",
        "ISIC-2017_Training_Data/ISIC_{:07}.jpg",
        "images/slice_{:03}.png",
        "images/2023_{:03}.png images/2024_{:03}.png",
        "images/benign/{}.png images/malignant/{}.png images/normal/{}.png",
        "images/site1_{}.png images/site2_{}.png images/site3_{}.png",
        "images/drive_{}.png images/stare_{}.png images/chase_{}.png",
    ],
)
def test_shared_prefixes_of_different_patients_are_not_grouped(templates):
    paths = [Path(template.format(n)) for template in templates.split() for n in range(1, 11)]
    assert len(set(infer_patients(paths, ["train"] * len(paths)))) == len(paths)


@pytest.mark.parametrize(("index", "is_same_patient"), [(1, False), (3, True)])
def test_patients_span_parts_unless_numbering_restarts(index, is_same_patient):
    paths = [Path(f"train/images/p{patient}_{n}.png") for patient in (1, 2, 3) for n in (1, 2)]
    paths.append(Path(f"val/images/p1_{index}.png"))
    patients = infer_patients(paths, ["train"] * 6 + ["validation"])
    assert (patients[0] == patients[-1]) == is_same_patient


def test_grouping_is_printed_and_regex_overrides_it(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    create_case_files(tmp_path, [f"{a}_{b}.png" for a in range(5) for b in range(5)])
    assert len({name[0] for name in get_stems(Split(tmp_path, 0).validation)}) == 1
    assert "Grouped 25 images into 5 patients" in caplog.text
    names = get_stems(Split(tmp_path, 0, patient_id_regex=r"_(\d)").validation)
    assert (len(names), len({name[-1] for name in names})) == (5, 1)


@pytest.mark.parametrize(
    ("regex", "message"), [("(", "invalid"), (r"p\d", "needs a group"), (r"(p\d)", "images/x.png")]
)
def test_unusable_regex_is_refused(tmp_path, regex, message):
    create_case_files(tmp_path, ["p1.png", "p2.png", "x.png"])
    with pytest.raises(UserError, match=message):
        _ = Split(tmp_path, 0, patient_id_regex=regex).train


def test_dicom_patient_id_groups_without_being_exposed(tmp_path):
    write_dicom_cases(tmp_path, {f"im{n}": f"MRN77{n % 3}" for n in range(6)})
    cases = LabeledDataset(tmp_path).get_cases("train")
    assert [case["patient"] for case in cases] == [f"images/im{n % 3}" for n in range(6)]
    assert "MRN" not in repr(cases)


@pytest.mark.parametrize("patient_id", ["", "Anonymous", "123456"])
def test_constant_patient_id_is_ignored(tmp_path, patient_id):
    write_dicom_cases(tmp_path, {f"im{n}": patient_id for n in range(5)})
    assert len(Split(tmp_path, 0).validation) == 1


def test_validation_part_that_divides_dicom_patient_is_refused(tmp_path):
    write_dicom_cases(tmp_path / "train", {"a": "MRN1", "b": "MRN2"})
    write_dicom_cases(tmp_path / "val", {"c": "MRN2"})
    with pytest.raises(UserError, match=r"b\.dcm and val/images/c\.dcm") as error:
        _ = Split(tmp_path, 0).train
    assert "MRN" not in str(error.value)
    assert len(Split(tmp_path, 0, patient_id_regex="(.*)").validation) == 1


def test_data_list_that_divides_its_patient_is_refused(tmp_path):
    first, second = {"a.png": {"patient": 1, "fold": 0}}, {"b.png": {"patient": 1, "fold": 1}}
    with pytest.raises(UserError, match="validation part"):
        _ = Split(write_data_list(tmp_path, training=first, validation=second), 0).train
    with pytest.raises(UserError, match="fold 1 of the data list"):
        _ = Split(write_data_list(tmp_path, training=first | second), 1).train


def test_data_list_overrides_names(tmp_path):
    entries = {f"p{n // 5}_{n}.png": {"patient": n} for n in range(10)}
    assert len(Split(write_data_list(tmp_path, training=entries), 0).validation) == 2


@pytest.mark.parametrize("directory", ["nnUNet_raw", "nnUNet_preprocessed"])
def test_nnunet_splits_are_followed(tmp_path, directory):
    root = create_case_files(
        tmp_path / "nnUNet_raw/Dataset001_A", [f"{n}.png" for n in "abcd"], "imagesTr", "labelsTr"
    )
    for image in list(root.glob("imagesTr/*")):
        image.rename(image.with_stem(f"{image.stem}_0000"))
    path = tmp_path / directory / "Dataset001_A/splits_final.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    folds = [{"train": ["a", "b"], "val": ["c", "absent"]}, {"train": ["c"], "val": ["a"]}]
    path.write_text(json.dumps(folds))
    assert get_stems(Split(root, 0).train) == ["a_0000", "b_0000"]
    assert get_stems(Split(root, 0).validation) == ["c_0000"]
    assert get_stems(Split(root, 1).train) == ["c_0000"]
    assert len(Split(root, "all").train) == 4
    with pytest.raises(UserError, match="no fold 2"):
        _ = Split(root, 2).train
    with pytest.raises(UserError, match=r"fold 0 of splits_final\.json"):
        _ = Split(root, 0, patient_id_regex="(images)").train
    for content, message in (([{"train": ["a"], "val": ["a"]}], "trains and"), ([1], "JSON list")):
        path.write_text(json.dumps(content))
        with pytest.raises(UserError, match=message):
            _ = Split(root, 0).train
