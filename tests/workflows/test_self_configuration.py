"""The nnWNet bundles, from a directory of scans to masks and scores."""

import csv
import json
import shutil

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from hybridseg.errors import UserError
from hybridseg.hardware import PRECISIONS
from hybridseg.training.trainer import Trainer
from hybridseg.transforms.load import LoadCased
from scans import LABELS, generate_scene, load, save, write_scans
from support import (
    WNET_2D,
    WNET_3D,
    are_tensors_equal,
    compute_dice,
    read_json,
    read_weights,
    run,
    train_wnet,
)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_new_scan_gets_the_data_sets_ids_on_its_grid(trained_3d, tmp_path):
    image, label, affine = generate_scene(77, (36, 30, 20), (1.1, 1.2, 2.1))
    orientation = [[2, -1], [0, 1], [1, -1]]
    scan, truth = (
        nibabel.Nifti1Image(v, affine).as_reoriented(orientation) for v in (image, label)
    )
    save(tmp_path / "in/a/b.nii", scan.get_fdata() * 3, scan.affine)
    (tmp_path / "in/broken.nii.gz").write_text("no scan")
    for _ in range(2):  # The second run does not list the mask as an input.
        with pytest.raises(UserError, match=r"no mask:\n[^\n]*broken.nii.gz[^\n]*$"):
            run("inference", trained_3d, tmp_path / "in", tmp_path / "in")
    (mask,) = map(nibabel.load, (tmp_path / "in").rglob("*_seg*"))
    assert np.allclose(mask.affine, scan.affine)
    rows = read_rows(tmp_path / "in/measurements.csv")
    for class_id, row in zip((2, 300), rows, strict=True):
        predicted = mask.get_fdata() == class_id
        assert compute_dice(predicted, truth.get_fdata() == class_id) > 0.85
        assert float(row["ml"]) == pytest.approx(predicted.sum() * 1.1 * 1.2 * 2.1 / 1000, rel=1e-4)


def test_evaluation_scores_held_out_scans_in_millimeters(trained_3d, scans, tmp_path):
    summary = read_json(run("evaluation", trained_3d, scans, tmp_path / "a") / "metrics.json")
    assert (summary["cases"], summary["distance_unit"]) == (2, "mm")
    assert summary["mean"]["dice"] > 0.9
    for path in (scans / "labelsTr").iterdir():
        save(tmp_path / "masks" / path.name, np.roll(load(path), 2, 2), nibabel.load(path).affine)
    directory = run("evaluation", WNET_3D, scans, tmp_path / "b", pred_dir=tmp_path / "masks")
    summary = read_json(directory / "metrics.json")
    assert (summary["cases"], summary["classes"]["left block"]["hd"]) == (10, 6)


def test_2d_images_of_any_size(trained_2d, lesions, tmp_path):
    assert read_json(trained_2d / "plan.json")["photo_size"] == [32, 32]
    summary = read_json(run("evaluation", trained_2d, lesions, tmp_path) / "metrics.json")
    assert summary["mean"]["dice"] > 0.9


def test_each_network_refuses_the_other_kind_of_image(
    trained_2d, trained_3d, lesions, scans, tmp_path
):
    with pytest.raises(UserError, match="nnwnet_2d"):
        train_wnet(WNET_3D, lesions, tmp_path / "run")
    with pytest.raises(UserError, match="only photos"):
        run("inference", trained_2d, scans / "imagesTr/scan_00.nii.gz", tmp_path)
    with pytest.raises(UserError, match="holds no volumes"):
        run("inference", trained_3d, lesions, tmp_path)
    with pytest.raises(UserError, match="no trained weights"):
        run("inference", WNET_3D, scans, tmp_path)


@pytest.mark.slow
def test_2d_network_learns_volumes(scans, tmp_path):
    directory = train_wnet(
        WNET_2D, scans, tmp_path / "run", steps_per_epoch=100, learning_rate=0.02
    )
    mask = (
        run("inference", directory, scans / "imagesTr/scan_00.nii.gz", tmp_path)
        / "scan_00_seg.nii.gz"
    )
    assert compute_dice(load(mask), load(scans / "labelsTr/scan_00.nii.gz")) > 0.85


