import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image

import hybridseg
from hybridseg import Segmenter, UserError, networks
from hybridseg.__main__ import main
from hybridseg.workflows.short_commands import build_runner_arguments
from scans import generate_scene, load, save
from support import BUNDLE, CHECKOUT, TINY_AUTO, compute_dice, list_pairs, read_weights

NOTEBOOK = CHECKOUT / "docs/examples/train_and_score.ipynb"


@pytest.fixture(scope="module")
def segmenter(trained_3d):
    return Segmenter(trained_3d)


def test_volume_in_memory_gives_the_mask_of_its_file(segmenter, tmp_path):
    image, label, affine = generate_scene(20)
    scan = nibabel.Nifti1Image(image, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    scan.to_filename(path := tmp_path / "scan.nii.gz")
    expected, values = segmenter(path, save_to=tmp_path / "file.nii.gz"), load(path)
    assert compute_dice(expected, values > 300) > 0.5 > (label > 0).mean()

    mask = segmenter(scan, save_to=tmp_path / "memory.nii.gz")
    np.testing.assert_array_equal(mask.dataobj, expected)
    np.testing.assert_array_equal(mask.affine, scan.affine)
    assert (tmp_path / "memory.nii.gz").read_bytes() == (tmp_path / "file.nii.gz").read_bytes()
    mask = segmenter(itk := SimpleITK.ReadImage(path))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(mask).T, expected)
    assert mask.IsSameImageGeometryAs(itk)
    for array in (values, [values], torch.from_numpy(values).float()[None]):
        np.testing.assert_array_equal(segmenter(array, scan.affine), expected)


def test_input_that_does_not_fit_the_model_is_refused(segmenter, tmp_path):
    image, _, affine = generate_scene(20)
    with pytest.raises(UserError, match=r"tells left from right\. Pass affine"):
        segmenter(image)
    with pytest.raises(UserError, match="takes only volumes"):
        segmenter(Image.new("L", (9, 9)))
    with pytest.raises(UserError, match="A file states its own geometry"):
        segmenter(path := save(tmp_path / "scan.nii.gz", image, affine), affine)
    with pytest.raises(UserError, match="not written by hybridseg"):
        segmenter(image, affine, save_to=path)
    with pytest.raises(UserError, match="Did you mean nnwnet_hippocampus"):
        Segmenter("nnwnet_hipocampus")


def test_probabilities_agree_with_the_mask(segmenter):
    image, _, affine = generate_scene(20)
    assert segmenter.predict(image, affine).probabilities is None
    prediction = segmenter.predict(image, affine, probabilities=True)
    np.testing.assert_allclose(prediction.probabilities.sum(0), 1, atol=1e-5)
    most_probable = np.array(list(segmenter.labels))[prediction.probabilities.argmax(0)]
    assert compute_dice(most_probable, prediction.mask) > 0.95
    assert (most_probable == prediction.mask).mean() > 0.995
    assert 0 < prediction.uncertainty < 1
    volumes = {row["class_id"]: row["ml"] for row in prediction.measurements}
    assert volumes == pytest.approx({i: 0.012 * (prediction.mask == i).sum() for i in (2, 300)})


def test_cine_in_memory_gives_its_cardiac_function(trained_acdc, acdc):
    segmenter, path = Segmenter(trained_acdc), min(acdc.rglob("*_4d.nii.gz"))
    prediction = segmenter.predict(load(path), nibabel.load(path).affine, probabilities=True)
    np.testing.assert_array_equal(prediction.mask, segmenter(path))
    assert prediction.probabilities.shape == (4, *prediction.mask.shape)
    diastole, systole = (prediction.mask == 3).sum((0, 1, 2))
    expected = 100 * (1 - systole / diastole)
    assert prediction.cardiac_function.lv_ef_percent == pytest.approx(expected)


