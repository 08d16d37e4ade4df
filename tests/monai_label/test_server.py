"""Against MONAI Label's real server, which serves all bundles side by side."""

import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.error import HTTPError

import nibabel
import numpy as np
import psutil
import pytest
import SimpleITK
import torch
from PIL import Image

from formats import get_itk_affine, make_slices, reorient_volume, save_series
from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.transforms.load import LoadCased
from label_server import Server, import_client, wait_until
from scans import generate_abdomen, generate_heart, generate_scene, load, save
from support import (
    CHECKOUT,
    SETUPS,
    TINY_WNET,
    WNET_3D,
    are_tensors_equal,
    compute_dice,
    list_pairs,
    read_json,
    read_weights,
    run,
    run_process,
)

pytestmark = pytest.mark.xdist_group("label")
VOLUMES = {
    "nnwnet_3d": generate_scene,
    "cotr_btcv": generate_abdomen,
    "doutransnet_synapse": generate_abdomen,
}
VOLUMES |= {"doutransnet_acdc": generate_heart}
QUICK = ("pda_unet_retina", "nnwnet_3d", "cotr_btcv")


@pytest.fixture(scope="module")
def running(request, tmp_path_factory):
    directory, bundles = tmp_path_factory.mktemp("label"), {}
    parameters = (getattr(item, "callspec", None) for item in request.session.items)
    selected = {spec.params.get("bundle") for spec in parameters if spec and spec.id in SETUPS}
    for name, (_, fixture, _) in SETUPS.items():
        if name not in QUICK and CHECKOUT / "bundles" / name not in selected:
            continue
        bundles[name] = directory / name
        source = request.getfixturevalue(fixture) if fixture else CHECKOUT / "bundles" / name
        shutil.copytree(source, bundles[name], ignore=shutil.ignore_patterns("checkpoints"))
    bundles["untrained"] = shutil.copytree(WNET_3D, directory / "untrained")
    bundles["mismatched"] = shutil.copytree(bundles["nnwnet_3d"], directory / "mismatched")
    renamed = {f"x.{name}": tensor for name, tensor in read_weights(bundles["mismatched"]).items()}
    torch.save(renamed, bundles["mismatched"] / "models/model.pt")
    started = Server(directory, bundles)
    yield started
    started.stop()


@pytest.fixture
def server(running):
    """With no images or runs."""
    shutil.rmtree(running.studies / "patient", ignore_errors=True)
    running.client.next_sample("first", {})  # This looks for series again.
    for name in running.client.datastore()["objects"]:
        running.send_request("DELETE", "/datastore/", id=name)
    shutil.rmtree(running.studies / "runs", ignore_errors=True)
    return running


def write_labeled_image(name, data, directory):
    """Write an image and its label: a reoriented volume, or a PNG."""
    if name in VOLUMES:
        image, label, affine = VOLUMES[name](77)
        reoriented = (reorient_volume(a, affine, (2, 0, 1), (-1, 1, -1)) for a in (image, label))
        return [
            save(directory / f"{n}.nii.gz", *grid) for n, grid in zip("ab", reoriented, strict=True)
        ]
    case = LoadCased()(list_pairs(data)[0])
    Image.fromarray(case["original"].T).save(directory / "a.png")
    Image.fromarray(case["label"].T).save(directory / "b.png")
    return directory / "a.png", directory / "b.png"


def make_label_info(*names):
    return [{"name": name, "idx": index} for index, name in enumerate(names, 1)]


@pytest.mark.parametrize(
    "bundle",
    [  # These share their readers and their path through the server with a quick one.
        pytest.param(
            CHECKOUT / "bundles" / name,
            marks=[pytest.mark.slow] * (name not in QUICK),
            id=name,
        )
        for name in SETUPS
    ],
)
def test_info_infer_and_train(bundle, data, server, tmp_path):
    name, served = bundle.name, server.bundles[bundle.name]
    info = server.request_json("GET", "/info/")["models"][name]
    labels = read_json(served / "configs/inference.json")["labels"]
    assert info["labels"] == {text: int(key) for key, text in labels.items() if key != "0"}
    assert info["dimension"] == (3 if name in VOLUMES else 2)

    image, label = write_labeled_image(name, data, tmp_path)
    server.submit("a", image, label)
    (expected,) = run("inference", served, image, tmp_path / "before").glob("*_seg.*")
    before = server.infer(name, "a", tmp_path / expected.name).read_bytes()
    assert before == expected.read_bytes()
    assert LoadCased(None)({"image": image, "label": expected})["label"].any()

    original = read_weights(served)
    result = server.train(name)
    (tuned,) = server.list_runs(name)
    assert (result["decision"], result["served_weights"]) == ("candidate", name)
    assert server.infer(name, "a", tmp_path / expected.name).read_bytes() == before
    (expected,) = run("inference", tuned, image, tmp_path / "after").glob("*_seg.*")
    offered = server.infer(f"{name}_candidate", "a", tmp_path / expected.name)
    assert offered.read_bytes() == expected.read_bytes()
    assert expected.read_bytes() != before
    assert are_tensors_equal(read_weights(served), original)


