import csv
import json
import shutil

import numpy as np
import pytest

from fault_injection import run_forked
from hybridseg.errors import UserError
from hybridseg.planning.costs import Machine
from scans import generate_abdomen, load, save, write_btcv
from support import (
    COTR,
    TINY_COTR,
    build_command_line,
    get_config_path,
    read_json,
    run,
    train_cotr,
)

ABSENT = "gallbladder, oesophagus, stomach, aorta, inferior vena cava"


def write_custom_data(directory, corrupt=lambda image: image, **description):
    for seed in range(3):
        image, label, affine = generate_abdomen(seed)
        save(directory / f"images/{seed}.nii", corrupt(image), affine)
        save(directory / f"labels/{seed}.nii", label * (label < 4), affine)
    if description:
        (directory / "dataset.json").write_text(json.dumps(description))
    return directory


def test_pairs_get_their_lower_id_and_are_scored_as_one(trained_cotr, btcv, tmp_path):
    labels = read_json(get_config_path("inference", trained_cotr))["labels"]
    assert list(map(int, labels)) == [0, 1, 2, *range(4, 13)]
    assert (labels["2"], labels["12"]) == ("kidneys", "adrenals")

    masks = run("inference", trained_cotr, btcv, tmp_path / "masks")
    mask, label = load(next(masks.rglob("img0061_seg.nii.gz"))), generate_abdomen(61)[1]
    assert set(np.unique(mask)) == {0, 1, 2, 6}
    assert (mask[label == 3] == 2).mean() > 0.8 < (mask[label == 2] == 2).mean()
    direct, stored = (
        read_json(run("evaluation", trained_cotr, btcv, tmp_path / name, **flags) / "metrics.json")
        for name, flags in {"direct": {}, "stored": {"pred_dir": masks}}.items()
    )
    assert direct["classes"] == stored["classes"]
    assert direct["mean"]["dice"] > 0.8 < direct["classes"]["kidneys"]["dice"]


def test_organs_without_examples_are_named_wherever_they_would_mislead(
    trained_cotr, btcv, tmp_path
):
    assert ABSENT in (trained_cotr / "docs/README.md").read_text()
    scores = run("evaluation", trained_cotr, btcv, tmp_path / "scores")
    assert f"never learnt {ABSENT}" in (scores / "report.html").read_text()
    masks = run("inference", trained_cotr, next(btcv.rglob("img0061*")), tmp_path / "masks")
    assert "adrenals: not learnt" in (masks / "report.html").read_text()
    with (masks / "measurements.csv").open(encoding="utf-8-sig") as file:
        notes = {row["class"]: row["notes"] for row in csv.DictReader(file)}
    assert "cannot find" in notes["aorta"]
    assert not notes["liver"]


def test_paper_recipe_and_split_on_a_partial_copy(btcv, tmp_path, captured_log):
    directory = train_cotr(btcv, tmp_path / "run", recipe="paper")
    assert "lacks 21 of its 30 labelled images: img0004, " in captured_log.text
    assert len(read_json(directory / "split.json")["train"]) == 7
    plan = read_json(directory / "plan.json")
    window = {"low": -958, "mean": 82.92, "deviation": 136.97}
    assert window.items() < plan["normalisation"][0].items()
    assert (plan["spacing"], plan["mirror_axes"]) == ([5, 4, 4], [0, 1, 2])
    scores = run("evaluation", directory, btcv, tmp_path / "scores", quality="fast")
    with (scores / "cases.csv").open(encoding="utf-8-sig") as file:
        assert {row["case"][-11:-7] for row in csv.DictReader(file)} == {"0032", "0040"}


def test_full_dataset_uses_paper_split(tmp_path, captured_log):
    data = write_btcv(tmp_path / "data", [*range(1, 11), *range(21, 41)])
    save(
        data / "Abdomen/RegData/Training-Training/img/0001/img0002-0001.nii.gz",
        *generate_abdomen(0)[::2],
    )
    directory = train_cotr(data, tmp_path / "run", paper_split=True, fold="all")
    assert len(read_json(directory / "split.json")["train"]) == 21
    assert (
        read_json(run("evaluation", directory, data, tmp_path / "s") / "metrics.json")["cases"] == 9
    )
    assert "lacks" not in captured_log.text
    assert "Left out" not in captured_log.text


def test_clipped_training_scans_narrow_the_window(tmp_path):
    data = write_custom_data(tmp_path / "data", lambda image: image.clip(-125, 200))
    (channel,) = read_json(train_cotr(data, tmp_path / "run") / "plan.json")["normalisation"]
    assert (channel["low"], channel["high"], channel["mean"]) == (-125, 200, 82.92)


@pytest.mark.parametrize(
    ("description", "names"),
    [
        ({}, ["class_1", "class_2", "class_3"]),
        ({"labels": {"1": "liver", "2": "tumour", "3": "cyst"}}, ["liver", "tumour", "cyst"]),
    ],
)
def test_other_data_keeps_its_classes(tmp_path, description, names):
    data = write_custom_data(tmp_path / "data", **description)
    config = read_json(get_config_path("evaluation", train_cotr(data, tmp_path / "run")))
    assert (list(config["labels"].values())[1:], config["pairs"]) == (names, {})
    scores = run("evaluation", COTR, data, tmp_path / "scores", pred_dir=data / "labels")
    assert list(read_json(scores / "metrics.json")["classes"]) == names


