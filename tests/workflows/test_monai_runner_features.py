"""The Model Zoo's habits: several config files, tracking, a metadata file and a logging file."""

import json

import monai.bundle
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fault_injection import run_forked
from hybridseg.errors import UserError
from support import (
    BUNDLE,
    CHECKOUT,
    TINY,
    build_command_line,
    get_config_path,
    read_json,
    run,
    run_process,
    train,
)

LOGGING_CONFIG = """
[loggers]
keys=root
[handlers]
keys=file
[formatters]
keys=
[logger_root]
level=INFO
handlers=file
[handler_file]
class=FileHandler
args=('job.log', 'a')
"""


@pytest.mark.parametrize("order", [("training", "evaluation"), ("evaluation", "training")])
def test_train_and_evaluate_configs_together_score(trained, phantoms, tmp_path, order):
    files = [str(get_config_path(command, trained)) for command in order]
    paths = {"dataset_dir": str(phantoms), "output_dir": str(tmp_path / "together")}
    monai.bundle.run("evaluation", config_file=files, **paths)
    alone = run("evaluation", trained, phantoms, tmp_path / "alone")
    assert read_json(tmp_path / "together/metrics.json") == read_json(alone / "metrics.json")
    with pytest.raises(RuntimeError) as error:
        monai.bundle.run("evaluation", config_file=files, epochs=3, **paths)
    assert "--epochs is not a flag" in str(error.value.__cause__)
    (overlay := tmp_path / "overlay.json").write_text('{"validate#postprocessing": null}')
    with pytest.raises(RuntimeError) as error:
        monai.bundle.run("evaluation", config_file=[*files, str(overlay)], **paths)
    assert "validate#postprocessing has no effect" in str(error.value.__cause__)


@pytest.mark.slow
def test_mlflow_and_itk_checks_pass_in_the_environment_that_has_them(tmp_path):
    python, path = CHECKOUT / ".venv/label/bin/python", CHECKOUT / "tests/check_mlflow_and_itk.py"
    result = run_process([python, "-m", "pytest", path, "--basetemp", tmp_path], CHECKOUT)
    assert result.returncode == 0, result.stdout


def test_tensorboard_handler_records_loss_and_dice(phantoms, tmp_path):
    handler = {"_target_": "TensorBoardStatsHandler", "log_dir": "$@output_dir + '/events'"}
    handler["output_transform"] = "$monai.handlers.from_engine(['loss'], first=True)"
    trained = train(phantoms, tmp_path / "run", overlay={"+train#handlers": [handler]})
    events = EventAccumulator(str(trained / "events")).Reload()
    assert (len(events.Scalars("Loss")), len(events.Scalars("val_dice"))) == (8, 2)


def test_meta_file_sets_the_name_authors_and_copyright(phantoms, tmp_path):
    expected = {
        "name": "Vessels #2",
        "authors": "Imaging Core",
        "copyright": "(c) Lab",
        "version": "2.3.0",
    }
    (path := tmp_path / "metadata.json").write_text(json.dumps(expected))
    trained = train(phantoms, tmp_path / "run", meta_file=path)
    assert expected.items() <= read_json(trained / "configs/metadata.json").items()
    assert "Imaging Core" in (trained / "docs/README.md").read_text()
    with pytest.raises(UserError, match="blank or a mask"):
        run("inference", BUNDLE, phantoms / "labels/eye00.png", tmp_path / "masks", meta_file=path)


def test_job_without_a_terminal_logs_each_epoch_and_any_error(phantoms, tmp_path):
    (tmp_path / "logging.conf").write_text(LOGGING_CONFIG)
    flags = {"dataset_dir": phantoms, "output_dir": "run", "logging_file": "logging.conf"} | TINY
    refused = run_forked(build_command_line("training", BUNDLE, fold=9, **flags), tmp_path)
    finished = run_forked(build_command_line("training", BUNDLE, **flags), tmp_path)
    lines = (tmp_path / "job.log").read_text().splitlines()
    assert refused.stderr.strip() in lines
    assert sum(line.startswith("Epoch ") and "validation Dice" in line for line in lines) == 2
    assert (finished.returncode, finished.stderr) == (0, "")