def test_untrained_bundle_refuses_until_it_is_trained_in_the_background(server, tmp_path):
    server.submit("a", *write_labeled_image("nnwnet_3d", None, tmp_path))
    for model, cause in (("untrained", "no trained weights"), ("mismatched", "another network")):
        with pytest.raises(HTTPError) as refusal:
            server.infer(model, "a", tmp_path / "m.nii.gz")
        assert cause in json.load(refusal.value)["detail"]
    # With what 3D Slicer sends to every trainer.
    options = {
        "max_epochs": 1,
        "device": ["cpu"],
        "val_split": 0.2,
        "multi_gpu": True,
        "run_id": "",
    }
    server.client.train_start("untrained", options | TINY_WNET)
    assert server.request_mask("nnwnet_3d", "a")[0].any()
    while (task := server.client.train_status())["status"] in ("SUBMITTED", "RUNNING"):
        time.sleep(0.2)
    assert task["status"] == "DONE", task["details"]
    assert server.request_json("GET", "/info/")["models"]["untrained"]["labels"] == {
        "class_2": 2,
        "class_300": 300,
    }
    assert load(server.infer("untrained", "a", tmp_path / "m.nii.gz")).shape == (18, 14, 20)


def test_3d_slicer_requests_and_submissions(server, tmp_path):
    image, label = write_labeled_image("nnwnet_3d", None, tmp_path)
    affine, ids = nibabel.load(label).affine, load(label)
    segments = make_label_info("Left block", "right ball", "vessel")  # The last is another model's.
    numbered = save(tmp_path / "c.nii.gz", np.where(ids == 300, 1, ids).astype("u1"), affine)
    server.submit("a", image, numbered, label_info=segments)
    options = {"result_extension": ".nrrd", "result_dtype": "uint8", "quality": ["default", "fast"]}
    mask = SimpleITK.ReadImage(server.infer("nnwnet_3d", "a", tmp_path / "m.nrrd", **options))
    assert get_itk_affine(mask) == pytest.approx(affine, abs=1e-3)
    assert compute_dice(SimpleITK.GetArrayFromImage(mask).T == 300, ids == 300) > 0.8

    fundus, vessels = generate_retina_phantom(0, 128)
    fundus.save(tmp_path / "eye.png")
    as_volume = save(tmp_path / "d.nii.gz", np.array(vessels).T[..., None] // 255, np.eye(4))
    server.submit("eye", tmp_path / "eye.png", as_volume)
    for seed, model in enumerate(("nnwnet_3d", "nnwnet_3d", "pda_unet_retina")):
        server.train(model, seed=seed)
    first, second = server.list_runs("nnwnet_3d")
    assert read_json(second / "configs/metadata.json")["unlearnt_classes"] == []
    parent, tuned = (
        read_json(directory / "configs/metadata.json")["training_range"]["span 0"]
        for directory in (server.bundles["nnwnet_3d"], second)
    )
    assert tuned[0] <= parent[0] < parent[1] <= tuned[1]
    assert not are_tensors_equal(read_weights(first), read_weights(second))
    assert list(read_json(server.list_runs("pda_unet_retina")[0] / "split.json")["train"]) == [
        "eye.png"
    ]


def test_3d_slicer_can_name_and_align_masks(server, tmp_path):
    server.submit("a", *write_labeled_image("cotr_btcv", None, tmp_path))
    asked = {"result_extension": ".nrrd"}
    result = json.loads(
        server.submit_form("POST", "/infer/cotr_btcv", asked, image="a", output="json")
    )
    in_order = sorted(result["label_names"], key=result["label_names"].get)
    labels = server.request_json("GET", "/info/")["models"]["cotr_btcv"]["labels"]
    assert {name: in_order.index(name) + 1 for name in labels} == labels

    fundus, exif = generate_retina_phantom(0, 128)[0], Image.Exif()
    exif[0x0112] = 3
    for name, options in (("dpi", {"dpi": (300, 300)}), ("turned", {"exif": exif})):
        fundus.save(tmp_path / f"{name}.jpg", **options)
        server.submit_form("PUT", "/datastore/", {}, {"file": tmp_path / f"{name}.jpg"}, image=name)
    mask = SimpleITK.ReadImage(server.infer("pda_unet_retina", "dpi", tmp_path / "m.nrrd", **asked))
    assert mask.GetSpacing()[:2] == pytest.approx([25.4 / 300] * 2)
    assert mask.GetDirection() == tuple(np.eye(3).flat)
    default_mask = Image.open(server.infer("pda_unet_retina", "dpi", tmp_path / "m.png"))
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask)[0], default_mask)
    with pytest.raises(HTTPError) as refusal:
        server.infer("pda_unet_retina", "turned", tmp_path / "m.nrrd", **asked)
    assert "EXIF" in json.load(refusal.value)["detail"]