def test_pairs_can_be_disabled_or_selected(btcv, tmp_path):
    unmerged = read_json(
        get_config_path("training", train_cotr(btcv, tmp_path / "apart", pairs={}))
    )
    assert len(unmerged["labels"]) == 14
    assert 2 not in unmerged["mirror_axes"]
    pairs = {"both": {"1": "a", "3": "c"}}
    with pytest.raises(UserError, match=r"--pairs must use .*spleen"):
        train_cotr(btcv, tmp_path / "refused", pairs=pairs)
    joined = train_cotr(write_custom_data(tmp_path / "data"), tmp_path / "joined", pairs=pairs)
    labels = read_json(get_config_path("training", joined))["labels"]
    assert labels == {"0": "background", "1": "both", "2": "class_2"}


def test_paired_id_that_means_another_organ_is_scored_as_that_organ(trained_cotr, tmp_path):
    data = write_custom_data(
        tmp_path / "data", labels={"1": "spleen", "2": "kidneys", "3": "liver"}
    )
    summary = read_json(run("evaluation", trained_cotr, data, tmp_path / "s") / "metrics.json")
    assert list(summary["classes"]) == ["spleen", "kidneys", "liver"]
    assert "calls id 3 liver, which is the model's liver (id 6)" in " ".join(summary["scope"])


def test_scans_in_other_units_are_refused_and_the_rest_are_done(trained_cotr, btcv, tmp_path):
    image, _, affine = generate_abdomen(5)
    data = shutil.copytree(btcv, tmp_path / "data")
    save(next(data.rglob("img0002*")), image + 1024, affine)
    with pytest.raises(UserError, match=r"img0002.*not in Hounsfield units"):
        train_cotr(data, tmp_path / "run")
    with pytest.raises(UserError, match=r"img0002.*not in Hounsfield units"):
        run("inference", trained_cotr, data, tmp_path / "masks")
    assert len(list((tmp_path / "masks").rglob("*_seg.nii.gz"))) == 9


def test_mri_trains_with_mri_normalization(scans, tmp_path):
    plan = read_json(train_cotr(scans, tmp_path) / "plan.json")
    assert plan["normalisation"] == [{"scheme": "zscore"}]


def test_plan_is_checked_against_this_network(btcv, tmp_path, monkeypatch):
    (tmp_path / "plan.json").write_text('{"strides": [[2, 2, 2]]}')
    with pytest.raises(UserError, match="no key strides"):
        train_cotr(btcv, tmp_path / "run", plan=tmp_path / "plan.json")
    with pytest.raises(UserError, match=r"use \[24, 48, 48\]"):
        train_cotr(btcv, tmp_path / "run", patch_size=[20, 40, 40])
    monkeypatch.setattr(Machine, "from_device", lambda *_: Machine(1, 2 * 2**30, 2))
    with pytest.raises(UserError, match=r"2 patches of \[48, 192, 192\] needs about"):
        run("training", COTR, btcv, tmp_path / "run", recipe="paper")


def test_run_resumes_after_bundle_inference_config_changes(btcv, tmp_path):
    newer = shutil.copytree(COTR, tmp_path / "bundle")
    for path in (get_config_path("training", newer), newer / "configs/defaults.json"):
        config = read_json(path)
        config["qualities"]["default"]["margin"] = 9
        path.write_text(json.dumps(config))
    directory = train_cotr(btcv, tmp_path / "run")
    run("training", newer, btcv, directory, **TINY_COTR)
    with pytest.raises(UserError, match="other settings"):
        run("training", newer, btcv, directory, **TINY_COTR, **{"qualities#fast#margin": 9})


def test_predicted_masks_are_scored_in_pairs_under_any_names(trained_cotr, tmp_path):
    data = write_custom_data(
        tmp_path / "data", labels={"1": "spleen", "2": "rkid", "3": "lkid", "6": "liv"}
    )
    masks = run("inference", trained_cotr, data / "images", tmp_path / "masks")
    scores = run("evaluation", trained_cotr, data, tmp_path / "s", pred_dir=masks, subset="all")
    assert read_json(scores / "metrics.json")["classes"]["kidneys"]["dice"] > 0.8


def test_fine_tuning_on_unnamed_classes_does_not_call_them_organs(trained_cotr, tmp_path):
    data = write_custom_data(tmp_path / "data")
    for path in (data / "labels").iterdir():
        save(path, load(path).clip(max=2), generate_abdomen(0)[2])
    config = get_config_path(
        "inference", train_cotr(data, tmp_path / "run", init_from=trained_cotr)
    )
    assert list(read_json(config)["labels"].values()) == ["background", "class_1", "class_2"]


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("network_def#multi_scale", "false", "must be True or False"),
        ("network_def#context", "None", "context must be one of"),
        ("qualities#default#margin", "none", "margin must be"),
    ],
)
def test_mistyped_value_does_not_train_another_network(btcv, tmp_path, flag, text, message):
    flags = TINY_COTR | {"dataset_dir": btcv, "output_dir": "run", flag: text}
    result = run_forked(build_command_line("training", COTR, **flags), tmp_path)
    assert message in result.stderr
    assert not (tmp_path / "run/models").exists()
