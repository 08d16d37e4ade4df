"""Tests that need MLflow or ITK. `test_monai_runner_features` runs them in `.venv/label`.

MONAI imports both wherever they are installed, which would add a second to every command.
"""

import numpy as np
import pytest
from mlflow import MlflowClient
from monai.data import ITKReader, NibabelReader
from monai.transforms import LoadImage
from scipy.spatial.transform import Rotation

from hybridseg import Segmenter
from scans import generate_scene, load, save
from support import CHECKOUT, TINY, compute_dice, read_json, run, train


def read_mlflow_metrics(directory):
    client = MlflowClient(f"sqlite:///{directory / 'mlruns.db'}")
    (tracked,) = client.search_runs(client.get_experiment_by_name("monai_experiment").experiment_id)
    return {
        name: [metric.value for metric in client.get_metric_history(tracked.info.run_id, name)]
        for name in tracked.data.metrics
    }


def test_mlflow_records_loss_and_dice_and_leaves_no_trace_in_the_run(
    phantoms, tmp_path, captured_log
):
    trained = train(phantoms, tmp_path / "run", tracking="mlflow")
    metrics, metadata = read_mlflow_metrics(trained), read_json(trained / "configs/metadata.json")
    assert len(metrics["train_loss"]) == TINY["epochs"] * TINY["steps_per_epoch"]
    assert len(metrics["val_dice"]) == len(metrics["dice"]) == TINY["epochs"]
    assert round(max(metrics["val_dice"]), 4) == metadata["eval_metrics"]["val_dice"]
    assert not any("mlflow" in p.read_text().lower() for p in trained.glob("configs/*.json"))
    train(phantoms, trained)
    assert "already finished" in captured_log.text
    scores = run("evaluation", trained, phantoms, tmp_path / "scores", tracking="mlflow")
    assert read_mlflow_metrics(scores)["dice"] == [
        read_json(scores / "metrics.json")["mean"]["dice"]
    ]


@pytest.mark.parametrize("reader", [ITKReader, NibabelReader])
@pytest.mark.parametrize("degrees", [0, 17])
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, -1)])
def test_monai_readers_align_mask_with_scan(reader, degrees, signs, tmp_path):
    image, label, affine = generate_scene(50)
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xz", [degrees, degrees / 2], degrees=True).as_matrix()
    path = save(tmp_path / "scan.nii.gz", image, rotation @ affine * [*signs, 1])
    Segmenter(CHECKOUT / "tests/stored/format_1/volumes/run")(
        path, save_to=tmp_path / "mask.nii.gz"
    )
    scan, mask = (LoadImage(reader=reader())(p) for p in (path, tmp_path / "mask.nii.gz"))
    np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-4)
    assert np.array_equal(scan, load(path))
    assert compute_dice(np.asarray(mask), label) > 0.6