def test_segments_are_never_learnt_under_other_names(server, tmp_path):
    image, label = write_labeled_image("nnwnet_3d", None, tmp_path)
    ids, affine = load(label), nibabel.load(label).affine
    numbered = save(tmp_path / "c.nii.gz", np.where(ids == 300, 1, ids).astype("u1"), affine)
    for names in (("liver", "tumour"), ("left block", "tumour")):
        server.submit("a", image, numbered, label_info=make_label_info(*names))
        with pytest.raises(HTTPError) as refusal:
            server.train("nnwnet_3d")
        assert "tumour, which" in json.load(refusal.value)["detail"]
    server.train("untrained", **TINY_WNET)
    labels = server.request_json("GET", "/info/")["models"]["untrained"]["labels"]
    assert labels == {"left block": 1, "tumour": 2}
    assert not list(server.list_runs("untrained")[0].glob("checkpoints/*.pt"))


def test_clients_see_the_candidate_after_the_default_models(server, tmp_path):
    server.submit("a", *write_labeled_image("nnwnet_3d", None, tmp_path))
    names = list(server.client.info()["models"])
    assert names[: len(server.bundles)] == list(server.bundles)
    # 3D Slicer sends the trainer's config back.
    config = server.request_json("GET", "/info/")["trainers"]["nnwnet_3d"]["config"]
    config |= {"max_epochs": 1, "patient_id_regex": r"^(\w)"}
    reason = server.train("nnwnet_3d", **config)["reason"]
    assert "offered as nnwnet_3d_candidate" in reason
    assert "Too few labels" in reason

    info = server.request_json("GET", "/info/")
    assert list(info["models"]) == [*names, "nnwnet_3d_candidate"]
    default, candidate = info["models"]["nnwnet_3d"], info["models"]["nnwnet_3d_candidate"]
    assert (candidate["type"], candidate["labels"]) == ("segmentation", default["labels"])
    assert info["trainers"]["nnwnet_3d"]["config"]["patient_id_regex"] == r"^(\w)"
    assert reason in candidate["description"]
    assert info["train_stats"]["nnwnet_3d"]["reason"] == reason


def test_info_and_infer_name_the_unlearnt_classes(server, tmp_path):
    server.submit("a", *write_labeled_image("cotr_btcv", None, tmp_path))
    info = server.request_json("GET", "/info/")["models"]["cotr_btcv"]
    assert "pancreas" in info["unlearnt_classes"]
    assert "liver" not in info["unlearnt_classes"]
    assert "pancreas" in info["description"]
    result = server.request_json("POST", "/infer/cotr_btcv", image="a", output="json")
    assert any("never learnt" in note and "pancreas" in note for note in result["notes"])
    metadata = read_json(server.bundles["cotr_btcv"] / "configs/metadata.json")
    assert result["validation_dice"] == metadata["eval_metrics"]["val_dice"]


