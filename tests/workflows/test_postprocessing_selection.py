import json
import shutil
from functools import partial

import pytest

from hybridseg import Segmenter
from hybridseg.config.resolution import load_config
from hybridseg.errors import UserError
from hybridseg.inference.selection import Selection
from hybridseg.inference.windows import WindowInferer
from hybridseg.runs import postprocessing
from hybridseg.workflows.selection import Selector, get_user_keys, select_postprocessing
from support import PIXELWISE, WNET_2D, read_json, run

pytestmark = pytest.mark.xdist_group("selection")
RULES = {"1": {"min_fraction": 0.3}}


def train_pixelwise(data, directory, **flags):
    return run("training", WNET_2D, data, directory, **PIXELWISE | flags)


def read_selection(directory):
    return Selection.from_metadata(read_json(directory / "configs/metadata.json"))


def read_configs(directory):
    return [read_json(directory / "configs" / name) for name in ("inference.json", "evaluate.json")]


@pytest.fixture(scope="module")
def selected(speckled, build_once):
    return build_once("selected", partial(train_pixelwise, speckled))


def test_selected_steps_are_visible_and_improve_the_masks(selected, speckled, tmp_path):
    selection = read_selection(selected)
    assert (selection.rules, selection.is_mirrored, selection.case_count) == (RULES, False, 6)
    for config in read_configs(selected):
        assert config["postprocessing"]["transforms"][1]["rules"] == RULES
        assert config["qualities"]["default"]["passes"] == 1
    validated = read_json(selected / "configs/metadata.json")["eval_metrics"]["val_dice"]
    assert validated == selection.dice_before < 0.95
    card = (selected / "docs/README.md").read_text()
    assert "- foreground: remove components below 30% of the largest" in card
    scores = read_json(run("evaluation", selected, speckled, tmp_path) / "metrics.json")
    assert scores["mean"]["dice"] == selection.dice_after == 1
    assert "their scores are optimistic" in " ".join(scores["scope"])
    disabled = Segmenter(selected, **{"postprocessing#transforms#1#_disabled_": True})
    assert disabled(speckled / "images/lesion0.png").sum() == 12 * 12 + 4 * 5


def test_function_repeats_the_selection_and_replaces_an_earlier_one(selected, speckled, tmp_path):
    directory = shutil.copytree(selected, tmp_path / "run")
    earlier, config = Selection(thresholds={"1": 0.4}), load_config(directory, "training", {})
    postprocessing.write_selection(directory, config.values, earlier)
    postprocessing.update_card(directory, earlier, config["labels"])
    assert load_config(directory, "inference", {})["postprocessing#transforms#0"].threshold == 0.4
    flagged = load_config(directory, "inference", {"threshold": 0.9})
    assert flagged["postprocessing#transforms#0"].threshold == 0.9
    assert select_postprocessing(directory, speckled) == read_selection(selected)
    assert read_configs(directory) == read_configs(selected)
    assert (directory / "docs/README.md").read_text() == (selected / "docs/README.md").read_text()
    data = shutil.copytree(speckled, tmp_path / "data", ignore=shutil.ignore_patterns("*n3.png"))
    with pytest.raises(UserError, match=r"lacks these images of the run:\s+images/lesion3.png"):
        select_postprocessing(directory, data)


def test_interrupted_selection_resumes_and_preserves_edits(speckled, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    iterate_slabs, passes = WindowInferer.iterate_slabs, []

    def record_pass(inferer, *arguments):
        passes.append(inferer.mirrors)
        return iterate_slabs(inferer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(WindowInferer, "iterate_slabs", record_pass)
        patch.setattr(Selector, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_pixelwise(speckled, tmp_path, val_interval=1)
    assert passes.count([[]]) == len(passes) / 2 == 6  # Selection adds only the mirrored passes.

    edited = read_configs(tmp_path)[0] | {"refuse_unfamiliar": False}
    edited["qualities"]["default"]["passes"] = 4
    (tmp_path / "configs/inference.json").write_text(json.dumps(edited))
    with monkeypatch.context() as patch:
        patch.setattr(postprocessing, "_write_keys", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_pixelwise(speckled, tmp_path, val_interval=1)
    inference, evaluation = read_configs(train_pixelwise(speckled, tmp_path, val_interval=1))
    assert (read_selection(tmp_path).rules, read_selection(tmp_path).is_mirrored) == (RULES, None)
    assert inference["postprocessing"]["transforms"][1]["rules"] == RULES
    assert inference == edited | {"postprocessing": evaluation["postprocessing"]}

    (tmp_path / "configs/inference.json").write_text(json.dumps(edited))
    assert read_configs(train_pixelwise(speckled, tmp_path, val_interval=1))[0] == edited


def test_labels_alone_select_without_validation(speckled, tmp_path, captured_log):
    train_pixelwise(speckled, tmp_path, fold="all", steps_per_epoch=1, quality="default")
    assert read_selection(tmp_path) == Selection({"1": {"keep_largest": 1}})
    assert "without validation.\n  foreground: keep the largest component" in captured_log.text
    assert get_user_keys(load_config(tmp_path, "training", {})) == ["quality"]


@pytest.mark.parametrize(
    "flags",
    [
        {"select_postprocessing": False},
        {"recipe": "paper"},
        {"postprocessing#transforms#0#threshold": 0.3},
    ],
    ids=["switch", "paper", "own_postprocessing"],
)
def test_selection_is_disabled(flags, tmp_path):
    assert Selector.for_training(load_config(WNET_2D, "training", flags), [], tmp_path) is None


@pytest.mark.parametrize(
    ("regions", "case"),
    [([[1]], {}), (None, {"ignored_fraction": 0.5}), (None, {"annotated_ids": [1]})],
)
def test_regions_and_incomplete_labels_disable_selection(regions, case, tmp_path):
    config = load_config(WNET_2D, "training", {}).with_values(regions=regions)
    assert Selector.for_training(config, [{"ignored_fraction": 0} | case], tmp_path) is None


def test_flags_of_the_user_are_not_selected(selected, speckled):
    selection = select_postprocessing(selected, speckled, write=False, quality="default")
    assert (selection.rules, selection.is_mirrored) == (RULES, None)
