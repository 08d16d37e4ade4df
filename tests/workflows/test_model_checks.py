"""The distribution check, channel names and the training outcome, through the commands."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import data as samples

from hybridseg import Segmenter
from hybridseg.errors import UserError
from hybridseg.transforms.channel_order import is_informative, match_channels
from scans import generate_scene, load, save
from support import BUNDLE, WNET_3D, read_csv, read_json, run, train_wnet

LABELS = {"0": "background", "2": "*ball*", "7": "cyst", "300": "![x](x.png)"}


def write_two_channels(directory, seeds, names, order=(0, 1)):
    for seed in seeds:
        image, label, affine = generate_scene(seed)
        for index, channel in enumerate(np.stack([image, 500 - image])[list(order)]):
            save(directory / f"imagesTr/s{seed}_{index:04}.nii.gz", channel, affine)
        save(directory / f"labelsTr/s{seed}.nii.gz", label, affine)
    description = {"labels": LABELS, "channel_names": dict(enumerate(names))}
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


@pytest.fixture(scope="module")
def failed_run(build_once):
    """Two steps of training on two named channels. No label has the class ``cyst``."""
    data = build_once(
        "two_channels", lambda path: write_two_channels(path, range(5), ["T1", "FLAIR"])
    )
    return build_once("failed_run", lambda path: train_wnet(WNET_3D, data, path))


def test_failed_training_is_recorded_in_metadata_and_card(failed_run):
    outcome = read_json(failed_run / "configs/metadata.json")["training_outcome"]
    assert (outcome["failed"], outcome["steps"], outcome["planned_steps"]) == (True, 2, 2500)
    card = (failed_run / "docs/README.md").read_text()
    assert "failed to learn" in card
    assert "2 of the 2,500 planned steps" in card
    assert f"--max_minutes {outcome['required_minutes']} " in card
    assert "2 &#42;ball&#42;, 7 cyst, 300 !&#91;x&#93;(x.png)" in card


def test_reports_of_a_failed_model_state_its_dice(failed_run, tmp_path):
    data = write_two_channels(tmp_path / "data", [9], ["T1", "FLAIR"])
    dice = read_json(failed_run / "configs/metadata.json")["eval_metrics"]["val_dice"]
    masks = run("inference", failed_run, data, tmp_path / "masks")
    assert all(f"{dice:.4f}" in row["notes"] for row in read_csv(masks / "measurements.csv"))
    scores = run("evaluation", failed_run, data, tmp_path / "scores")
    assert f"validation Dice is {dice:.4f}" in (scores / "report.html").read_text()
    segmenter = Segmenter(failed_run)
    assert (segmenter.validation_dice, segmenter.unlearnt_classes) == (dice, ["cyst"])
    with (
        pytest.warns(UserWarning, match="failed to learn"),
        pytest.warns(UserWarning, match="never learnt cyst"),
    ):
        segmenter(sorted(data.glob("imagesTr/*")))


def test_channels_are_reordered_by_name_or_refused(failed_run, tmp_path):
    def infer(name, names, order, **flags):
        data = write_two_channels(tmp_path / "a/b" / name, [9], names, order)
        masks = run("inference", failed_run, data / "imagesTr", tmp_path / "masks" / name, **flags)
        return load(masks / "s9_seg.nii.gz")

    expected = infer("same", ["T1", "FLAIR"], (0, 1))
    assert np.array_equal(infer("swapped", ["t2f", "T1w"], (1, 0)), expected)
    undeclared = infer("undeclared", ["nonCT", "nonCT"], (1, 0), refuse_unfamiliar=False)
    assert not np.array_equal(undeclared, expected)
    with pytest.raises(UserError, match=r"dataset\.json names its channels T2, T1, but .* FLAIR"):
        infer("other", ["T2", "T1"], (1, 0))
    assert np.array_equal(infer("other", ["T2", "T1"], (1, 0), refuse_unfamiliar=False), expected)

    segmenter, files = Segmenter(failed_run), sorted(tmp_path.glob("a/b/swapped/imagesTr/*"))
    for listed in (files, files[::-1]):
        assert np.array_equal(segmenter.case(listed)["pred"], expected)
    channels_last = np.stack([load(file) for file in files], -1)
    one_file = save(files[0].with_name("both.nii.gz"), channels_last, generate_scene(9)[2])
    assert np.array_equal(segmenter.case(one_file)["pred"], expected)


def test_channel_names_match_across_spellings():
    decathlon, brats = ["FLAIR", "T1w", "t1gd", "T2w"], ["t1c", "t1n", "t2f", "t2w"]
    assert match_channels(brats, decathlon) == ([2, 1, 0, 3], True)
    assert match_channels(["T2"], ["T1"]) == ([0], False)
    names = (["T1"], ["MRI"], ["image", "image"], ["CT", "PET"])
    assert list(map(is_informative, names)) == [True, False, False, True]


def test_retina_weights_refuse_another_kind_before_and_after_fine_tuning(phantoms, tmp_path):
    Image.fromarray(samples.grass()).save(foreign := tmp_path / "grass.png")
    flags = {"init_from": BUNDLE, "epochs": 1, "steps_per_epoch": 1, "retina_diameter": 122}
    tuned = run("training", BUNDLE, phantoms, tmp_path / "run", **flags)
    for bundle in (BUNDLE, tuned):
        with pytest.raises(UserError, match=r"grass\.png: .*another kind"):
            run("inference", bundle, foreign, tmp_path / "masks")
    run("inference", tuned, foreign, tmp_path / "masks", refuse_unfamiliar=False)
    assert "another kind" in read_csv(tmp_path / "masks/measurements.csv")[0]["notes"]


def test_evaluation_scores_and_flags_an_image_of_another_kind(tmp_path):
    for name, values in (("images", samples.grass()), ("labels", samples.grass() > 200)):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(values[:128, :128]).save(tmp_path / "data" / name / "grass.png")
    scores = run("evaluation", BUNDLE, tmp_path / "data", tmp_path / "scores", quality="fast")
    assert read_json(scores / "metrics.json")["cases"] == 1
    assert "another kind" in (scores / "report.html").read_text()


def test_run_with_only_a_training_range_still_checks_it(failed_run, tmp_path):
    old_run = shutil.copytree(failed_run, tmp_path / "run")
    metadata = read_json(old_run / "configs/metadata.json")
    del metadata["training_distribution"], metadata["training_outcome"]
    (old_run / "configs/metadata.json").write_text(json.dumps(metadata))
    image, _, affine = generate_scene(9)
    values, segmenter = np.stack([image, 500 - image], -1), Segmenter(old_run)
    assert segmenter.case(save(tmp_path / "a.nii", values, affine))["pred"].shape == image.shape
    with pytest.raises(UserError, match="voxel spacing is 16 mm"):
        segmenter.case(save(tmp_path / "a.nii", values, affine * [8, 8, 8, 1]))