def test_batch_infer_runs_with_default_options(server, tmp_path):
    image, label = write_labeled_image("nnwnet_3d", None, tmp_path)
    server.submit("b", image, label)
    generate_retina_phantom(0, 128)[0].save(tmp_path / "eye.png")
    (tmp_path / "a_damaged.nii.gz").write_text("No image")
    for file in (tmp_path / "eye.png", tmp_path / "a_damaged.nii.gz"):
        server.submit_form("PUT", "/datastore/", {}, {"file": file})

    results = server.request_json("POST", "/batch/infer/nnwnet_3d", run_sync=True)
    assert results.keys() == {"a_damaged", "b"}
    assert "damaged" in results["a_damaged"]["error"]
    expected = server.infer("nnwnet_3d", "b", tmp_path / "m.nii.gz").read_bytes()
    assert server.send_request("GET", "/datastore/label", label="b", tag="original") == expected
    # 3D Slicer gives the n-th name of a saved mask to id n.
    assert list(results["b"]["params"]["label_names"]).index("left block") + 1 == 300

    with pytest.raises(HTTPError, match="400"):
        server.request_json("POST", "/batch/infer/nnwnet_3d", {"label_tag": "final"}, run_sync=True)
    assert (
        server.send_request("GET", "/datastore/label", label="b", tag="final") == label.read_bytes()
    )


def test_unsupported_requests_are_refused_with_a_reason(server, tmp_path):
    server.submit("a", *write_labeled_image("nnwnet_3d", None, tmp_path))
    for method, path, status, cause in (
        ("POST", "/infer/unknown", 404, "no model 'unknown'"),
        ("POST", "/infer/nnwnet_3d_candidate", 400, "no candidate"),
        ("POST", "/infer/wsi_v2/nnwnet_3d", 400, "Whole-slide"),
        ("PUT", "/model/nnwnet_3d", 405, "never replaced"),
        ("DELETE", "/model/nnwnet_3d", 405, "never replaced"),
    ):
        with pytest.raises(HTTPError) as refusal:
            server.send_request(method, path, image="a")
        assert refusal.value.code == status
        assert cause in json.load(refusal.value)["detail"]
    expected = (server.bundles["nnwnet_3d"] / "models/model.pt").read_bytes()
    assert server.send_request("GET", "/model/nnwnet_3d") == expected


def upload_scene(server, directory, flips=(1, 1, 1)):
    """Upload a scene as "a", and return its label and affine."""
    image, label, affine = generate_scene(77)
    label = reorient_volume(label, affine, (0, 1, 2), flips)[0]
    image, affine = reorient_volume(image, affine, (0, 1, 2), flips)
    server.client.upload_image(str(save(directory / "a.nii.gz", image, affine)), "a")
    return label, affine


def find_center(mask):
    return np.argwhere(mask).mean(0).round().astype(int).tolist()


def test_deepedit_keeps_concurrent_clients_apart_and_undoes_removed_clicks(server, tmp_path):
    label, _ = upload_scene(server, tmp_path)
    before, _ = server.request_mask("nnwnet_3d", "a")
    ball, block = find_center(label == 2), find_center(label == 300)
    requests = [{"background": [ball], "left block": []}, {"right ball": [block]}]

    def send_clicks(clicks):
        return server.request_mask("nnwnet_3d_deepedit", "a", **clicks)

    with ThreadPoolExecutor(2) as pool:
        (erased, result), (renamed, _) = pool.map(send_clicks, requests)
    assert (erased[*ball], erased[*block], renamed[*ball], renamed[*block]) == (0, 300, 2, 2)
    assert list(result["label_names"]).index("left block") + 1 == 300
    for clicks, cause in (
        ({"right ball": [[20, 0, 0]]}, "outside the image"),
        ({"tumour": [ball]}, "no class for the clicks of tumour"),
    ):
        with pytest.raises(import_client().MONAILabelClientException, match=cause):
            send_clicks(clicks)
    assert np.array_equal(send_clicks({"background": []})[0], before)