def test_channels_in_one_file_or_several_train_and_predict_alike(tmp_path):
    for seed in range(3):
        image, label, affine = generate_scene(seed)
        channels = [image, image[::-1]]
        save(tmp_path / f"4d/imagesTr/s{seed}.nii.gz", np.stack(channels, -1), affine)
        for number, channel in enumerate(channels):
            save(tmp_path / f"raw/imagesTr/s{seed}_{number:04}.nii.gz", channel, affine)
        for name in ("4d", "raw"):
            save(tmp_path / f"{name}/labelsTr/s{seed}.nii.gz", label, affine)
    (tmp_path / "raw/dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    runs = [
        train_wnet(WNET_3D, tmp_path / name, tmp_path / f"run_{name}") for name in ("4d", "raw")
    ]
    assert are_tensors_equal(*map(read_weights, runs))
    masks = [
        run("inference", runs[0], tmp_path / n / "imagesTr", tmp_path / f"m{n}")
        for n in ("4d", "raw")
    ]
    assert np.array_equal(*(load(directory / "s1_seg.nii.gz") for directory in masks))
    formats = read_json(runs[0] / "configs/metadata.json")["network_data_format"]
    assert formats["inputs"]["image"]["num_channels"] == 2
    with pytest.raises(UserError, match=r"has 1 channel.*takes 2"):
        run("inference", runs[0], tmp_path / "raw/imagesTr/s1_0001.nii.gz", tmp_path / "one")
    (tmp_path / "4d/dataset.json").write_text('{"modality": {"0": "T2", "1": "T1"}}')
    reordered = run("inference", runs[1], tmp_path / "4d/imagesTr", tmp_path / "reordered")
    assert not np.array_equal(*(load(path / "s1_seg.nii.gz") for path in (reordered, masks[0])))
    (tmp_path / "4d/dataset.json").write_text('{"modality": {"0": "FLAIR", "1": "T1"}}')
    with pytest.raises(UserError, match="names its channels FLAIR, T1, but the model takes T1, T2"):
        run("evaluation", runs[1], tmp_path / "4d", tmp_path / "scores")


