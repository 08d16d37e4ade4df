"""The interface that MONAI's tools and applications require of every bundle."""

import itertools
import shutil

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from monai.bundle import ConfigParser
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject
from PIL import Image

from generate_bundles import SHIPPED
from hybridseg import Segmenter
from hybridseg.config.recipes import fill_scalars
from hybridseg.errors import UserError
from hybridseg.runs.layout import CONFIG_FILES, NOT_SHARED
from hybridseg.sharing.export import export_bundle
from hybridseg.transforms.load import LoadCased
from scans import generate_abdomen, load, save
from support import (
    are_tensors_equal,
    each_bundle,
    get_config_path,
    get_real_data,
    get_setup,
    list_pairs,
    read_json,
    read_weights,
    run,
)

pytestmark = each_bundle


def test_configs_agree_on_shared_keys(bundle, ready):
    overlay = SHIPPED / f"{bundle.name}.json"
    shipped_keys = {key.partition("#")[0] for key in read_json(overlay)} if overlay.exists() else ()
    for directory in (bundle, ready):
        configs = [fill_scalars(read_json(get_config_path(c, directory))) for c in CONFIG_FILES]
        for first, second in itertools.combinations(configs, 2):
            for key in (first.keys() & second.keys()) - {*NOT_SHARED}:
                is_shipped = directory == bundle and "training" in first and key in shipped_keys
                assert is_shipped or first[key] == second[key], key
        formats = read_json(directory / "configs/metadata.json")["network_data_format"]
        assert formats["outputs"]["pred"]["channel_def"] == configs[0]["labels"]
    assert formats["inputs"]["image"]["spatial_shape"] == configs[0]["patch_size"]


def test_has_the_standard_properties(bundle, ready, data):
    for directory, command, kind in ((bundle, "training", "train"), (ready, "inference", "infer")):
        workflow = monai.bundle.create_workflow(
            config_file=str(get_config_path(command, directory)),
            workflow_type=kind,
            dataset_dir=str(data),
        )
        assert workflow.check_properties() == []


def test_network_matches_its_metadata(bundle, ready):
    for directory in {bundle, ready}:
        files = get_config_path("inference", directory), directory / "configs/metadata.json"
        monai.bundle.verify_net_in_out("network_def", *map(str, files[::-1]), n=2)


@pytest.mark.parametrize("kind", ["train", "inference"])
def test_load_returns_the_trained_weights(ready, kind, tmp_path):
    shutil.copytree(ready, tmp_path / "shared")
    network = monai.bundle.load("shared", bundle_dir=tmp_path, workflow_type=kind)
    assert are_tensors_equal(network.state_dict(), read_weights(ready))


def test_config_components_reproduce_runner_mask(ready, data, tmp_path):
    """MONAI Label uses these four keys, with no runner and no evaluator."""
    image = list_pairs(data)[0]["image"]
    parser = ConfigParser(
        read_json(get_config_path("inference", ready)) | {"bundle_root": str(ready)}
    )
    network = parser.get_parsed_content("network_def")
    network.load_state_dict(read_weights(ready))
    case = parser.get_parsed_content("preprocessing")({"image": image})
    with torch.no_grad():
        case["pred"] = parser.get_parsed_content("inferer")(case["image"][None], network.eval())[0]
    mask = parser.get_parsed_content("postprocessing")(case)["pred"]

    (written,) = run("inference", ready, image, tmp_path).glob("*_seg.*")
    assert mask.dtype == (np.uint8 if mask.max() < 256 else np.int32)
    assert mask.any()
    assert np.array_equal(mask, LoadCased(None)({"image": image, "label": written})["label"])


def test_trains_on_lists_of_files_without_a_directory(bundle, data, tmp_path):
    cases = list_pairs(data)
    lists = {"train#dataset#data": cases[:4], "validate#dataset#data": cases[4:6]}
    run("training", bundle, None, tmp_path, **get_setup(bundle)[2], **lists)
    held_out = read_json(tmp_path / "split.json")["validation"]
    assert list(held_out) == [case["image"].rsplit("/", 1)[1] for case in cases[4:6]]
    assert not any(str(data) in path.read_text() for path in tmp_path.rglob("*.json"))


@pytest.mark.filterwarnings("ignore:No hash value")
def test_metadata_fits_the_zoos_schema(bundle, ready):
    for directory in {bundle, ready}:
        schema = get_real_data("meta_schema_20240725.json")
        monai.bundle.verify_metadata(str(directory / "configs/metadata.json"), str(schema))


