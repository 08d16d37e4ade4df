"""The summary of a data set, and training and evaluation on annotation files."""

import base64
import io
import json
import re
import shutil
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image

from hybridseg.__main__ import main
from hybridseg.io.masks import get_class_color
from support import CHECKOUT, WNET_2D, read_json, run, train_wnet

STORED = CHECKOUT / "tests/stored/annotations"


@pytest.fixture
def run_verification(tmp_path, monkeypatch, captured_log):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.config.fileConfig", lambda *args, **kwargs: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybridseg", "verify_dataset", *map(str, arguments)])
        main()
        return re.sub(" +", " ", captured_log.text)

    return run_command


def write_volumes(root):
    for index, part in enumerate(("train", "train", "train", "test"), 1):
        label = np.zeros((12, 12, 12), np.uint8)
        label[1:11, 1:11, 1 : 1 + index] = 1
        (root / part / f"p{index}").mkdir(parents=True)
        noise = np.random.default_rng(index).random(label.shape, np.float32)
        for name, values in {"t1": label + noise, "t2": noise, "seg": label}.items():
            image = nibabel.Nifti1Image(values, np.diag([1.0, 2.0, 5.0, 1.0]))
            image.to_filename(root / part / f"p{index}/{name}.nii")
    return root


def test_summary_states_cases_channels_sizes_and_ignored_files(tmp_path, run_verification):
    data = write_volumes(tmp_path / "data")
    shutil.copy(data / "train/p1/seg.nii", data / "train/p1/pred.nii")
    text = run_verification(data, "--labels", "{'0': 'background', '1': '<b>', '2': 'edema'}")
    assert "Cases: 4 (2 training, 1 validation, 1 test)" in text
    assert "Patients: 4" in text
    assert "Channels: 2 (T1, T2)" in text
    assert "Ignored: train/p1/pred.nii" in text
    assert "1 <b> 4 14.5% 2.5 ml 1 to 4\n 2 edema 0 0%" in text
    page = (tmp_path / "dataset_report/report.html").read_text("utf-8")
    assert page.count("<img") == 4
    assert "<b>" not in page


def test_invalid_test_label_is_reported_and_nothing_is_written(tmp_path, run_verification):
    data = write_volumes(tmp_path / "data")
    (data / "test/p4/seg.nii").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"test/p4/seg\.nii"):
        run_verification(data)
    assert list(tmp_path.iterdir()) == [data]


def test_overlay_shows_class_at_its_pixels(tmp_path, run_verification):
    assert "Read from: COCO annotations" in run_verification(
        STORED / "cvat_coco", "--output_dir", "out"
    )
    encoded = re.search(r'base64,([^"]+)', (tmp_path / "out/report.html").read_text("utf-8"))[1]
    overlay = Image.open(io.BytesIO(base64.b64decode(encoded)))
    expected = 0.6 * np.array(get_class_color(2)) + 0.4 * 160
    assert overlay.getpixel((38, 13)) == pytest.approx(expected, abs=20)
    assert overlay.getpixel((2, 29)) == pytest.approx([40] * 3, abs=20)


def test_training_and_evaluation_match_annotations_by_name(tmp_path, captured_log):
    labels = {"0": "background", "1": "lesion", "2": "cyst"}  # Not the alphabetical order.
    trained = train_wnet(WNET_2D, STORED / "roboflow_voc", tmp_path / "run", labels=labels)
    assert captured_log.text.index("The data set:") < captured_log.text.index("Training with")
    masks = shutil.copytree(STORED / "expected/roboflow_voc", tmp_path / "masks")
    (masks / "dataset.json").write_text(json.dumps({"labels": labels}))
    for name, flags in {"stored": {"pred_dir": masks}, "network": {}}.items():
        run("evaluation", trained, STORED / "roboflow_voc", tmp_path / name, subset="all", **flags)
        assert read_json(tmp_path / name / "metrics.json")["cases"] == 2
    assert read_json(tmp_path / "stored/metrics.json")["mean"]["dice"] == 1
