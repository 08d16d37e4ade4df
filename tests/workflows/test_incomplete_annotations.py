"""The commands and MONAI Label's training, on incomplete labels and overlapping classes."""

import json

import numpy as np
import pytest

from fault_injection import run_in_subprocess
from hybridseg.acceleration.cuda_graphs import WARM_UP_CALL_COUNT
from hybridseg.data.layouts import LabeledDataset
from hybridseg.io.images import write_mask
from hybridseg.monai_label.examples import load_examples
from hybridseg.monai_label.retraining import TrainOptions, train_next_run
from hybridseg.monai_label.run_history import RunHistory
from hybridseg.monai_label.submissions import Submission
from hybridseg.transforms.load import LoadCased
from scans import generate_scene, load, save
from simulated_cuda_jobs import run_on_gpu
from support import (
    TINY_WNET,
    WNET_3D,
    are_tensors_equal,
    each_setup,
    get_setup,
    read_csv,
    read_json,
    read_weights,
    run,
    train_wnet,
)

REGIONS = {"background": 0, "both": [1, 2, 3], "ball": [2, 3], "ignore": 4}
LEARNING = {"steps_per_epoch": 120, "learning_rate": 0.02}


def write_dataset(directory, convert, case_count=5, **description):
    """Write scenes as a data list. ``convert`` returns each one's mask and further keys."""
    entries = []
    for seed in range(case_count):
        image, label, affine = generate_scene(seed)
        mask, keys = convert(np.select([label == 300, label == 2], [1, 2]), seed)
        save(directory / f"images/scan{seed}.nii.gz", image, affine)
        save(directory / f"labels/scan{seed}.nii.gz", mask.astype(np.uint8), affine)
        entries.append({key: f"{key}s/scan{seed}.nii.gz" for key in ("image", "label")} | keys)
    (directory / "dataset.json").write_text(json.dumps({"training": entries, **description}))
    return directory


def keep_every_fourth_slice(label, seed, value=255):
    return np.where(np.arange(label.shape[-1]) % 4 == seed % 4, label, value), {}


def keep_label(label, seed):
    return label, {}


def mix_annotations(label, seed):
    """Return sparse labels of regions. Case 0 annotates only the outer one."""
    label, keys = (label > 0, {"classes": ["both"]}) if seed == 0 else (label, {})
    return keep_every_fourth_slice(label + (label == 2) * (seed % 2), seed, 4)[0], keys


def score_run(trained, data, directory, **flags):
    run("evaluation", trained, data, directory, subset="all", quality="fast", **flags)
    return {n: s["dice"] for n, s in read_json(directory / "metrics.json")["classes"].items()}


def test_sparse_partial_regions_pass_through_all_commands(tmp_path, captured_log):
    data = write_dataset(tmp_path / "data", mix_annotations, 3, labels=REGIONS)
    trained = train_wnet(WNET_3D, data, tmp_path / "run")
    assert read_json(trained / "configs/inference.json")["regions"] == [[1, 2], [2]]
    assert "pixels that are not annotated, in 3 cases" in captured_log.text

    masks = run("inference", trained, data / "images", tmp_path / "masks", quality="fast")
    mask, sizes = load(masks / "scan1_seg.nii.gz"), read_csv(masks / "measurements.csv")
    pixels = {row["class"]: int(row["pixels"]) for row in sizes if "scan1" in row["image"]}
    assert pixels == {"both": np.sum(mask > 0), "ball": np.sum(mask == 2)}

    direct = score_run(trained, data, tmp_path / "direct")
    assert direct == score_run(trained, data, tmp_path / "stored", pred_dir=masks)
    rows = {(r["case"], r["class"]): r for r in read_csv(tmp_path / "direct/cases.csv")}
    assert rows["images/scan0.nii.gz", "ball"]["outcome"] == "not annotated"
    label = load(data / "labels/scan1.nii.gz")
    truth, predicted = label[label != 4] > 0, mask[label != 4] > 0
    dice = 2 * np.sum(truth & predicted) / (truth.sum() + predicted.sum())
    assert float(rows["images/scan1.nii.gz", "both"]["dice"]) == pytest.approx(dice, abs=1e-3)


