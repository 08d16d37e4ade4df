"""A run's own config repeats it."""

import json
import shutil

import pytest

from hybridseg.errors import UserError
from scans import write_lesions
from support import (
    WNET_2D,
    are_tensors_equal,
    read_json,
    read_trainer_state,
    read_weights,
    run,
    train_wnet,
)


def test_fine_tuned_run_needs_its_initial_weights(trained_2d, lesions, tmp_path):
    tuned = train_wnet(WNET_2D, lesions, tmp_path / "tuned", init_from=trained_2d)
    digest = read_json(tuned / "configs/metadata.json")["initial_weights"]["digest"]
    with pytest.raises(UserError, match=f"digest {digest}.*--init_from"):
        run("training", tuned, lesions, tmp_path / "again")
    repeated = run("training", tuned, lesions, tmp_path / "again", init_from=trained_2d)
    assert are_tensors_equal(read_weights(repeated), read_weights(tuned))
    fresh = run("training", tuned, lesions, tmp_path / "fresh", init_from=False)
    assert read_json(fresh / "configs/metadata.json")["initial_weights"] is None


def test_timed_run_repeats_its_steps(lesions, tmp_path):
    flags = {"max_minutes": 0.03, "widths": [8] * 5, "patch_size": [32, 32], "steps_per_epoch": 5}
    timed = run("training", WNET_2D, lesions, tmp_path / "timed", **flags)
    repeated = run("training", timed, lesions, tmp_path / "repeated")
    assert are_tensors_equal(read_weights(repeated), read_weights(timed))
    path = timed / "configs/train.json"
    path.write_text(json.dumps(read_json(path) | {"epochs": 1, "max_minutes": 10, "fold": 2}))
    edited = run("training", timed, lesions, tmp_path / "edited")
    assert read_trainer_state(edited)["step"] == 5
    assert (
        read_json(edited / "split.json")["validation"]
        != read_json(timed / "split.json")["validation"]
    )


def test_run_keeps_its_validation_cases_when_data_is_added(lesions, tmp_path, captured_log):
    first = train_wnet(
        WNET_2D, data := shutil.copytree(lesions, tmp_path / "data"), tmp_path / "first"
    )
    write_lesions(data, range(10, 14))
    splits = [
        read_json(directory / "split.json")
        for directory in (
            first,
            run("training", first, data, tmp_path / "repeated"),
            run("training", first, data, tmp_path / "split_anew", fold=0),
        )
    ]
    assert splits[0]["validation"] == splits[1]["validation"] != splits[2]["validation"]
    assert len(splits[1]["train"]) == len(splits[0]["train"]) + 4
    assert str(first / "split.json") in captured_log.text
