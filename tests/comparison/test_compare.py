import shutil
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from fault_injection import run_forked
from hybridseg import Segmenter
from hybridseg.comparison.command import compare
from hybridseg.errors import UserError
from hybridseg.training.sampling import ForegroundPatchSampler
from hybridseg.training.trainer import Trainer
from support import (
    FROM_SCRATCH,
    TINY,
    TINY_WNET,
    are_tensors_equal,
    read_csv,
    read_json,
    read_weights,
)

SEG_RES_NET = "SegResNet:init_filters=8,blocks_down=[1,1],blocks_up=[1]"
QUICK = TINY_WNET | {"patch_size": [32, 32], "batch_size": 2}


class NaNConv(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        return super().forward(x) * (np.nan if self.training else 1)


def test_networks_get_the_same_batches_and_one_report(scans, tmp_path, monkeypatch):
    drawn, draw = [], ForegroundPatchSampler.draw
    monkeypatch.setattr(
        ForegroundPatchSampler, "draw", lambda *a: drawn.append(draw(*a)) or drawn[-1]
    )
    names = [
        "nnwnet",
        "nnwnet:fusion=add",
        "dynunet",
        "cotr:widths=[8,12,24],layers=1",
        SEG_RES_NET,
    ]
    flags = TINY_WNET | {"steps_per_epoch": 12}
    page = compare(names, dataset_dir=scans, output_dir=tmp_path, **flags).read_text()
    assert len(drawn) == 12 * len(names)
    assert all(
        a.equal(b)
        for n, batch in enumerate(drawn)
        for a, b in zip(batch, drawn[n % 12], strict=True)
    )

    runs = sorted((tmp_path / "runs").iterdir())
    assert (
        len({(run / name).read_text() for run in runs for name in ("split.json", "plan.json")}) == 2
    )
    assert Segmenter(tmp_path / "runs/dynunet")(min((scans / "imagesTr").iterdir())).shape == (
        20,
        18,
        14,
    )
    assert (tmp_path / "runs/dynunet/docs/README.md").read_text().startswith("# DynUNet: ")
    assert "too few" in page
    assert not (tmp_path / ".hybridseg/cache").exists()

    summary, rows = read_json(tmp_path / "comparison.json"), read_csv(tmp_path / "patients.csv")
    dice = {name: [float(row["dice"]) for row in rows if row["network"] == name] for name in names}
    nnwnet_row = summary["networks"]["nnwnet"]
    assert nnwnet_row["dice"] == pytest.approx(
        read_json(tmp_path / "scores/nnwnet/metrics.json")["mean"]["dice"]
    )
    assert nnwnet_row["steps"] == 12
    assert nnwnet_row["parameters"] < summary["networks"]["nnwnet:fusion=add"]["parameters"]
    assert len(summary["tests"]) == 4 * 10
    test = summary["tests"][3]
    assert test["p"] == pytest.approx(
        stats.ttest_rel(dice[test["first"]], dice[test["second"]]).pvalue, rel=0.01
    )
    assert test["p"] < test["p_corrected"]
    assert all(f"The errors of {name}" in page for name in names)


def test_resumes_takes_more_networks_and_refuses_other_settings(lesions, tmp_path, monkeypatch):
    flags = QUICK | {"dataset_dir": lesions, "epochs": 2}
    compare(["nnwnet", "dynunet"], output_dir=tmp_path / "whole", **flags)
    steps, step = [], Trainer._iteration

    def count_step(*arguments):
        steps.append(len(steps))
        if len(steps) == 7:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "_iteration", count_step)
    with pytest.raises(KeyboardInterrupt):
        compare(["nnwnet", "dynunet"], output_dir=tmp_path / "a", **flags)
    out = shutil.move(tmp_path / "a", tmp_path / "moved")
    compare(["nnwnet", "pda_unet", "dynunet"], output_dir=out, **flags)
    assert len(steps) == 1 + 3 * 4
    assert are_tensors_equal(
        read_weights(out / "runs/dynunet"), read_weights(tmp_path / "whole/runs/dynunet")
    )
    assert len(read_csv(out / "networks.csv")) == 3
    with pytest.raises(UserError, match="seed: not set then, 1 now"):
        compare([SEG_RES_NET], output_dir=out, seed=1, **flags)
    with pytest.raises(UserError, match=r"swin_link: .*224"):
        compare(["swin_link"], output_dir=out, **flags)


