import re
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import accuracy, accuracy_plot, inference, large_ct, training
from benchmarks.pipelines import HybridsegPipeline, time_stages
from benchmarks.stock import StockNetworkOnly, select_stock_pipeline
from benchmarks.subjects import Subject
from hybridseg.data.layouts import LabeledDataset
from support import CHECKOUT, each_setup, run_process


@pytest.mark.slow
def test_demo_ends_with_reports_that_exist(tmp_path):
    result = run_process(
        [sys.executable, CHECKOUT / "tools/demo.py", "--output_dir", "out"], tmp_path
    )
    assert result.returncode == 0, result.stderr
    reports = [re.search(r"/.*", line)[0] for line in result.stdout.splitlines()[-4:]]
    assert all(Path(report).is_file() for report in reports)


FAST = {"quality": "fast", "precision": "auto", "device": "cpu"}


@pytest.fixture
def subject(bundle, ready, data, tmp_path):
    return Subject(ready, data, 1, tmp_path, 1, FAST)


@each_setup
@pytest.mark.slow
def test_benchmark_baseline_matches_hybridseg_masks(subject):
    directories = []
    for pipeline_class in (
        HybridsegPipeline,
        select_stock_pipeline(subject.settings),
        StockNetworkOnly,
    ):
        directories.append(subject.create_directory())
        time_stages(
            pipeline_class,
            subject.run,
            subject.full_inference_flags,
            subject.images,
            directories[-1],
        )
    for stock_directory, min_agreement in zip(directories[1:], (99, 99.8), strict=True):
        equal, hybridseg_dice, _ = re.findall(
            r"[\d.]+", inference.compare_masks(subject, [directories[0], stock_directory])
        )
        assert float(equal) > min_agreement
        assert float(hybridseg_dice) > 0.1


@each_setup
@pytest.mark.parametrize("build", [training.build_hybridseg_trainer, training.build_stock_trainer])
def test_benchmarks_trainers_take_equal_batches(subject, build):
    config = training.build_config(subject)
    batch = next(iter(build(config).data_loader))
    assert len(batch["image"]) == len(batch["label"]) == config["batch_size"]
    assert list(batch["image"].shape[2:]) == config["patch_size"]


@pytest.mark.parametrize("build", [training.build_hybridseg_trainer, training.build_stock_trainer])
def test_benchmark_measures_a_training_rate(trained, phantoms, build, tmp_path):
    rate, _ = training.measure_rate(Subject(trained, phantoms, 1, tmp_path, 1, FAST), build, 0.1)
    assert rate > 0


@pytest.mark.slow
def test_benchmark_times_every_interface(trained_3d, scans, tmp_path):
    (row,) = inference.compare_equal_work(Subject(trained_3d, scans, 1, tmp_path, 1, FAST))
    assert row.count("|") == inference.EQUAL_WORK_HEADING.count("|")
    assert len(re.findall(r"\d\.\dx", row)) == 3


@pytest.mark.slow
def test_accuracy_benchmark_trains_each_method_once(scans, tmp_path):
    budgets = [(accuracy.AUTO, 0.1), (accuracy.DYNUNET, 0.1)]
    rows = list(accuracy.measure_accuracy(scans, budgets, tmp_path, "cpu"))
    results = accuracy.read_results(tmp_path)
    assert [(result.method, result.minutes) for result in results] == budgets
    assert all(result.step_count > 0 and 0 < result.dice <= 1 for result in results)
    accuracy_plot.draw_results(results, tmp_path / "accuracy.png")
    assert (tmp_path / "accuracy.png").stat().st_size > 0

    (weights := tmp_path / scans.name / f"{accuracy.AUTO}_0.1/run/models/model.pt").unlink()
    assert list(accuracy.measure_accuracy(scans, budgets, tmp_path, "cpu")) == rows
    assert not weights.exists()


@pytest.mark.filterwarnings("ignore:align_corners")
@pytest.mark.parametrize("spacing", [(2.0, 1.5, 1.5), (7.0, 6.0, 6.0)])
def test_restored_mask_matches_invertd(btcv, tmp_path, spacing):
    arguments = (
        LabeledDataset(btcv, image_kind="volume").get_cases("train")[0],
        spacing,
        tmp_path / "scores.npy",
    )
    large_ct._write_scores(*arguments)
    masks = [
        build_restorer(*arguments)()
        for build_restorer in (large_ct._build_hybridseg_restorer, large_ct._build_stock_restorer)
    ]
    assert set(np.unique(masks[0])) >= {0, 1, 2, 3, 6}
    assert large_ct._measure_differences(*arguments, *masks)[1] < 1e-4
    assert large_ct._measure_differences(*arguments, masks[0], np.roll(masks[1], 1, 0))[1] > 1