def test_submitted_segment_named_ignore_is_no_class(tmp_path):
    data = write_dataset(tmp_path / "data", lambda *case: keep_every_fourth_slice(*case, 3), 1)
    image, label = (data / f"{name}/scan0.nii.gz" for name in ("images", "labels"))
    for segments, ignore_index in (({1: "block", 2: "ball", 3: "Ignore"}, None), ({}, 3)):
        submission = Submission.from_files("scan0", image, label, segments)
        (directory := tmp_path / str(ignore_index)).mkdir()
        history = RunHistory(WNET_3D, directory)
        (example,), labels = load_examples([submission], history, directory, False, ignore_index)
        assert list(labels) == ["0", "1", "2"]
        assert np.array_equal(example.load_ignored(), load(label) == 3)


@pytest.mark.slow
def test_ignore_index_that_no_voxel_has_changes_no_weight(scans, tmp_path):
    plain = train_wnet(WNET_3D, scans, tmp_path / "plain")
    flagged = train_wnet(WNET_3D, scans, tmp_path / "flagged", ignore_index=255)
    assert are_tensors_equal(read_weights(plain), read_weights(flagged))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "labels", "flags"),
    [
        (keep_every_fourth_slice, {"1": "block", "2": "ball"}, {"ignore_index": 255}),
        (
            lambda label, n: (label == 1 + n % 2, {"classes": {"1": ("block", "ball")[n % 2]}}),
            {"1": "block", "2": "ball"},
            {},
        ),
        (mix_annotations, REGIONS, {}),
    ],
    ids=["slices", "classes", "regions"],
)
def test_training_learns_the_full_labels(tmp_path, convert, labels, flags):
    data = write_dataset(tmp_path / "data", convert, labels=labels)
    trained = train_wnet(WNET_3D, data, tmp_path / "run", **LEARNING | flags)
    full = write_dataset(tmp_path / "full", keep_label, 7, labels=labels)
    assert min(score_run(trained, full, tmp_path / "scores").values()) > 0.8


@pytest.mark.slow
def test_submissions_fine_tune_a_run_with_regions(tmp_path):
    data = write_dataset(tmp_path / "data", mix_annotations, 8, labels=REGIONS)
    history = RunHistory(train_wnet(WNET_3D, data, tmp_path / "run"), tmp_path)
    submissions = [
        Submission.from_files(path.name, path, data / "labels" / path.name, {})
        for path in sorted((data / "images").iterdir())
    ]
    result = train_next_run(history, submissions, TrainOptions(TINY_WNET))
    assert (result["left_out"], result["undrawn"]["scan0.nii.gz"]) == ([], ["ball"])
    encoding = read_json(history.latest / "configs/metadata.json")["label_encoding"]
    assert (encoding["regions"], encoding["ignored"]) == ([[1, 2], [2]], [255])


@pytest.mark.slow
@each_setup
def test_every_bundle_trains_incomplete_regions_in_a_graph(bundle, data, tmp_path):
    entries = []
    for index, case in enumerate(LabeledDataset(data, image_kind=None).get_cases("train")[:3]):
        case = LoadCased(None)(case)
        positions = np.indices(case["label"].shape)
        mask = (case["label"] > 0) * (1 + (index > 0) * (positions[0] % 16 < 8))
        mask = np.where(positions[1] % 8 < 2, 4, mask).astype(np.uint8)
        path = tmp_path / f"{index}{'.nii.gz' if mask.ndim == 3 else '.png'}"
        write_mask(path, mask, case.get("geometry"))
        entries.append({"image": str(case["files"]["image"]), "label": str(path)})
    entries[0]["classes"] = ["both"]
    (data_list := tmp_path / "list.json").write_text(
        json.dumps({"training": entries[:2], "validation": entries[2:], "labels": REGIONS})
    )
    step_count = WARM_UP_CALL_COUNT + 2
    flags = {"epochs": 1, "steps_per_epoch": step_count, "precision": "fp32", "batch_size": 2}
    flags = get_setup(bundle)[2] | flags | {"patient_id_regex": "(.*)"}
    trained, replay_count, synchronizations = run_in_subprocess(
        run_on_gpu, (7, 5), run, "training", bundle, data_list, tmp_path / "run", **flags
    )
    assert (replay_count, synchronizations) == (4, [0] * (step_count - 1))
    assert "val_dice" in read_json(trained / "configs/metadata.json")["eval_metrics"]
