"""A directory for each case with a file for each modality, and MONAI Label's datastore."""

import json
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.predictions import find_predictions
from hybridseg.errors import UserError, find_user_error
from hybridseg.inference.input_checks import InputChecks
from hybridseg.transforms.load import LoadCased


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def list_cases(root):
    return LabeledDataset(root, image_kind="volume").get_cases("train")


@pytest.mark.parametrize(
    ("template", "modalities"),
    [
        ("BraTS20_Training_00{0}/BraTS20_Training_00{0}_{1}.nii", "flair t1 t1ce t2"),
        ("BraTS-GLI-0000{0}-000/BraTS-GLI-0000{0}-000-{1}.nii.gz", "t2f t1n t1c t2w"),
        ("p{0}/{1}.nii.gz", "FLAIR T1 T1c T2"),
        ("p{0}_{1}.nii.gz", "flair t1 t1ce t2"),
        ("{1}/p{0}.nii.gz", "flair t1 t1ce t2"),
    ],
)
def test_modalities_that_share_a_label_are_channels(tmp_path, template, modalities):
    root = tmp_path / "data"
    expected = [[root / template.format(n, m) for m in modalities.split()] for n in "12"]
    names = [template.format(n, m) for n in "12" for m in (*modalities.split(), "seg")]
    cases = list_cases(create_files(root, *names))
    assert [case["image"] for case in cases] == expected
    assert [case["label"] for case in cases] == [root / template.format(n, "seg") for n in "12"]
    assert len({case["patient"] for case in cases}) == 2
    assert LabeledDataset(root, image_kind=None).modalities == ["FLAIR", "T1", "T1CE", "T2"]
    inputs = find_images(root, "volume", 4)
    assert [case["image"] for case in inputs] == expected
    assert len(find_images(root, "volume", 1)) == 8
    masks = [case["id"].replace(".nii", "_seg.nii") for case in inputs]
    predictions = find_predictions(create_files(tmp_path / "out", *masks), cases, lambda *_: False)
    assert [predictions[case["id"]].as_posix() for case in cases] == masks


def test_declared_channel_names_set_order(tmp_path):
    create_files(tmp_path, *(f"p{n}/p{n}_{m}.nii" for n in "12" for m in ("t1", "flair", "seg")))
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": ["T1w", "FLAIR"]}))
    assert [path.name for path in list_cases(tmp_path)[0]["image"]] == ["p1_t1.nii", "p1_flair.nii"]


@pytest.mark.parametrize("names", [["p2/t1", "p2/t2", "p2/seg"], ["p2/t1", "p2/seg"]])
def test_case_with_other_modalities_is_refused(tmp_path, names):
    create_files(tmp_path, *(f"{name}.nii" for name in ("p1/t1", "p1/flair", "p1/seg", *names)))
    with pytest.raises(UserError, match=r"(?s)FLAIR, T1.*p2/t1\.nii"):
        list_cases(tmp_path)


def test_modalities_with_their_own_labels_stay_separate(tmp_path):
    create_files(tmp_path, *(f"p1/p1_{m}{end}.nii" for m in ("ct", "mr") for end in ("", "_seg")))
    assert [c["label"].name for c in list_cases(tmp_path)] == ["p1_ct_seg.nii", "p1_mr_seg.nii"]


def test_inference_orders_modalities_as_in_training(tmp_path):
    for value, name in enumerate(("flair", "t1")):
        image = nibabel.Nifti1Image(np.full((4, 4, 4), value, np.uint8), np.eye(4))
        image.to_filename(tmp_path / f"a_{name}.nii")
    (case,) = find_images(tmp_path, "volume", 2)

    preprocessing = SimpleNamespace(loading=[LoadCased(None)], transforms=[], is_stateless=True)

    def load_case(*names):
        inputs = {"image": {"channel_def": dict(enumerate(names))}}
        checks = InputChecks(
            {"network_data_format": {"inputs": inputs}},
            tmp_path,
            labels={},
            assume_orientation=True,
        )
        return checks.build_pipeline(preprocessing, [case])(case)

    assert load_case("T1w", "FLAIR")["original"][:, 0, 0, 0].tolist() == [1, 0]
    with pytest.raises(RuntimeError) as error:
        load_case("image", "image")
    assert "order is unknown" in str(find_user_error(error.value))


def write_datastore(root, **label_infos):
    objects = {
        name: {"labels": {"final": {"info": {"label_info": info}}}}
        for name, info in label_infos.items()
    }
    (root / "datastore_v2.json").write_text(json.dumps({"objects": objects}))


def test_monai_label_datastore_uses_only_final_labels(tmp_path):
    directories = {"": "abc", "labels/final/": "ab", "labels/original/": "ac"}
    create_files(tmp_path, *(f"{d}{n}.nii.gz" for d, names in directories.items() for n in names))
    liver, spleen = {"name": "liver", "idx": 1}, {"name": "spleen", "idx": 2}
    write_datastore(tmp_path, a=[liver, spleen], b=[spleen])
    dataset = LabeledDataset(tmp_path, image_kind="volume")
    assert [case["label"] for case in dataset.get_cases("train")] == [
        tmp_path / f"labels/final/{name}.nii.gz" for name in "ab"
    ]
    assert dataset.labels == {"0": "background", "1": "liver", "2": "spleen"}
    assert dataset.excluded_files == {"they are not labeled": ["c.nii.gz"]}
    assert len(find_images(tmp_path, "volume")) == 3
    write_datastore(tmp_path, a=[liver, spleen], b=[spleen | {"idx": 1}])
    with pytest.raises(UserError, match="spleen as id 1"):
        _ = dataset.labels
