import itertools
import json
import math
import os
import shutil
import signal
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fault_injection import ForkedCommand
from hybridseg.errors import UserError
from hybridseg.io.masks import read_mask
from hybridseg.runs.directory import lock_directory
from hybridseg.training import trainer
from hybridseg.workflows import training
from support import (
    BUNDLE,
    TINY,
    are_tensors_equal,
    build_command_line,
    read_json,
    read_trainer_state,
    read_weights,
    run,
    train,
)


def test_run_is_a_bundle_with_the_values_used_and_no_local_paths(trained, phantoms):
    for name in ("train.json", "inference.json", "evaluate.json"):
        config = read_json(trained / "configs" / name)
        assert (config["retina_diameter"], config["network_def"]["widths"]) == (122, [8, 16])
    score = read_json(trained / "configs/metadata.json")["eval_metrics"]["val_dice"]
    assert score > 0.7
    assert f"{score:.4f}" in (trained / "docs/README.md").read_text()
    assert Image.open(trained / "docs/curves.png").width > 800
    logged = EventAccumulator(str(trained / "logs")).Reload().Scalars("validation/dice")
    assert [event.step for event in logged] == [50, 100, 150]
    for path in filter(lambda path: path.is_file(), trained.rglob("*")):
        assert str(phantoms.parent).encode() not in path.read_bytes(), path


def test_best_epoch_is_saved_and_early_stopping_ends_training(phantoms, tmp_path, monkeypatch):
    scores, snapshots = iter([0.2, 0.9, 0.1, 0.3]), []

    def validate(self, epoch):
        snapshots.append({key: t.clone() for key, t in self.network.state_dict().items()})
        self.state.metrics = {"dice": next(scores)}

    monkeypatch.setattr("hybridseg.inference.evaluator.CaseEvaluator.run", validate)
    train(phantoms, tmp_path, epochs=9, patience=2)
    assert len(snapshots) == 4
    assert are_tensors_equal(read_weights(tmp_path), snapshots[1])


def test_ctrl_c_saves_and_the_training_resumes_to_the_same_weights(phantoms, tmp_path):
    flags = {"epochs": 7, "steps_per_epoch": 4, "val_interval": 3, "keep_prob": 0.9}
    flags |= {"batch_size": 2}
    directory = tmp_path / "stopped"
    arguments = build_command_line(
        "training", BUNDLE, dataset_dir=phantoms, output_dir=directory, **TINY | flags
    )
    command = ForkedCommand(arguments, tmp_path)
    while not (directory / "models/model.pt").exists() and command.process.is_alive():
        time.sleep(0.01)
    time.sleep(0.05)
    os.kill(command.process.pid, signal.SIGINT)
    result = command.wait_for_result()
    assert result.returncode == 130
    assert "run the same command" in result.stderr
    assert "Traceback" not in result.stderr
    assert read_trainer_state(directory)["step"] < 28

    train(phantoms, directory, **flags)
    unbroken = train(phantoms, tmp_path / "unbroken", **flags)
    assert are_tensors_equal(
        read_trainer_state(directory)["network"], read_trainer_state(unbroken)["network"]
    )
    assert are_tensors_equal(read_weights(directory), read_weights(unbroken))


def test_used_directory_refuses_other_settings_other_data_and_a_second_training(dataset, tmp_path):
    directory = train(dataset, tmp_path / "run")
    before = (directory / "checkpoints/last.pt").read_bytes()
    train(dataset, directory)
    run("training", directory, dataset, directory)
    with pytest.raises(UserError, match="seed: 0 then, 1 now"):
        train(dataset, directory, seed=1)
    with lock_directory(directory), pytest.raises(UserError, match="another training"):
        train(dataset, directory)
    shutil.copy(dataset / "labels/eye00.png", dataset / "labels/eye01.png")
    with pytest.raises(UserError, match="images and labels"):
        train(dataset, directory)
    assert (directory / "checkpoints/last.pt").read_bytes() == before


def test_training_never_writes_into_a_bundle(phantoms, tmp_path):
    bundle = shutil.copytree(BUNDLE, tmp_path / "bundle")
    before = sorted(bundle.rglob("*"))
    with pytest.raises(UserError, match="already holds"):
        run("training", bundle, phantoms, bundle, **TINY)
    assert sorted(bundle.rglob("*")) == before


