"""The weights that are stored in 8 bits, and the tools that ship them."""

import shutil
from pathlib import Path

import monai.bundle
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

import generate_bundles
import ship_weights
from compact_weights import compact_weights
from hybridseg import Segmenter
from hybridseg.config.recipes import fill_scalars
from hybridseg.errors import UserError
from hybridseg.io.atomic import write_json
from hybridseg.io.weights import load_training_record, save_state
from hybridseg.runs.layout import METADATA
from support import (
    ACDC,
    AUTO,
    BUNDLE,
    CHECKOUT,
    COTR,
    SYNAPSE,
    THYROID,
    are_tensors_equal,
    compute_dice,
    get_real_data,
    read_json,
    read_weights,
    run,
)

POLYP, SKIN = (CHECKOUT / f"bundles/{name}_segmentation" for name in ("polyp", "skin_lesion"))
ONE_STEP = {"epochs": 1, "steps_per_epoch": 1, "fold": "all", "batch_size": 2}


def test_weights_fit_the_size_limits():
    sizes = [path.stat().st_size for path in CHECKOUT.glob("bundles/*/models/model.pt")]
    assert max(sizes) < 35e6
    assert sum(sizes) < 150e6


@pytest.mark.parametrize("bundle", [POLYP, SKIN], ids=lambda path: path.name)
def test_configs_are_current(bundle):
    for name, text in generate_bundles.generate_files(bundle.name).items():
        assert (bundle / name).read_text("utf-8") == text, "Run tools/generate_bundles."


@pytest.mark.parametrize("bundle", [SKIN, ACDC, COTR, THYROID], ids=lambda path: path.name)
def test_monai_loads_the_compact_weights(bundle):
    network = monai.bundle.load(bundle.name, bundle_dir=bundle.parent)
    assert are_tensors_equal(network.state_dict(), read_weights(bundle))


def test_other_distributions_are_current():
    expected = ship_weights.get_other_distributions()
    assert read_json(SKIN / METADATA)["other_distributions"] == expected


def test_skin_model_refuses_most_colonoscopy_photos(tmp_path):
    photos = sorted(get_real_data("Kvasir-SEG/images").iterdir())[:20]
    write_json(data := tmp_path / "data.json", {"test": list(map(str, photos))})
    with pytest.raises(UserError, match="nearer to those of polyp_segmentation"):
        run("inference", SKIN, data, tmp_path / "masks")
    assert len(list(tmp_path.rglob("*_seg.png"))) <= 5


def test_run_of_a_ready_model_drops_other_distributions(lesions, tmp_path):
    run("training", SKIN, lesions, tmp_path, variant="tiny", **ONE_STEP)
    assert "other_distributions" not in read_json(tmp_path / METADATA)


def test_bundle_name_starts_a_fine_tuning(lesions, tmp_path):
    run("training", AUTO, lesions, tmp_path, init_from=POLYP.name, **ONE_STEP)
    assert read_json(tmp_path / "plan.json")["photo_size"] == [224, 224]
    frozen = "encoder.blocks.0.mlp.fc1.weight"
    assert read_weights(tmp_path)[frozen].equal(read_weights(POLYP)[frozen])


def test_fine_tuning_inherits_the_plan_from_the_inference_config(acdc, tmp_path):
    run("training", ACDC, acdc, tmp_path, init_from=ACDC.name, learning_rate=1e-9, **ONE_STEP)
    assert read_json(tmp_path / "plan.json")["patch_size"] == [112, 112]
    tuned, shipped = read_weights(tmp_path), read_weights(ACDC)
    assert tuned.keys() == shipped.keys()
    kernels = [name for name, tensor in shipped.items() if tensor.ndim > 1]
    assert all(tuned[name].allclose(shipped[name], atol=1e-5) for name in kernels)


def test_fine_tuning_inherits_the_range_of_retina_sizes(phantoms, tmp_path):
    run("training", BUNDLE, phantoms, tmp_path, init_from=BUNDLE.name, **ONE_STEP)
    assert read_json(tmp_path / "configs/inference.json")["max_retina_diameter"] == 840


