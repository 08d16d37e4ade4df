import pytest

from fault_injection import run_forked
from hybridseg.config.overrides import get_flag_texts
from hybridseg.errors import UserError
from support import BUNDLE, build_command_line, run, run_process, train


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"epochz": 3}, r"--epochz is not a flag.*--epochs\?"),
        ({"network_def#widthz": [8]}, r"--network_def#widths\?"),
        ({"train#handlers#0#intervall": 1}, r"--train#handlers#0#interval\?"),
        ({"recipe": "papr"}, r"Did you mean paper\?"),
        ({"quality": "best"}, "--quality must be one of default, fast, paper"),
        ({"precision": "fp8"}, "--precision must be"),
        ({"device": "cuda:9"}, "not on this machine"),
        ({"epochs": 0}, "--epochs must be"),
        ({"epochs": True}, "--epochs must be"),
        ({"max_minutes": "10m"}, "--max_minutes must be"),
        ({"fold": 5}, "--fold must be"),
        ({"paper_split": "false"}, "True or False"),
        ({"patch_size": [31, 32]}, r"use \[32, 32\]"),
        ({"network_def#widths": [1]}, "widths must be at least 4"),
        ({"network_def#in_channels": 3}, "cannot take .* with 1 channel:"),
        ({"qualities#fast#overlp": 0.5}, r"--qualities#fast#overlap\?"),
        ({"recipe": "paper"}, "--retina_diameter has no effect"),
        ({"recipe": "paper", "batches#geometry#prob": 1}, "does not apply to --recipe paper"),
        ({"init_from": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_bad_flags_are_refused_before_any_work(phantoms, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(phantoms, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["training", "inference", "evaluation"])
def test_missing_directories_are_named(phantoms, tmp_path, command):
    with pytest.raises(UserError, match="nowhere: no such"):
        run(command, BUNDLE, tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(UserError, match="--dataset_dir is missing"):
        run(command, BUNDLE, None, tmp_path / "out")
    with pytest.raises(UserError, match="--output_dir is missing"):
        run(command, BUNDLE, phantoms, None)


def test_user_error_gives_short_message_and_nonzero_status(tmp_path):
    result = run_process(
        build_command_line("inference", BUNDLE, dataset_dir=".", ouput_dir="m"), tmp_path
    )
    assert result.returncode == 1
    assert result.stdout + result.stderr == (
        "Error: --ouput_dir is not a flag of this command. Did you mean --output_dir?\n"
    )


def test_wrong_config_file_is_named(tmp_path):
    arguments = build_command_line("training", BUNDLE)
    arguments[arguments.index("training")] = "inference"
    result = run_forked(arguments, tmp_path)
    assert result.returncode == 1
    assert result.stderr.endswith("configs/inference.json.\n")


def test_paths_are_taken_as_typed_and_the_id_is_optional(trained, dataset, tmp_path):
    dataset.rename(tmp_path / "2024_01")
    arguments = build_command_line(
        "inference", trained, dataset_dir="2024_01", output_dir="masks#2"
    )
    arguments.remove("inference")
    result = run_forked(arguments, tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "masks#2/images/eye00_seg.png").is_file()


def test_shell_pattern_is_not_cut_to_its_first_file():
    arguments = ["run", "inference", "--config_file=c.json", "--dataset_dir", "a.png"]
    assert get_flag_texts(arguments) == {"config_file": "c.json", "dataset_dir": "a.png"}
    with pytest.raises(UserError, match=r"b\.png belongs to no flag"):
        get_flag_texts([*arguments, "b.png", "--output_dir", "masks"])


def test_weights_are_not_used_under_settings_that_they_do_not_fit(trained, phantoms, tmp_path):
    with pytest.raises(UserError, match=r"another network_def.*Use its own config"):
        run("inference", BUNDLE, phantoms, tmp_path, bundle_root=trained)
    with pytest.raises(UserError, match=r"use \[34, 34\]"):
        run("inference", trained, phantoms, tmp_path, patch_size=[33, 33])