@pytest.mark.filterwarnings("ignore:.*The retina is only")
def test_python_call_gives_the_runners_mask(ready, data, tmp_path, monkeypatch):
    segmenter, images = Segmenter(ready), [case["image"] for case in list_pairs(data)[:2]]
    written = [
        min(run("inference", ready, i, tmp_path / str(n)).glob("*_seg.*"))
        for n, i in enumerate(images)
    ]
    monkeypatch.delattr("hybridseg.inference.evaluator.load_weights")
    for image, path in zip(images, written, strict=True):
        mask = segmenter(image, save_to=tmp_path / path.name)
        assert np.array_equal(mask, Image.open(path) if path.suffix == ".png" else load(path))
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(UserError, match="nowhere: cannot be read"):
        segmenter("nowhere")


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tool", ["export", "ckpt_export", pytest.param("onnx_export", marks=pytest.mark.slow)]
)
def test_export_matches_pytorch_output(bundle, ready, tool, tmp_path):
    if bundle.name == "doutransnet_synapse":
        pytest.skip("it has doutransnet_acdc's network")
    files = {"config_file": "configs/inference.json", "meta_file": "configs/metadata.json"}
    files = {
        key: str(ready / name) for key, name in (files | {"ckpt_file": "models/model.pt"}).items()
    }
    if tool == "export":
        path = export_bundle(ready, tmp_path / "model.pt2")
        with pytest.raises(UserError, match="exists"):
            export_bundle(ready, path)
    else:
        getattr(monai.bundle, tool)(
            "network_def", path := str(tmp_path / "exported.model"), **files
        )
    parser = ConfigParser(read_json(get_config_path("inference", ready)))
    (network := parser.get_parsed_content("network_def").eval()).load_state_dict(
        read_weights(ready)
    )
    image = torch.randn(1, parser.get("in_channels", 1), *parser["patch_size"])
    if tool == "export":
        logits = torch.export.load(path).module()(image)
    elif tool == "ckpt_export":
        logits = torch.jit.load(path)(image)
    else:
        session = onnxruntime.InferenceSession(path)
        logits = torch.from_numpy(
            session.run(None, {session.get_inputs()[0].name: image.numpy()})[0]
        )
    torch.testing.assert_close(logits, network(image), atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*executing")
@pytest.mark.slow
def test_federated_rounds_train_and_score_the_global_weights(bundle, ready, data):
    local = {"dataset_dir": str(data), "fold": 0, "steps_per_epoch": 2, "learning_rate": 1e-4}
    client = MonaiAlgo(str(ready), train_kwargs=dict(local), eval_kwargs=dict(local))
    client.initialize()
    shared = read_weights(ready)
    for _ in range(2):
        client.train(ExchangeObject(weights=shared))
        sent = client.get_weights()
        assert sent.statistics["num_executed_iterations"] == 2
        kernels = [name for name, tensor in shared.items() if tensor.ndim > 1]
        assert all(sent.weights[name].any() for name in kernels[:3])
        shared = {name: tensor + sent.weights[name] for name, tensor in shared.items()}
    first, second = client.trainer.history
    assert first["learning_rate"] == second["learning_rate"] > 0
    blank = {name: torch.zeros_like(tensor) for name, tensor in shared.items()}
    scores = [client.evaluate(ExchangeObject(weights=w)).metrics["dice"] for w in (shared, blank)]
    assert scores[0] > 0.2 > scores[1]
    client.finalize()


def write_other_task(directory, volumes, channels):
    """Write a data set with three classes that no bundle has, and ``channels`` channels."""
    for seed in range(3):
        image, label, affine = generate_abdomen(seed)
        label = (label == 1) * np.uint8(7) + (label == 6) * np.uint8(9)
        files = {f"images/{seed}_{n:04}": (image + 1000) // (6 + n) for n in range(channels)}
        for name, values in (files | {f"labels/{seed}": label}).items():
            if volumes:
                save(directory / f"{name}.nii", values, affine)
            else:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                plane = Image.fromarray(values[..., 15].clip(0, 255).astype("u1"))
                plane.resize((132, 108), Image.Resampling.NEAREST).save(directory / f"{name}.png")
    return directory


def test_fine_tuning_on_another_task_loads_matching_tensors(bundle, ready, tmp_path, captured_log):
    parent_config, before = read_json(get_config_path("training", ready)), read_weights(ready)
    channels = 2 if "in_channels" in parent_config else 1  # PDA-UNet always uses the green channel.
    data = write_other_task(
        tmp_path / "data", parent_config.get("image_kind") == "volume", channels
    )
    flags = {"steps_per_epoch": 1, "epochs": 1, "learning_rate": 1e-12, "batch_size": 2}
    flags |= {"patches": [16]} if "patches" in parent_config else {}
    after = read_weights(run("training", bundle, data, tmp_path / "run", init_from=ready, **flags))
    kernels = [name for name, tensor in after.items() if tensor.ndim > 1]
    fresh = [name for name in kernels if after[name].shape != before[name].shape]
    assert (kernels[0] in fresh) == (channels == 2)
    assert 0 < len(fresh) < len(kernels) / 3
    assert all(name in captured_log.text for name in fresh)
    assert all(after[k].allclose(before[k], atol=1e-6) for k in kernels if k not in fresh)


def test_fine_tuning_fails_if_no_tensor_matches(bundle, data, tmp_path):
    torch.save({"head.bias": torch.zeros(4), "other": torch.zeros(3, 3)}, tmp_path / "other.pt")
    flags = get_setup(bundle)[2] | {"init_from": tmp_path / "other.pt"}
    with pytest.raises(UserError, match=r"other\.pt: these are the weights of another network"):
        run("training", bundle, data, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()