def test_divergence_fails_only_that_network(lesions, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn, "NaNConv", NaNConv, raising=False)
    names = ["torch.nn.NaNConv", "BasicUNetPlusPlus:features=[8,8,8,8,8,8],deep_supervision=True"]
    with pytest.raises(UserError, match=r"NaNConv: Training became NaN"):
        compare(names, dataset_dir=lesions, output_dir=tmp_path, **QUICK)
    assert list(read_json(tmp_path / "comparison.json")["networks"]) == names[1:]
    assert "NaNConv: Training became NaN" in (tmp_path / "report.html").read_text()


def test_monais_transformers_train(lesions, tmp_path):
    flags = QUICK | {"patch_size": [64, 64]}
    compare(["SwinUNETR:feature_size=12"], dataset_dir=lesions, output_dir=tmp_path, **flags)
    assert float(read_csv(tmp_path / "networks.csv")[0]["gflops"]) > 0


def test_five_folds_score_every_patient(lesions, tmp_path):
    compare(["dynunet"], dataset_dir=lesions, output_dir=tmp_path, fold="each", **QUICK)
    summary = read_json(tmp_path / "comparison.json")
    assert (summary["patients"], summary["networks"]["dynunet"]["steps"]) == (10, 2)


def test_comparison_accepts_any_bundle_pipeline(phantoms, tmp_path):
    flags = {key: value for key, value in TINY.items() if "#" not in key}
    names = ["pda_unet:widths=[8,16]", "dynunet:deep_supr_output='stack'"]
    compare(names, "pda_unet_retina", dataset_dir=phantoms, output_dir=tmp_path, **flags)
    configs = [read_json(path) for path in tmp_path.glob("runs/*/configs/train.json")]
    assert configs[0].pop("network_def") != configs[1].pop("network_def")
    assert configs[0] == configs[1]
    assert configs[0]["retina_diameter"] == TINY["retina_diameter"]


def test_untrained_encoder_does_not_get_pretrained_learning_rate(ddti, tmp_path):
    flags = FROM_SCRATCH | {"steps_per_epoch": 1, "batch_size": 2}
    compare(
        ["pda_unet:widths=[4,8]"],
        "swin_link_thyroid",
        dataset_dir=ddti,
        output_dir=tmp_path,
        **flags,
    )
    assert read_json(next(tmp_path.glob("runs/*/configs/train.json")))["adam_rates"] == {}


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (["nnwnet", "cotr"], {}, "cotr: is not a 2D network"),
        (["nnwnet", "UNet"], {}, "UNet:channels=...,strides=..."),
        (["nnwnet", "DenseNet121"], {}, "DenseNet121: .*no map"),
        (["nnwnet", "SegResNet:out_channels=5"], {}, "5 outputs, and the data 2 classes"),
        (["nnwnet"], {"epochs": None}, "budget"),
        (["nnwnet"], {"epochs": None, "epochz": 1}, r"--epochs\?"),
        (["nnwnet"], {"fold": "all"}, "nothing could be scored"),
        (["nnwnet"], {"network_def#fusion": "add"}, "is for one network"),
    ],
)
def test_mistakes_are_refused_before_any_training(lesions, tmp_path, names, flags, message):
    with pytest.raises(UserError, match=message):
        compare(names, dataset_dir=lesions, output_dir=tmp_path / "out", **QUICK | flags)
    assert not (tmp_path / "out").exists()


def test_command_line_gives_short_errors(lesions, tmp_path):
    arguments = [sys.executable, "-m", "hybridseg", "compare", "--dataset_dir", lesions, "nnwnet"]
    result = run_forked([*arguments, "--output_dir=2024_01", "--max_minutes", "ten"], tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: --max_minutes must be a number above 0, not ten.\n",
    )