def test_max_minutes_covers_full_schedule(phantoms, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # Each call advances one second.
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(training, "time", clock)
    flags = {key: value for key, value in TINY.items() if key != "epochs"} | {"batch_size": 2}
    run("training", BUNDLE, phantoms, tmp_path, max_minutes=2, **flags | {"val_interval": 50})
    history = read_trainer_state(tmp_path)["history"]
    rates = [record["learning_rate"] for record in history]
    assert history[-1]["minutes"] == pytest.approx(2, abs=0.1)
    assert "val_dice" in history[-1]
    assert rates[-1] < 0.05 * max(rates)


def test_all_bad_cases_are_named_before_anything_is_written(dataset, tmp_path):
    (dataset / "images/eye00.png").write_text("not a photo")
    Image.new("L", (9, 9)).save(dataset / "labels/eye01.png")
    Image.new("L", (128, 128)).save(dataset / "images/eye02.png")
    with pytest.raises(UserError) as refusal:
        train(dataset, tmp_path / "run")
    for part in ("eye00.png: is not an image", "eye01.png: is 9×9", "eye02.png: is blank"):
        assert part in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_duplicate_of_training_image_is_not_validated(dataset, tmp_path):
    for kind, index in itertools.product(("images", "labels"), range(1, 6)):
        Image.open(dataset / kind / "eye00.png").save(dataset / kind / f"eye0{index}.png")
    assert read_json(train(dataset, tmp_path / "run") / "split.json")["validation"] == {}


def test_divergence_stops_and_saves_no_weights(phantoms, tmp_path):
    with pytest.raises(UserError, match="NaN or infinite"):
        train(phantoms, tmp_path, learning_rate=1e30)
    assert not (tmp_path / "models/model.pt").exists()


def test_fine_tuning_with_dataset_classes(trained, dataset, tmp_path):
    for path in (dataset / "labels").iterdir():
        vessels = np.array(Image.open(path)) > 0
        Image.fromarray(vessels * np.where(np.arange(128) < 20, 2, 7).astype(np.uint8)).save(path)
    labels = {"0": "background", "2": "<b>artery", "7": "=vein #2"}
    (dataset / "dataset.json").write_text(json.dumps({"labels": labels}))
    directory = train(
        dataset, tmp_path / "run", init_from=trained, fold=1, steps_per_epoch=60, learning_rate=0.02
    )

    pred = read_json(directory / "configs/metadata.json")["network_data_format"]["outputs"]["pred"]
    assert (pred["channel_def"], pred["num_channels"]) == (labels, 3)
    masks = run("inference", directory, dataset / "images", tmp_path / "masks")
    assert {0} < set(np.unique(read_mask(masks / "eye00_seg.png")[0])) <= {0, 2, 7}
    assert ",'=vein #2," in (masks / "measurements.csv").read_text()
    assert "&lt;b&gt;artery" in (masks / "report.html").read_text()
    assert read_json(directory / "split.json")["validation"] == {}  # The first run trained on it.
    with pytest.raises(UserError, match="has seen all"):
        run("evaluation", directory, dataset, tmp_path / "scores")
    scores = run("evaluation", directory, dataset, tmp_path / "scores", subset="all")
    assert list(read_json(scores / "metrics.json")["classes"]) == ["<b>artery", "=vein #2"]
    (dataset / "dataset.json").write_text('{"labels": {"7": "<b>artery", "2": "=vein #2"}}')
    run("evaluation", directory, dataset, scores, subset="all")
    assert "calls id 7 <b>artery" in " ".join(read_json(scores / "metrics.json")["scope"])


def test_fine_tuning_starts_from_the_given_weights(trained, phantoms, tmp_path):
    train(phantoms, tmp_path, init_from=trained / "models/model.pt", epochs=1, learning_rate=1e-6)
    assert read_trainer_state(tmp_path)["history"][-1]["val_dice"] > 0.7


def test_flags_override_paper_recipe_and_apply_to_inference(phantoms, tmp_path):
    flags = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 8}
    inner = {"network_def#widths": [4, 8], "batches#block": 9}
    directory = run(
        "training", BUNDLE, phantoms, tmp_path / "run", recipe="paper", **flags, **inner
    )
    used = read_json(directory / "configs/train.json")
    recipe = read_json(BUNDLE / "configs/train.json")["recipes"]["paper"]
    recipe["batches"]["block"] = 9
    assert {key: used[key] for key in recipe} == recipe | flags
    assert read_trainer_state(directory)["history"][0]["learning_rate"] == 0.01
    assert "ResizeGreenClahed" in (directory / "configs/inference.json").read_text()
    masks = run(
        "inference", directory, phantoms / "images/eye00.png", tmp_path / "m", quality="paper"
    )
    assert read_mask(masks / "eye00_seg.png")[0].shape == (128, 128)


def test_fp16_leaves_out_a_step_that_overflows(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=2.0**40))
    flags = {"precision": "fp16", "steps_per_epoch": 20, "batch_size": 2, "patch_size": [16, 16]}
    state = read_trainer_state(train(phantoms, tmp_path, **flags))
    left_out = 40 - round(math.log2(state["scaler"]["scale"]))
    assert 0 < left_out < 40
    steps = {int(entry["step"]) for entry in state["optimizer"]["state"].values()}
    assert max(steps) == 40 - left_out
