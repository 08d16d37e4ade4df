import shutil

import nibabel
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from hybridseg.errors import UserError
from hybridseg.networks.swin_variants import CNNS
from support import compute_dice, read_csv, read_json, read_weights, run, train_swin
from ultrasound import generate_screen, make_dicom, save_dicom, write_aimi, write_ddti


def test_scores_the_papers_six_with_the_nodule_as_positive(trained_thyroid, ddti, tmp_path):
    assert read_json(trained_thyroid / "plan.json")["crop"] == "scan"
    scores = read_json(run("evaluation", trained_thyroid, ddti, tmp_path) / "metrics.json")
    assert scores["cases"] == len(read_json(trained_thyroid / "split.json")["validation"])
    for name in ("mpa", "fwiou", "dice", "sensitivity", "precision", "accuracy"):
        assert scores["classes"]["nodule"][name] > 0.75


def test_2d_images_frames_and_loops_get_the_same_masks(trained_thyroid, tmp_path):
    frames, labels, _ = zip(*map(generate_screen, (70, 71, 72)), strict=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"photo{number}.png")
    save_dicom(tmp_path / "study/IM0001", make_dicom(frames[0], scale_cm=(0.01, 0.02)))
    save_dicom(tmp_path / "loop.dcm", make_dicom(np.stack(frames), scale_cm=(0.01, 0.02)))
    out = run("inference", trained_thyroid, tmp_path, tmp_path / "out", precision="fp32")
    masks_2d = np.stack([Image.open(out / f"photo{number}_seg.png") for number in range(3)])
    assert compute_dice(masks_2d, np.stack(labels)) > 0.8
    assert np.array_equal(Image.open(out / "study/IM0001_seg.png"), masks_2d[0])
    loop = nibabel.load(out / "loop_seg.nii.gz")
    assert compute_dice(np.asarray(loop.dataobj).T, masks_2d) > 0.999
    assert np.diag(loop.affine) == pytest.approx([-0.1, -0.2, 1, 1])
    rows = [row for row in read_csv(out / "measurements.csv") if row["image"] == "loop.dcm"]
    assert [row["frame"] for row in rows] == ["1", "2", "3"]
    assert float(rows[1]["mm2"]) == pytest.approx(0.02 * int(rows[1]["pixels"]))
    assert "Private" not in (out / "report.html").read_text()


def test_image_under_several_case_numbers_never_crosses_the_split(tmp_path):
    data = write_ddti(tmp_path / "data", range(1, 11))
    for patient in range(2, 11, 2):
        shutil.copy(data / "1_1.jpg", data / f"{patient}_2.jpg")
    record = read_json(train_swin(data, tmp_path / "run", fold=0) / "split.json")
    assert record["validation"]
    assert len(record["train"]) + len(record["validation"]) < len(list(data.glob("*.jpg")))
    assert not set(record["train"].values()) & set(record["validation"].values())
    rows = read_csv(run("evaluation", tmp_path / "run", data, tmp_path / "scores") / "cases.csv")
    assert {row["case"] for row in rows} == set(record["validation"])


def test_paper_recipe_on_aimi_from_training_to_stored_masks(tmp_path):
    store = write_aimi(tmp_path / "data/dataset.hdf5", range(5))
    record = read_json(train_swin(store.parent, tmp_path / "run", recipe="paper") / "split.json")
    assert [len(record[part]) for part in ("train", "validation", "test")] == [6, 2, 2]
    assert read_json(tmp_path / "run/configs/inference.json")["network_def"]["bridge_stride"] == 2
    masks = run("inference", tmp_path / "run", store, tmp_path / "masks")
    assert Image.open(masks / "dataset/3_2_seg.png").size == (160, 110)
    rows = read_csv(
        run("evaluation", tmp_path / "run", store, tmp_path, pred_dir=masks) / "cases.csv"
    )
    assert [row["case"] for row in rows] == record["test"]


def test_training_without_imagenet_weights_fails_and_leaves_no_files(ddti, tmp_path):
    with pytest.raises(UserError, match="could not be downloaded"):
        train_swin(ddti, tmp_path / "run", pretrained=True)
    assert not (tmp_path / "run").exists()


def test_local_pretrained_file_is_needed_only_for_training(ddti, tmp_path):
    torch.save(state := timm.create_model(CNNS["mobilenetv2"]).state_dict(), tmp_path / "net.pth")
    flags = {"pretrained": True, "frozen": ["encoder.model.conv_stem.*"]}
    directory = train_swin(ddti, tmp_path / "run", pretrained_path=tmp_path / "net.pth", **flags)
    assert read_weights(directory)["encoder.model.conv_stem.weight"].equal(
        state["conv_stem.weight"]
    )
    assert "pretrained weights (mobilenetv2_100" in (directory / "docs/README.md").read_text()
    assert not any(str(tmp_path) in path.read_text() for path in directory.rglob("*.json"))
    train_swin(ddti, directory, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"encoder": "resnet51"}, "Did you mean resnet50"),
        ({"pretrained": "no"}, "True or False"),
        ({"pretrained_path": "a.pt"}, "no effect together with --pretrained False"),
        ({"patch_size": [256, 256]}, r"one of \[224, 224\]"),
    ],
)
def test_bad_flags_are_refused(ddti, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train_swin(ddti, tmp_path / "run", **flags)