@pytest.mark.parametrize("bundle", [COTR, SYNAPSE], ids=lambda path: path.name)
def test_organs_of_another_scanner_are_on_their_sides(bundle):
    case = Segmenter(bundle).case(get_real_data("ct_small/ct_3mm.nii.gz"))
    centers = ndimage.center_of_mass(case["pred"] > 0, case["pred"], [1, 3, 8, 2, 6])
    spleen, left_kidney, aorta, right_kidney, liver = apply_affine(case["geometry"].affine, centers)
    assert max(spleen[0], left_kidney[0]) < aorta[0] < min(right_kidney[0], liver[0])


def test_cotr_finds_the_liver_in_a_series_shorter_than_its_window():
    volume, slices = (Segmenter(b)(get_real_data("dicom/ct_series")) for b in (COTR, SYNAPSE))
    assert compute_dice(volume == 6, slices == 6) > 0.8


def test_shipped_bundle_gets_the_plan_of_its_run(trained_cotr, tmp_path, monkeypatch):
    sources = shutil.copytree(generate_bundles.SOURCES, tmp_path / "sources")
    bundle = shutil.copytree(CHECKOUT / "bundles/cotr_btcv", tmp_path / "bundles/cotr_btcv")
    source_run = shutil.copytree(trained_cotr, tmp_path / "run")
    (source_run / "docs/curves.png").touch()
    for name, value in {"SOURCES": sources, "SHIPPED": sources / "shipped"}.items():
        monkeypatch.setattr(generate_bundles, name, value)
    monkeypatch.setattr(generate_bundles, "CHECKOUT", tmp_path)
    monkeypatch.setattr(generate_bundles, "list_bundle_names", lambda: [bundle.name])
    monkeypatch.setattr(generate_bundles, "generate_flag_reference", lambda _: "")
    monkeypatch.setattr(ship_weights, "BUNDLES", bundle.parent)
    ship_weights.ship_weights(source_run, bundle.name)
    expected, actual = (read_json(p / "configs/inference.json") for p in (source_run, bundle))
    for key in ("labels", "widths", "layers", "patch_size", "spacing", "normalisation"):
        assert actual[key] == expected[key]
    assert fill_scalars(read_json(bundle / "configs/train.json"))["widths"] is None
    assert read_weights(bundle).keys() == read_weights(source_run).keys()


def test_compact_weights_keep_values_and_record(tmp_path):
    state = {"large": 0.05 * torch.randn(300, 300), "faint": 1e-3 * torch.randn(300, 300)}
    save_state(source := tmp_path / "source.pt", state, "record")
    compact_weights(source, target := tmp_path / "target.pt")
    for name, tensor in torch.load(target, weights_only=True).items():
        assert (tensor.float() - state[name]).norm() < 0.04 * state[name].norm()
    assert target.stat().st_size < 0.27 * source.stat().st_size
    assert load_training_record(target) == "record"


@pytest.mark.parametrize(
    ("bundle", "data", "case_count", "dice"),
    [
        (POLYP, "Kvasir-SEG_800", 160, 0.894),
        (SKIN, "ISIC-2017_small", 600, 0.845),
        (ACDC, "ACDC", 20, 0.879),
        (SYNAPSE, "BTCV_small", 3, 0.794),
        (COTR, "BTCV_small", 3, 0.843),
        (THYROID, "DDTI", 78, 0.713),
    ],
)
def test_published_score_is_reproduced(bundle, data, case_count, dice, tmp_path):
    summary = read_json(run("evaluation", bundle, get_real_data(data), tmp_path) / "metrics.json")
    assert summary["cases"] == case_count
    assert summary["mean"]["dice"] == pytest.approx(dice, abs=2e-3)


def test_fine_tuning_on_five_photos_beats_training_from_scratch(tmp_path):
    root, names = get_real_data("Kvasir-SEG_800"), read_json(POLYP / "split.json")["validation"]
    cases = [
        {"image": str(root / name), "label": str(root / "masks" / f"{Path(name).stem}.png")}
        for name in list(names)[:25]
    ]
    write_json(data := tmp_path / "data.json", {"training": cases[:5], "validation": cases[5:]})
    flags = {"epochs": 1, "steps_per_epoch": 30, "select_postprocessing": False}
    tuned, scratch = (
        read_json(run("training", AUTO, data, tmp_path / name, **flags, **start) / METADATA)
        for name, start in {"a": {"init_from": POLYP.name}, "b": {"pretrained": False}}.items()
    )
    assert tuned["eval_metrics"]["val_dice"] > scratch["eval_metrics"]["val_dice"] + 0.2
    assert tuned["eval_metrics"]["val_dice"] > 0.86  # The initial weights score 0.88.