def test_deepgrow_needs_no_weights_and_follows_the_slice_order(server, tmp_path):
    label, _ = upload_scene(server, tmp_path, flips=(-1, 1, 1))
    corners = np.argwhere(label == 2)
    roi = np.stack([corners.max(0), corners.min(0)], 1).ravel().tolist()
    mask, result = server.request_mask("untrained_deepgrow", "a", label="ball", roi=roi)
    assert compute_dice(mask == 1, label == 2) > 0.8
    assert result["label_names"] == {"ball": 1}

    config = server.client.info()["models"]["nnwnet_3d_deepgrow"]["config"]
    clicks = {"label": "Right ball", "foreground": [[1, 2, 0]]}
    stored, _ = server.request_mask("nnwnet_3d_deepgrow", "a", **clicks)
    clicks |= {key: values[0] for key, values in config.items()}  # As 3D Slicer sends them.
    reversed_mask, _ = server.request_mask("nnwnet_3d_deepgrow", "a", **clicks)
    assert (stored[1, 2, [0, -1]].tolist(), reversed_mask[1, 2, [0, -1]].tolist()) == (
        [1, 0],
        [0, 1],
    )
    assert stored[*find_center(label == 2)] == 1


def test_scribbles_correct_the_segment_that_the_client_has(server, tmp_path):
    """The scan is left-handed, so 3D Slicer sends the label map with its slices reversed."""
    label, affine = upload_scene(server, tmp_path, flips=(-1, 1, 1))
    x, y, z = find_center(label == 2)
    values = np.where(np.indices(label.shape)[1] < y - 1, label == 2, 0).astype("u1") * 2
    values[:3, :3, :3], values[x - 1 : x + 2, y + 1, z], values[0, 0, :2] = 2, 4, 3
    names = ["left block", "right ball", "background_scribbles", "foreground_scribbles"]
    mask, _ = server.request_mask(
        "nnwnet_3d_scribbles",
        "a",
        save(tmp_path / "s.nii.gz", *reorient_volume(values, affine, (0, 1, 2), (1, 1, -1))),
        label_info=[{"name": name, "id": value} for value, name in enumerate(names, 1)],
        selected_label_name="right ball",
        roi=[],
    )
    assert mask[values == 4].all()
    assert not mask[values == 3].any()
    assert compute_dice(mask == 1, label == 2) > 0.8 > compute_dice(values == 2, label == 2)


def test_clicks_on_a_2d_image_are_column_row_and_zero(server, tmp_path):
    generate_retina_phantom(0, 128)[0].save(tmp_path / "eye.png")
    server.client.upload_image(str(tmp_path / "eye.png"), "eye")
    before, _ = server.request_mask("pda_unet_retina", "eye")
    point = np.argwhere((before == 1) & (before.transpose(1, 0, 2) == 0))[40].tolist()
    after, _ = server.request_mask("pda_unet_retina_deepgrow", "eye", background=[point], slice=0)
    assert after[*point] == 0
    assert compute_dice(after == 1, before == 1) > 0.8


def test_uncertainty_strategy_offers_each_client_another_image(server, tmp_path):
    for seed in range(3):
        image, _, affine = generate_scene(seed)
        server.client.upload_image(str(save(tmp_path / "x.nii.gz", image, affine)), f"s{seed}")
    scores = server.request_json(
        "POST", "/scoring/uncertainty", {"model": "nnwnet_3d"}, run_sync=True
    )
    expected = sorted(scores["nnwnet_3d"], key=lambda n: -scores["nnwnet_3d"][n]["uncertainty"])
    samples = [server.client.next_sample("uncertainty", {"model": "nnwnet_3d"}) for _ in range(3)]
    assert [sample["id"] for sample in samples] == expected
    assert server.client.next_sample("uncertainty", {"model": "pda_unet_retina"}) == {}


def test_dicom_series_is_segmented_labelled_twice_and_trained_on(server, tmp_path):
    image, label, affine = generate_scene(77)
    series = save_series(server.studies / "patient/ct 1.2", make_slices(image, affine))
    sample = server.client.next_sample("random", {})
    name = sample["id"]
    assert name == "patient__ct 1.2"
    assert np.array_equal(load(sample["path"]), image)
    assert nibabel.load(sample["path"]).affine == pytest.approx(affine)
    (expected,) = run("inference", server.bundles["nnwnet_3d"], series, tmp_path).glob("*_seg.*")
    assert np.array_equal(server.request_mask("nnwnet_3d", name)[0], load(expected))

    first = save(tmp_path / "first.nii.gz", label * 0, affine)
    (raw := tmp_path / "label.bin").write_bytes(label.astype("<u2").tobytes("F"))
    for path in (first, raw):
        server.client.save_label(name, str(path))
    (archived,) = server.studies.glob(f".replaced_labels/{name}/*/*.nii.gz")
    assert archived.read_bytes() == first.read_bytes()
    assert np.array_equal(load(server.client.download_label(name, "final")), label)
    assert server.train("nnwnet_3d")["left_out"] == []
    with pytest.raises(HTTPError, match="400"):
        server.send_request("DELETE", "/datastore/", id=name)


