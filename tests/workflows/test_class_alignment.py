"""Evaluation and fine-tuning match classes by name, under the data set's mask encoding."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from hybridseg.data.class_alignment import align_classes
from hybridseg.data.class_names import match_classes
from hybridseg.data.classes import parse_declaration
from hybridseg.data.pairs import Pairs
from hybridseg.errors import UserError
from hybridseg.metrics.accumulator import MetricAccumulator
from support import CHECKOUT, read_json, read_weights, run, train_wnet

BUNDLE = CHECKOUT / "bundles/nnwnet_2d"
WHITE_SURROUND = {"255": "background", "128": "disc", "0": "cup"}
ALL = {"subset": "all", "refuse_unfamiliar": False}


def make_classes(seed):
    x, y = np.indices((32, 32)) - np.random.default_rng(seed).uniform(13, 19, (2, 1, 1))
    return np.digitize(np.hypot(x, y), [10, 5])


def write_masks(directory, values, labels=None, seeds=range(3)):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        Image.fromarray(np.uint8(values)[make_classes(seed)]).save(directory / f"c{seed}.png")
    if labels:
        (directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    return directory


def write_dataset(root, values, labels=None):
    """Write a data set whose labels store ``values`` for background, disc and cup."""
    write_masks(root / "labels", values)
    (root / "images").mkdir()
    for seed in range(3):
        noise = np.random.default_rng(seed).integers(0, 20, (32, 32))
        image = Image.fromarray(np.uint8(30 + 90 * make_classes(seed) + noise))
        image.save(root / f"images/c{seed}.png")
    if labels:
        (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    return root


def get_dice(bundle, data, output_directory, **flags):
    summary = read_json(run("evaluation", bundle, data, output_directory, **flags) / "metrics.json")
    return {name: scores["dice"] for name, scores in summary["classes"].items()}


@pytest.fixture(scope="module")
def disc_run(tmp_path_factory):
    """Trained on labels with a white background, which only --labels declares."""
    root = tmp_path_factory.mktemp("disc")
    data = write_dataset(root / "data", (255, 128, 0))
    flags = {"steps_per_epoch": 40, "learning_rate": 0.02, "batch_size": 4}
    return train_wnet(BUNDLE, data, root / "run", labels=WHITE_SURROUND, fold="all", **flags)


@pytest.fixture(scope="module")
def expected_dice(disc_run):
    return get_dice(disc_run, disc_run.parent / "data", disc_run.parent / "scores", **ALL)


def test_run_reuses_its_recorded_encoding(disc_run, expected_dice):
    labels = read_json(disc_run / "configs/inference.json")["labels"]
    assert labels == {"0": "background", "128": "disc", "255": "cup"}
    assert min(expected_dice.values()) > 0.6
    assert expected_dice["disc"] != expected_dice["cup"]


def test_swapped_ids_are_scored_by_name(disc_run, expected_dice, tmp_path):
    data = write_dataset(tmp_path / "data", (0, 2, 1), {"1": "Cups", "2": "disc"})
    assert get_dice(disc_run, data, tmp_path / "direct", **ALL) == expected_dice
    masks = run("inference", disc_run, data / "images", tmp_path / "masks", refuse_unfamiliar=False)
    for index, bundle in enumerate((disc_run, BUNDLE)):
        stored = get_dice(bundle, data, tmp_path / f"s{index}", pred_dir=masks, subset="all")
        assert stored == {"disc": expected_dice["disc"], "Cups": expected_dice["cup"]}


def test_only_shared_classes_are_scored(disc_run, expected_dice, tmp_path):
    data = write_dataset(tmp_path / "data", (0, 128, 7), {"128": "cyst", "7": "cup"})
    assert get_dice(disc_run, data, tmp_path / "s", **ALL) == {"cup": expected_dice["cup"]}
    summary = read_json(tmp_path / "s/metrics.json")
    assert summary["mean"]["auc"] > 0.95
    assert "the model has no such class: cyst" in " ".join(summary["scope"])


def test_unrelated_names_are_refused_until_renamed(disc_run, expected_dice, tmp_path):
    data = write_dataset(tmp_path / "data", (0, 128, 255), {"128": "rim", "255": "center"})
    with pytest.raises(UserError, match=r"no class can be scored.*--labels"):
        run("evaluation", disc_run, data, tmp_path / "s", **ALL)
    labels = {"0": "background", "1": "rim", "2": "center"}
    dice = get_dice(disc_run, data, tmp_path / "s", labels=labels, **ALL)
    assert dice == {"rim": expected_dice["disc"], "center": expected_dice["cup"]}


def test_fine_tuning_moves_outputs_with_their_class(disc_run, expected_dice, tmp_path):
    data = write_dataset(tmp_path / "data", (0, 2, 1), {"1": "cup", "2": "disc"})
    flags = {"init_from": disc_run, "learning_rate": 1e-9, "steps_per_epoch": 1, "fold": "all"}
    tuned = train_wnet(BUNDLE, data, tmp_path / "run", **flags)
    assert read_json(tuned / "configs/inference.json")["labels"]["1"] == "cup"
    before, after = read_weights(disc_run), read_weights(tuned)
    heads = [name for name, tensor in before.items() if tensor.shape[:1] == (3,)]
    assert heads
    assert all(torch.allclose(after[name], before[name][[0, 2, 1]], atol=1e-5) for name in heads)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ((255, 128, 0), None),
        ((0, 128, 255), None),
        ((0, 2, 1), {"1": "cup", "2": "disc"}),
        (((0, 0, 0), (255, 0, 0), (0, 0, 255)), {"#0000ff": "cup", "#ff0000": "disc"}),
    ],
)
def test_predictions_have_their_encoding(tmp_path, values, labels):
    data = write_dataset(tmp_path / "data", (255, 128, 0), WHITE_SURROUND)
    masks = write_masks(tmp_path / "masks", values, labels)
    assert get_dice(BUNDLE, data, tmp_path / "s", pred_dir=masks) == {"disc": 1, "cup": 1}


def test_colors_can_be_declared_by_flag(tmp_path):
    colors = ((0, 0, 0), (255, 0, 0), (0, 0, 255))
    data = write_dataset(tmp_path / "data", colors)
    masks = write_masks(tmp_path / "masks", (colors[0], colors[1], colors[1]))
    labels = {"rgb(255,0,0)": "disc", "rgb(0,0,255)": "cup"}
    dice = get_dice(BUNDLE, data, tmp_path / "s", pred_dir=masks, labels=labels)
    assert dice["cup"] == 0
    assert 0.8 < dice["disc"] < 0.9


def test_ids_are_not_scored_against_undeclared_colors(tmp_path):
    data = write_dataset(tmp_path / "data", ((0, 0, 0), (255, 0, 0), (0, 0, 255)))
    masks = write_masks(tmp_path / "masks", (0, 1, 2))
    with pytest.raises(UserError, match=r"colours whose ids are unknown.*--labels"):
        run("evaluation", BUNDLE, data, tmp_path / "s", pred_dir=masks)


def test_inverted_predictions_are_refused(tmp_path):
    data = write_dataset(tmp_path / "data", (0, 255, 255))
    masks = write_masks(tmp_path / "masks", (255, 0, 0))
    with pytest.raises(UserError, match=r"masks/c0\.png: 255 fills the whole border"):
        run("evaluation", BUNDLE, data, tmp_path / "s", pred_dir=masks)


def test_foreground_only_in_validation_names_the_fold(tmp_path):
    data = write_dataset(tmp_path / "data", (0, 0, 0))
    write_masks(data / "labels", (0, 1, 1), seeds=[0])
    entries = [
        {"image": f"images/c{n}.png", "label": f"labels/c{n}.png", "fold": n} for n in range(3)
    ]
    (data / "dataset.json").write_text(json.dumps({"training": entries}))
    with pytest.raises(UserError, match=r"(?s)validation fold.*--fold all.*c0\.png"):
        train_wnet(BUNDLE, data, tmp_path / "run")


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ({1: "Tumours", 2: "cyst"}, {5: "tumor"}, {1: 5}),
        ({1: "kidney_left", 2: "RightKidney"}, {1: "right kidney", 2: "left kidney"}, {1: 2, 2: 1}),
        ({1: "esophagus", 2: "LV"}, {2: "left ventricle", 5: "oesophagus"}, {1: 5, 2: 2}),
        ({3: "blood vessels"}, {1: "vessel"}, {3: 1}),
        ({2: "lesion"}, {1: "foreground"}, {2: 1}),
        ({1: "a", 2: "b"}, {1: "class_1", 2: "class_2"}, {1: 1, 2: 2}),
        ({1: "cyst"}, {1: "tumour"}, {}),
        ({1: "liver"}, {1: "liver tumour"}, {}),
        ({1: "tumour"}, {1: "non-tumour"}, {}),
        ({1: "kidney"}, {1: "left kidney"}, {}),
        ({1: "L1"}, {1: "L12"}, {}),
        ({1: "cyst", 2: "tumour"}, {1: "foreground"}, {}),
        ({1: "renal artery", 2: "hepatic artery"}, {1: "artery"}, {}),
        ({1: "color_ff0000", 2: "color_00ff00"}, {1: "class_1", 2: "class_2"}, {}),
    ],
)
def test_class_names_match(source, target, expected):
    assert match_classes(source, target) == expected


@pytest.mark.parametrize(
    ("declared", "expected_ids", "scored"),
    [
        ({"1": "left kidney", "2": "liver", "3": "right kidney"}, {1: 3, 2: 6, 3: 2}, {2, 6}),
        ({"1": "kidneys", "2": "liver"}, {1: 2, 2: 6}, {2, 6}),
        ({"2": "right kidney", "6": "liver"}, {2: 2, 6: 6}, {6}),
    ],
)
def test_pair_is_scored_only_if_both_members_are_labeled(declared, expected_ids, scored):
    pairs = Pairs({"kidneys": {"2": "right kidney", "3": "left kidney"}})
    target = {"0": "background", "2": "kidneys", "6": "liver"}
    alignment = align_classes(parse_declaration(declared), target, pairs)
    assert alignment.encoding.ids == {0: 0} | expected_ids
    assert alignment.names.keys() == scored


def test_mask_without_overlap_is_missed_with_measured_distances():
    label, pred = np.zeros((2, 30, 40), np.uint8)
    label[5, 5], pred[5, 12] = 1, 1
    (row,) = MetricAccumulator(["background", "lesion"]).add("a", pred, label)
    assert (row.outcome, row.scores["dice"], row.scores["hd"]) == ("missed", 0, 7)