def test_gray_2d_images_as_channels(tmp_path):
    for kind in ("imagesTr", "labelsTr"):
        (tmp_path / "data" / kind).mkdir(parents=True)
    for seed in range(3):
        image, label, _ = generate_scene(seed)
        for number in range(2):
            gray = Image.fromarray((image[..., 6 + number] // 2).astype(np.uint8))
            gray.save(tmp_path / f"data/imagesTr/c{seed}_{number:04}.png")
        Image.fromarray(label[..., 7] == 2).save(tmp_path / f"data/labelsTr/c{seed}.png")
    directory = train_wnet(WNET_2D, tmp_path / "data", tmp_path / "run")
    masks = run("inference", directory, tmp_path / "data", tmp_path / "masks")
    assert sorted(path.name for path in masks.rglob("*.png")) == [f"c{n}_seg.png" for n in range(3)]


def test_all_bad_cases_are_reported_together(scan_copy, tmp_path):
    _, label, affine = generate_scene(0)
    labels = sorted((scan_copy / "labelsTr").iterdir())
    save(labels[0], label, affine + np.eye(4, k=3) * 30)
    save(labels[1], label, affine * [-1, 1, 1, 1])
    save(labels[2], label, affine * [1, 1, 2, 1])
    save(labels[3], label[1:], affine)
    save(labels[4], label + (label == 2).astype(np.int16), affine)
    labels[5].unlink()
    save(scan_copy / "imagesTr/scan_06.nii.gz", np.stack([label] * 2, -1), affine)
    save(labels[7], generate_scene(7)[1], affine + 1e-4 * np.eye(4, k=1))  # Only rounded.
    with pytest.raises(UserError) as refusal:
        train_wnet(WNET_3D, scan_copy, tmp_path / "new/run")
    lines = sorted(str(refusal.value).splitlines()[1:], key=lambda line: line.split("scan_")[1])
    causes = ["by 30 mm", "directions", "2×2×6 mm", "19×18×14", ": 3.", "no label", "2 channels"]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 7
    assert not (tmp_path / "new").exists()


def test_plan_can_be_edited_and_flags_override_it(trained_3d, scans, tmp_path):
    plan = read_json(trained_3d / "plan.json") | {"spacing": [3, 3, 3], "batch_size": 5}
    (tmp_path / "mine.json").write_text(json.dumps(plan))
    directory = train_wnet(
        WNET_3D, scans, tmp_path / "run", plan=tmp_path / "mine.json", batch_size=3
    )
    for name in ("plan.json", "configs/train.json"):
        assert (
            read_json(directory / name)["spacing"],
            read_json(directory / name)["batch_size"],
        ) == (
            [3] * 3,
            3,
        )
    assert read_json(directory / "configs/inference.json")["spacing"] == [3, 3, 3]
    for invalid_flags, message in (
        ({"spacng": 1}, "Did you mean spacing"),
        ({"spacing": 0}, "above 0"),
    ):
        (tmp_path / "mine.json").write_text(json.dumps(invalid_flags))
        with pytest.raises(UserError, match=f"mine.json.*{message}"):
            train_wnet(WNET_3D, scans, tmp_path / "other", plan=tmp_path / "mine.json")


def test_fine_tuning_takes_over_the_plan(trained_3d, tmp_path):
    data = write_scans(tmp_path / "finer", range(20, 25), shape=(40, 36, 28), spacing=(1, 1, 1.5))
    flags = {"init_from": trained_3d, "epochs": 1, "steps_per_epoch": 2, "learning_rate": 1e-4}
    directory = run("training", WNET_3D, data, tmp_path / "run", **flags)
    assert read_json(directory / "plan.json")["spacing"] == [3, 2, 2]
    assert read_json(directory / "configs/metadata.json")["eval_metrics"]["val_dice"] > 0.8


@pytest.mark.parametrize("bundle", [WNET_2D, WNET_3D], ids=["2d", "3d"])
def test_paper_recipe_runs_on_thick_slices(bundle, tmp_path):
    data = write_scans(tmp_path / "data", range(5), shape=(30, 26, 6), spacing=(1.5, 1.5, 8))
    plan = read_json(train_wnet(bundle, data, tmp_path / "run", recipe="paper") / "plan.json")
    dims = len(plan["spacing"])
    assert plan["spacing"] == [8, 1.5, 1.5][-dims:]
    assert plan["mirror_axes"] == list(range(dims))
    assert plan["strides"][0] == [1, 2, 2][-dims:]
    assert (
        read_json(run("evaluation", tmp_path / "run", data, tmp_path) / "metrics.json")["cases"]
        == 1
    )


def test_resumed_run_keeps_plan_and_cache_and_matches_uninterrupted_run(
    scans, tmp_path, monkeypatch
):
    flags, step = {"epochs": 3, "widths": None, "steps_per_epoch": 2}, Trainer._iteration
    unbroken = train_wnet(WNET_3D, scans, tmp_path / "unbroken", **flags)

    def crash_step(self, engine, batch):
        if self.state.iteration == 4:
            raise UserError("crash")
        return step(self, engine, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_iteration", crash_step)
        with pytest.raises(UserError, match="crash"):
            train_wnet(WNET_3D, scans, tmp_path / "run", **flags)
    assert list((tmp_path / "run/checkpoints/cache").iterdir())
    monkeypatch.setattr("hybridseg.planning.costs.PER_STEP", -9)  # As on a much faster machine.
    assert are_tensors_equal(
        read_weights(train_wnet(WNET_3D, scans, tmp_path / "run", **flags)), read_weights(unbroken)
    )
    assert not (tmp_path / "run/checkpoints/cache").exists()


def test_cache_follows_content_and_settings(scan_copy, tmp_path, monkeypatch):
    reads, read = [], LoadCased.__call__
    monkeypatch.setattr(LoadCased, "__call__", lambda *both: reads.append(1) or read(*both))

    def count_reads(name, **flags):
        reads.clear()
        flags |= {"cache_dir": tmp_path / "cache", "fold": "all"}
        train_wnet(WNET_3D, scan_copy, tmp_path / name, **flags)
        return len(reads)

    assert (count_reads("a"), count_reads("b")) == (20, 0)
    assert are_tensors_equal(read_weights(tmp_path / "a"), read_weights(tmp_path / "b"))
    assert count_reads("c", spacing=[3, 3, 3]) == 10
    _, label, affine = generate_scene(99)
    save(scan_copy / "labelsTr/scan_03.nii.gz", label, affine)
    assert count_reads("d") == 2
    for path in (tmp_path / "cache").glob("*.bin"):
        path.write_bytes(b"cut short")
    assert count_reads("e") == 10


def test_cross_validation_trains_each_fold_and_builds_ensemble(scans, tmp_path):
    flags = {"fold": "each", "steps_per_epoch": 3, "learning_rate": 0.02}
    flags |= {"select_postprocessing": False}  # The scores must be those of the folds.
    single_fold = read_weights(
        train_wnet(WNET_3D, scans, tmp_path / "run/folds/3", **flags | {"fold": 3})
    )
    directory = train_wnet(WNET_3D, scans, tmp_path / "run", **flags)
    held_out = [read_json(directory / f"folds/{n}/split.json")["validation"] for n in range(5)]
    assert sorted(name for fold in held_out for name in fold) == sorted(
        read_json(directory / "split.json")["train"]
    )
    fold_rows = read_rows(
        run("evaluation", directory / "folds/3", scans, tmp_path / "one") / "cases.csv"
    )
    with pytest.raises(UserError, match="no training to resume"):
        train_wnet(WNET_3D, scans, directory, **flags | {"fold": 0})

    shutil.rmtree(directory / "folds")
    network = monai.bundle.load("run", bundle_dir=tmp_path)
    assert are_tensors_equal(network.members[3].state_dict(), single_fold)
    crossed = run("evaluation", directory, scans, tmp_path / "all", quality="fast")
    summary = read_json(crossed / "metrics.json")
    stated = read_json(directory / "configs/metadata.json")["eval_metrics"]["val_dice"]
    assert summary["cases"] == 10
    assert summary["mean"]["dice"] == pytest.approx(stated, abs=2e-4)
    rows = read_rows(run("evaluation", directory, scans, tmp_path / "again") / "cases.csv")
    assert [row for row in rows if row["case"] in held_out[3]] == fold_rows
    masks = run("inference", directory, scans / "imagesTr/scan_00.nii.gz", tmp_path / "masks")
    assert set(np.unique(load(masks / "scan_00_seg.nii.gz"))) <= set(map(int, LABELS))
    assert "cross-validated" in (directory / "docs/README.md").read_text().lower()
    gently = {"fold": 0, "init_from": directory, "learning_rate": 1e-9}
    tuned = read_weights(train_wnet(directory, scans, tmp_path / "single", **gently))
    torch.testing.assert_close(tuned["stem.0.weight"], network.members[0].stem[0].weight.detach())


def test_fine_tuning_under_a_runs_config_takes_other_channels(trained_3d, tmp_path):
    for seed in range(2):
        image, label, affine = generate_scene(seed)
        save(tmp_path / f"data/images/{seed}.nii", np.stack([image, -image], -1), affine)
        save(tmp_path / f"data/labels/{seed}.nii", label, affine)
    flags = {"init_from": trained_3d, "epochs": 1, "steps_per_epoch": 2, "fold": "all"}
    directory = run("training", trained_3d, tmp_path / "data", tmp_path / "run", **flags)
    assert len(read_json(directory / "plan.json")["normalisation"]) == 2


def test_fp16_gives_the_masks_of_fp32(trained_3d, scans, tmp_path):
    image = scans / "imagesTr/scan_00.nii.gz"
    directories = (
        run("inference", trained_3d, image, tmp_path / p, precision=p) for p in PRECISIONS
    )
    exact, *others = (load(directory / "scan_00_seg.nii.gz") for directory in directories)
    assert exact.any()
    assert all(np.mean(exact == other) > 0.999 for other in others)


def test_corrected_mask_is_never_replaced(trained_3d, scans, tmp_path):
    path = (
        run("inference", trained_3d, scans / "imagesTr/scan_00.nii.gz", tmp_path)
        / "scan_00_seg.nii.gz"
    )
    mask, corrected = nibabel.load(path), load(path)
    corrected[0] = 2
    nibabel.Nifti1Image(corrected, mask.affine, mask.header).to_filename(path)
    run("inference", trained_3d, scans / "imagesTr/scan_00.nii.gz", tmp_path)
    assert np.array_equal(load(path), corrected)
    assert len(list(tmp_path.glob("*_seg.nii.gz"))) == 2


def test_single_slices_are_planes_whatever_their_thickness(tmp_path):
    data = write_scans(tmp_path / "data", range(5), shape=(32, 32, 1), spacing=(1.5, 1.5, 1))
    directory = train_wnet(WNET_2D, data, tmp_path / "run")
    assert read_json(directory / "plan.json")["patch_size"] == [32, 32]
    rows = read_rows(run("inference", directory, data, tmp_path / "masks") / "measurements.csv")
    assert all(float(row["mm2"]) == 2.25 * int(row["pixels"]) for row in rows)
    with pytest.raises(UserError, match="single slices"):
        train_wnet(WNET_3D, data, tmp_path / "other")


def test_other_id_is_not_mapped_to_the_only_class(scan_copy, tmp_path):
    for number, path in enumerate(sorted((scan_copy / "labelsTr").iterdir())):
        save(path, (load(path) == 2) * np.int16(2 if number else 1), nibabel.load(path).affine)
    with pytest.raises(UserError, match=r"scan_00.nii.gz: holds ids"):
        train_wnet(WNET_3D, scan_copy, tmp_path / "run", labels={"0": "background", "2": "ball"})


@pytest.mark.parametrize(
    "flag", [{"in_channels": 4}, {"photo_size": [16, 16]}, {"configuration": "2d"}]
)
def test_flags_that_could_have_no_effect_are_refused(scans, tmp_path, flag):
    with pytest.raises(UserError, match=next(iter(flag))):
        train_wnet(WNET_3D, scans, tmp_path / "run", **flag)


def test_cases_of_one_name_are_all_remembered(scans, tmp_path):
    listed = [
        {"id": "t1", "image": str(path), "label": str(scans / "labelsTr" / path.name)}
        for path in (scans / "imagesTr").iterdir()
    ]
    train_wnet(
        WNET_3D, None, tmp_path, **{"train#dataset#data": listed, "validate#dataset#data": []}
    )
    assert len(read_json(tmp_path / "split.json")["train"]) == 10