@pytest.mark.slow
def test_killed_server_resumes_its_training_and_scores_again(trained_3d, tmp_path):
    bundles, name = {trained_3d.name: trained_3d}, trained_3d.name
    options = {"max_epochs": 8, "steps_per_epoch": 15, "val_interval": 1}
    server = Server(tmp_path, bundles)
    try:
        for seed in range(100, 111):
            image, label, affine = generate_scene(seed)
            server.client.upload_image(str(save(tmp_path / "x.nii.gz", image, affine)), f"s{seed}")
            if seed < 110:
                server.client.save_label(
                    f"s{seed}", str(save(tmp_path / "y.nii.gz", label, affine))
                )
        server.client.train_start(name, options)
        wait_until(lambda: server.client.info()["train_stats"][name].get("epoch", 0) >= 2)
        stats = server.client.info()["train_stats"][name]
        assert (stats["status"], stats["total_epochs"]) == ("running", 8)
        assert stats["eval"]["metrics"]["val_left block_dice"] > 0.5
    finally:
        server.stop()

    server = Server(tmp_path, bundles, MONAI_LABEL_AUTO_UPDATE_SCORING="true")
    try:
        assert server.client.info()["train_stats"][name]["status"] == "stopped"
        result = server.request_json("POST", f"/train/{name}", options, run_sync=True)
        assert (result["resumed"], result["weights"], result["status"]) == (True, "0001", "idle")
        assert wait_until(lambda: server.client.next_sample("uncertainty", {})["uncertainty"])
    finally:
        server.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has SCHED_IDLE")
def test_background_scoring_has_the_idle_policy_and_stops_with_the_server(trained_3d, tmp_path):
    (tmp_path / "studies").mkdir()
    write_labeled_image("nnwnet_3d", None, tmp_path / "studies")
    server = Server(tmp_path, {"": trained_3d}, MONAI_LABEL_AUTO_UPDATE_SCORING="true")
    try:
        children = psutil.Process(server.process.pid).children
        (scoring,) = wait_until(lambda: [p for p in children() if "scoring" in p.cmdline()])
        assert os.sched_getscheduler(scoring.pid) == os.SCHED_IDLE
        assert os.sched_getscheduler(server.process.pid) == os.SCHED_OTHER
        scoring.suspend()  # So that it cannot finish by itself.
        server.process.terminate()
        assert not psutil.wait_procs([scoring], timeout=60)[1]
    finally:
        with suppress(psutil.NoSuchProcess):
            server.stop()


def test_only_this_machine_and_no_other_site_is_served(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {(s.laddr.ip, s.raddr.ip if s.raddr else s.laddr.ip) for s in sockets} == {
        ("127.0.0.1",) * 2
    }
    for header in ({"Origin": "http://example.org"}, {"Host": "example.org"}):
        with pytest.raises(HTTPError, match="403"):
            server.send_request("GET", "/datastore/", headers=header)
    assert server.send_request(
        "GET", "/info/", headers={"Origin": f"http://127.0.0.1:{server.port}"}
    )


STOCK = """import shutil, sys
from monailabel.tasks.infer.bundle import BundleInferTask
mask, _ = BundleInferTask(sys.argv[1], {})({"image": sys.argv[2], "device": "cpu"})
shutil.move(mask, "m.nii.gz")
"""


@pytest.mark.slow
def test_monai_label_bundle_task_aligns_mask(running, trained_3d, tmp_path):
    image, _ = write_labeled_image("nnwnet_3d", None, tmp_path)
    result = run_process(
        [CHECKOUT / ".venv/label/bin/python", "-c", STOCK, trained_3d, image], tmp_path
    )
    assert result.returncode == 0, result.stderr
    expected = nibabel.load(run("inference", trained_3d, image, tmp_path / "out") / "a_seg.nii.gz")
    assert np.array_equal(load(tmp_path / "m.nii.gz"), expected.dataobj)
    assert nibabel.load(tmp_path / "m.nii.gz").affine == pytest.approx(expected.affine, abs=1e-3)