def test_2d_image_in_memory_gives_the_mask_of_its_file(trained_2d, lesions):
    labels = {"0": "background", "1": "vessel"}
    segmenter = Segmenter(trained_2d, pixel_spacing_mm=0.5, labels=labels)
    path = list_pairs(lesions)[0]["image"]
    expected, pixels = segmenter(path), np.array(Image.open(path))
    assert 0.1 < expected.mean() < 0.4
    for image in (Image.open(path), pixels, torch.from_numpy(pixels).permute(2, 0, 1) / 255):
        np.testing.assert_array_equal(segmenter(image), expected)
    prediction = segmenter.predict(pixels, probabilities=True)
    assert compute_dice(prediction.probabilities[1] > 0.5, expected) > 0.99
    assert prediction.measurements[0]["mm2"] == expected.sum() / 4
    assert [row["class"] for row in prediction.vessel_measurements] == ["vessel"]


def test_notebook_trains_and_scores(tmp_path, monkeypatch, captured_log):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
        if "parameters" in cell["metadata"].get("tags", ()):
            variables["training_flags"] = TINY_AUTO | {"steps_per_epoch": 30, "learning_rate": 0.03}
    run, scores, result = (variables[name] for name in ("run", "scores", "result"))
    assert [row["class"] for row in scores.cases] == [variables["segmenter"].labels[1]] * 2
    assert scores.mean["dice"] == pytest.approx(np.mean([r["dice"] for r in scores.cases]), 1e-4)
    assert run.validation_dice == run.metrics["val_dice"] > 0.1
    written = np.array(Image.open(result.masks[scores.cases[0]["case"]]))
    np.testing.assert_array_equal(written, variables["prediction"].mask)
    assert written.sum() in [row["pixels"] for row in result.measurements]


@pytest.mark.parametrize("command", [hybridseg.train, hybridseg.segment, hybridseg.evaluate])
def test_functions_raise_user_error(command, phantoms, tmp_path):
    with pytest.raises(UserError, match="nowhere: no such"):
        command(BUNDLE.name, tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(UserError, match="Did you mean --device"):
        command(BUNDLE.name, phantoms, tmp_path / "out", devise="cpu")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file"):
        command(BUNDLE.name, phantoms, tmp_path / "file/out")


def test_networks_are_importable_and_loadable():
    assert all(issubclass(getattr(networks, name), torch.nn.Module) for name in networks.__all__)
    network = hybridseg.load_network(BUNDLE.name)
    assert type(network) is networks.PDAUNet
    assert not network.training
    name, weight = next(network.named_parameters())
    assert weight.equal(read_weights(BUNDLE)[name])


def test_short_command_runs_the_bundle_runner(trained_2d, lesions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "overlay.json").write_text('{"save_uncertainty": true}')
    arguments = ["hybridseg", "segment", str(trained_2d), list_pairs(lesions)[0]["image"]]
    flags = ["--config_file", "overlay.json", "--save_probabilities"]
    monkeypatch.setattr(sys, "argv", [*arguments, "2024_01 #1, a=b", *flags])
    main()
    assert len(list((tmp_path / "2024_01 #1, a=b").glob("*.png"))) == 3
    monkeypatch.setattr(sys, "argv", [*arguments, "masks", "--devise", "cpu"])
    with pytest.raises(SystemExit, match="Error: --devise is not a flag"):
        main()


def test_short_command_takes_paths_as_flags_and_refuses_a_glob():
    positional = build_runner_arguments("training", ["nnwnet_2d", "a", "b"])
    assert positional == build_runner_arguments("training", ["nnwnet_2d", "a", "--output_dir=b"])
    with pytest.raises(UserError, match="expected BUNDLE DATASET_DIR OUTPUT_DIR"):
        build_runner_arguments("inference", [BUNDLE.name, "a.png", "b.png", "masks"])


@pytest.mark.slow
def test_importing_a_network_does_not_import_the_library():
    source = "import sys; from hybridseg.networks import PDAUNet; assert 'monai' not in sys.modules"
    subprocess.run([sys.executable, "-c", source], check=True)
