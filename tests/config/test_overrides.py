"""A user's value wins over a recipe, a plan and a variant, by every route."""

import json
import shutil
from dataclasses import FrozenInstanceError

import monai.bundle
import pytest

from hybridseg.config.resolution import load_config
from hybridseg.errors import UserError
from support import (
    BUNDLE,
    COTR,
    THYROID,
    WNET_2D,
    get_config_path,
    read_csv,
    read_json,
    run,
    train_wnet,
)

# The first two equal the default recipe's, so no comparison with the bundle can find them.
VALUES = {"learning_rate": 0.003, "quality": "default", "optimizer#weight_decay": 0.5}


@pytest.fixture
def resolved(monkeypatch):
    """The configs that the training command was given. It does not train."""
    configs = []
    monkeypatch.setattr("hybridseg.workflows.training.train_with", configs.append)
    return configs


def run_with_flags(directory):
    run("training", WNET_2D, None, None, recipe="paper", **VALUES)


def run_with_overlay(directory):
    run("training", WNET_2D, None, None, recipe="paper", overlay=VALUES)


def run_with_args_file(directory):
    (directory / "args.json").write_text(json.dumps(VALUES))
    run("training", WNET_2D, None, None, recipe="paper", args_file=directory / "args.json")


def run_with_edited_config(directory):
    path = get_config_path("training", bundle := shutil.copytree(WNET_2D, directory / "bundle"))
    parser = monai.bundle.ConfigParser(read_json(path))
    parser.update(VALUES)
    path.write_text(json.dumps(parser.get()))
    run("training", bundle, None, None, recipe="paper")


def run_with_workflow(directory):
    path = str(get_config_path("training", WNET_2D))
    workflow = monai.bundle.ConfigWorkflow(path, recipe="paper", **VALUES)
    workflow.initialize()
    workflow.run()


@pytest.mark.parametrize(
    "route",
    [
        run_with_flags,
        run_with_overlay,
        run_with_args_file,
        run_with_edited_config,
        run_with_workflow,
    ],
)
def test_value_wins_over_the_recipe(route, resolved, tmp_path):
    route(tmp_path)
    (config,) = resolved
    assert (config["learning_rate"], config["quality"], config["epochs"]) == (0.003, "default", 200)
    assert {"_target_": "torch.optim.SGD", "weight_decay": 0.5}.items() <= config.values[
        "optimizer"
    ].items()


def test_whole_component_wins_and_added_steps_join_the_recipes(resolved):
    optimizer = read_json(get_config_path("training", BUNDLE))["optimizer"]
    overlay = {
        "optimizer": optimizer,
        "+preprocessing#transforms": [{"_target_": "Flipd", "keys": "image"}],
    }
    run("training", BUNDLE, None, None, recipe="paper", overlay=overlay)
    values = resolved[0].values
    names = [step["_target_"].rpartition(".")[2] for step in values["preprocessing"]["transforms"]]
    assert names[2:] == ["ResizeGreenClahed", "Flipd"]
    assert values["optimizer"] == optimizer


def test_merged_dict_and_yaml_number_win_over_the_recipe(resolved):
    overlay = {"+optimizer": {"weight_decay": 0.2}, "learning_rate": "1e-4"}
    run("training", WNET_2D, None, None, recipe="paper", overlay=overlay)
    assert (resolved[0].values["optimizer"]["weight_decay"], resolved[0]["learning_rate"]) == (
        0.2,
        1e-4,
    )


def test_editing_a_script_outdates_the_masks(trained, phantoms, tmp_path, captured_log):
    (script := shutil.copytree(trained, tmp_path / "run") / "scripts/mine.py").parent.mkdir()
    for text in ("SIZE = 1", "SIZE = 2"):
        script.write_text(text)
        run("inference", tmp_path / "run", phantoms / "images/eye00.png", tmp_path / "masks")
    assert captured_log.text.count("Wrote 1 of 1 masks") == 2


def test_edited_value_wins_over_a_plan(trained_2d, lesions, tmp_path):
    path = get_config_path("training", bundle := shutil.copytree(WNET_2D, tmp_path / "bundle"))
    path.write_text(json.dumps(read_json(path) | {"batch_size": 3}))
    trained = train_wnet(bundle, lesions, tmp_path / "run", plan=trained_2d / "plan.json")
    assert read_json(trained / "plan.json") == read_json(trained_2d / "plan.json") | {
        "batch_size": 3
    }


def test_config_is_immutable():
    config = load_config(WNET_2D, "inference", {})
    assert (config.with_values(quality="fast")["quality"], config["quality"]) == ("fast", "default")
    with pytest.raises(FrozenInstanceError):
        config.values = {}


def test_variant_sets_the_sizes_that_the_user_has_not():
    values = load_config(COTR, "training", {"variant": "CoTr", "layers": 2}).values
    assert (values["widths"], values["layers"]) == ([64, 192, 384], 2)
    assert load_config(THYROID, "training", {"variant": "B"})["encoder"] == "B"
    with pytest.raises(UserError, match=r"--variant must be one of .*2D-L.*, not 3D-M"):
        load_config(WNET_2D, "training", {"variant": "3D-M"})


def test_log_card_and_scores_name_the_variant(lesions, tmp_path, captured_log):
    flags = {"variant": "2D", "epochs": 1, "steps_per_epoch": 1, "patch_size": [32, 32]}
    trained = run("training", WNET_2D, lesions, tmp_path / "run", **flags)
    count = read_json(trained / "configs/metadata.json")["network"]["parameter_count"]
    assert round(count / 1e6) == 7
    for text in (captured_log.text, (trained / "docs/README.md").read_text()):
        assert f"variant 2D, with {count:,} parameters" in text
    rows = read_csv(run("evaluation", trained, lesions, tmp_path / "scores") / "cases.csv")
    assert {(row["variant"], row["parameter_count"]) for row in rows} == {("2D", str(count))}
