"""Plans that keep their labels: flips, resolution, crops, windows and fine-tuning."""

import json
import shutil
from collections import UserDict

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from hybridseg.config.resolution import load_config
from hybridseg.config.stored_values import get_run_values
from hybridseg.config.training_setup import resolve_training
from hybridseg.data.cache import Cache
from hybridseg.errors import UserError
from hybridseg.io.atomic import write_json
from hybridseg.planning.costs import Machine
from hybridseg.planning.laterality import has_lateral_name
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.preprocess import Preprocessd
from hybridseg.workflows.segmenter import Segmenter
from scans import generate_scene, save
from support import WNET_2D, WNET_3D, read_json, run, train_wnet

COTR, DOUTRANSNET, SWIN_LINK = (
    WNET_2D.with_name(name) for name in ("cotr_btcv", "doutransnet_acdc", "swin_link_thyroid")
)
KIDNEYS = ("left kidney", "right kidney")


@pytest.fixture(autouse=True)
def _use_fixed_machine(monkeypatch):
    monkeypatch.setattr(Machine, "from_device", lambda *_: Machine(1, 2**36, 2))


def draw_balls(shape, *balls):
    """Return a label map from (class id, center, radius) tuples."""
    label, grid = np.zeros(shape, np.uint8), np.moveaxis(np.indices(shape), 0, -1)
    for class_id, center, radius in balls:
        label[((grid - center) ** 2).sum(-1) < radius**2] = class_id
    return label


def render_image(label):
    noise = np.random.default_rng(int(label.sum())).integers(0, 20, label.shape)
    return (60 + 80 * (label > 0) + noise).astype(np.uint8)


def render_ct(label, *class_values):
    image = np.array([-60, *class_values])[label] + render_image(label) % 20
    image[:, :3] = -1000
    return image.astype(np.int16)


def write_dataset(directory, labels, names=(), render=render_image, channel_name=None):
    for index, label in enumerate(labels):
        for part, values in (("images", render(label)), ("labels", label)):
            (directory / part).mkdir(parents=True, exist_ok=True)
            if label.ndim == 3:
                save(directory / part / f"{chr(97 + index)}.nii", values, np.eye(4))
            else:
                tifffile.imwrite(directory / part / f"{chr(97 + index)}.tif", values.T)
    description = {"labels": dict(enumerate(["background", *names]))} if names else {}
    description |= {"channel_names": {0: channel_name}} if channel_name else {}
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


def resolve_config(bundle, dataset_directory, parent=None, **flags):
    """Return the training config after planning, without training."""
    flags = {"dataset_dir": str(dataset_directory), "fold": "all", "max_minutes": 5} | flags
    config = load_config(bundle, "training", flags)
    setup = resolve_training(config, Cache(dataset_directory.parent / "cache"), parent=parent)
    return setup.config.bind({"resolved_plan": UserDict(setup.plan)})


def write_run(directory, bundle, dataset_directory, **flags):
    """Write the files of a run that fine-tuning takes its plan from."""
    config = resolve_config(bundle, dataset_directory, **flags)
    shutil.copytree(bundle / "configs", directory / "configs", ignore=lambda *_: ["defaults.json"])
    write_json(directory / "configs/train.json", get_run_values(config))
    write_json(directory / "plan.json", dict(config["resolved_plan"]))
    return directory


def resample_label(config, case_index):
    case = config["preprocessing"](config["split"].train[case_index])
    return case["grid"].apply_to_labels(case["label"], len(config["labels"]))


def generate_pairs(offsets=(-12, 10, -4, 14, -10, 3)):
    return [
        draw_balls((64, 16, 16), (1, (28 + x, 8, 8), 3.5), (2, (36 + x, 8, 8), 3.5))
        for x in offsets
    ]


def generate_lesions(size=300, radii=(50, 51, 52, 2.5)):
    return [draw_balls((size, size), (1, (size // 2, size // 2), radius)) for radius in radii]


def generate_cells(seed, size=256, margin=0):
    centers = np.random.default_rng(seed).uniform(0, size, (16, 2))
    distances = KDTree(centers).query(np.moveaxis(np.indices((size, size)), 0, -1), k=2)[0]
    return np.pad((distances[..., 1] - distances[..., 0] > 3).astype(np.uint8), margin)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        *(([name], True) for name in ("kidney_left", "Parotid_L", "leftLung", "rein gauche")),
        (["LV", "RV"], True),
        (["hipL", "hipR"], True),
        (["L1", "L2", "cleft", "bright spot", "liver", "rectum"], False),
    ],
)
def test_lateral_names(names, expected):
    assert has_lateral_name(names) == expected


@pytest.mark.parametrize(
    ("bundle", "expected"), [(WNET_3D, [0, 1]), (COTR, [0, 1]), (DOUTRANSNET, [0])]
)
def test_order_within_each_case_excludes_a_flip(bundle, expected, tmp_path):
    data = write_dataset(tmp_path / "data", generate_pairs(), ("spleen", "stomach"))
    assert resolve_config(bundle, data)["mirror_axes"] == expected


@pytest.mark.parametrize(
    ("names", "expected"), [(KIDNEYS, [0, 1]), ((), [0, 1]), (("benign", "malignant"), [0, 1, 2])]
)
def test_cases_with_one_class_each_are_judged_by_name(names, expected, tmp_path):
    labels = [draw_balls((16, 16, 16), (1 + n % 2, (8, 8, 8), 4 + n / 4)) for n in range(4)]
    data = write_dataset(tmp_path / "data", labels, names)
    assert resolve_config(WNET_3D, data)["mirror_axes"] == expected


def test_paper_recipes_never_swap_twins(tmp_path):
    data = write_dataset(tmp_path / "data", generate_pairs(), KIDNEYS)
    for bundle in (WNET_3D, COTR):
        assert resolve_config(bundle, data, recipe="paper")["mirror_axes"] == [0, 1]
    with pytest.raises(UserError, match="left kidney and right kidney into each other"):
        resolve_config(DOUTRANSNET, data, recipe="paper")


@pytest.mark.parametrize("bundle", [WNET_2D, DOUTRANSNET, SWIN_LINK])
def test_small_lesion_of_one_case_survives(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", generate_lesions(600, (100, 101, 102, 2.5)))
    assert resample_label(resolve_config(bundle, data), 3).sum() >= 3


def test_small_lesions_beside_a_large_one_survive(tmp_path):
    balls = [(1, (40, 40), 2.5), (1, (260, 60), 2.5)]
    labels = [draw_balls((300, 300), (1, (150, 150), 80 + n), *balls) for n in range(2)]
    placed = resample_label(resolve_config(WNET_2D, write_dataset(tmp_path / "data", labels)), 0)
    assert ndimage.label(placed)[1] == 3


def test_isolated_pixels_do_not_force_a_fine_grid(tmp_path):
    labels = generate_lesions(radii=(50, 51, 52))
    for label in labels:
        label[10, 10:12] = 1
    assert resolve_config(WNET_2D, write_dataset(tmp_path / "data", labels))["photo_size"]


@pytest.mark.parametrize("margin", [0, 150])
def test_membranes_between_cells_keep_their_resolution(margin, tmp_path):
    data = write_dataset(tmp_path / "data", [generate_cells(n, margin=margin) for n in range(2)])
    config = resolve_config(WNET_2D, data)
    assert not config["photo_size"]
    assert max(config["spacing"]) <= 1.5
    with pytest.raises(UserError, match="erases or merges"):
        resolve_config(WNET_2D, data, spacing=[10, 10])


def test_fine_tuning_keeps_thin_background_in_volumes(tmp_path):
    old = write_dataset(tmp_path / "old", [draw_balls((32, 32, 32), (1, (16, 16, 16), 12))])
    parent = write_run(tmp_path / "run", WNET_3D, old, spacing=[5, 5, 5])
    cells = (np.indices((48, 48, 48)) % 16 >= 2).all(0).astype(np.uint8)
    config = resolve_config(parent, write_dataset(tmp_path / "new", [cells]), parent)
    assert ndimage.label(resample_label(config, 0))[1] == 27


@pytest.mark.parametrize(
    ("bundle", "flags", "advice"),
    [
        (WNET_2D, {"photo_size": [32, 32]}, "--photo_size"),
        (WNET_2D, {"spacing": [12, 12]}, "--spacing"),
    ],
)
def test_flags_that_erase_a_class_are_refused_by_name(bundle, flags, advice, tmp_path):
    data = write_dataset(tmp_path / "data", generate_lesions(), ["nodule"])
    with pytest.raises(UserError, match=rf"nodule, in 1 of 4 cases: .*d\.tif\n.*{advice}"):
        resolve_config(bundle, data, **flags)


@pytest.mark.parametrize("bundle", [WNET_2D, DOUTRANSNET, SWIN_LINK])
def test_labels_in_a_zero_border_are_not_cropped(bundle, tmp_path):
    labels = [draw_balls((96, 96), (1, (12, 48), 9 + n)) for n in range(2)]
    is_lit = np.indices((96, 96))[0] > 40
    data = write_dataset(tmp_path / "data", labels, render=lambda y: render_image(y) * is_lit)
    config = resolve_config(bundle, data)
    assert config["crop"] == "none"
    assert resample_label(config, 0).mean() == pytest.approx(labels[0].mean(), rel=0.2)


def test_one_piece_never_drops_a_small_detached_class(tmp_path):
    organ = (1, (14, 14, 14), 12), (2, (14, 14, 14), 6)
    attached, detached = (draw_balls((40, 28, 28), *organ, (3, (x, 14, 14), 2)) for x in (26, 35))
    assert resolve_config(DOUTRANSNET, write_dataset(tmp_path / "a", [attached]))["one_piece"]
    data = write_dataset(tmp_path / "b", [detached], ("wall", "cavity", "node"))
    assert not resolve_config(DOUTRANSNET, data)["one_piece"]
    with pytest.raises(UserError, match="parts of node"):
        resolve_config(DOUTRANSNET, data, one_piece=True)


@pytest.mark.parametrize("bundle", [WNET_3D, DOUTRANSNET])
def test_ct_window_holds_a_rare_class(bundle, tmp_path):
    label = draw_balls((32, 32, 32), (1, (16, 16, 16), 12), (2, (16, 16, 16), 1.5))
    data = write_dataset(tmp_path / "data", [label], render=lambda y: render_ct(y, 40, -800))
    assert resolve_config(bundle, data)["normalisation"][0]["low"] < -785


@pytest.mark.parametrize("uses_run_config", [False, True])
def test_fine_tuning_replans_only_what_the_new_labels_need(uses_run_config, tmp_path):
    organs = [draw_balls((32, 32, 32), (1, (16, 16, 16), 8 + n)) for n in range(2)]
    old = write_dataset(tmp_path / "old", organs, render=lambda y: render_ct(y, 40))
    parent = write_run(tmp_path / "run", WNET_3D, old, spacing=[4, 4, 4])
    bundle, parent_plan = parent if uses_run_config else WNET_3D, read_json(parent / "plan.json")
    assert resolve_config(bundle, old, parent)["resolved_plan"] == parent_plan

    small = [draw_balls((32, 32, 32), (1, (8, 16, 16), 2), (2, (24, 16, 16), 2))]
    new = write_dataset(tmp_path / "new", small, KIDNEYS, lambda y: render_ct(y, -760, -760))
    config = resolve_config(bundle, new, parent)
    assert config["mirror_axes"] == [0, 1]
    assert config["normalisation"][0]["low"] < -750
    assert set(np.unique(resample_label(config, 0))) == {0, 1, 2}
    assert max(config["spacing"]) <= 2
    assert config["patch_size"] == parent_plan["patch_size"]


def test_fine_tuning_replans_photo_size_crop_and_one_piece(tmp_path):
    old = write_dataset(tmp_path / "old", generate_lesions(radii=(50, 51)))
    flags = {"photo_size": [32, 32], "patch_size": [32, 32], "one_piece": True, "crop": "nonzero"}
    parent = write_run(tmp_path / "run", DOUTRANSNET, old, **flags)
    labels = [draw_balls((300, 300), (1, (20, 20), 2.5), (1, (150, 150), 2.5))]
    is_lit = np.indices((300, 300))[0] > 40
    new = write_dataset(tmp_path / "new", labels, render=lambda y: render_image(y) * is_lit)
    config = resolve_config(parent, new, parent)
    assert (config["photo_size"], config["crop"], config["one_piece"]) == ([], "none", False)
    assert ndimage.label(resample_label(config, 0))[1] == 2


def test_replanned_run_resumes_and_predicts_with_its_plan(trained_2d, tmp_path):
    labels = [draw_balls((96, 96), (1, (12, 48), 2 + n)) for n in range(2)]
    is_lit = np.indices((96, 96))[0] > 40
    data = write_dataset(tmp_path / "data", labels, render=lambda y: render_image(y) * is_lit)
    flags = {"init_from": trained_2d, "epochs": 1, "steps_per_epoch": 1, "fold": "all"}
    for _ in range(2):
        tuned = run("training", trained_2d, data, tmp_path / "run", **flags)
    case = Segmenter(tuned, refuse_unfamiliar=False).case(data / "images/a.tif")
    assert case["grid"].box == (slice(0, 96), slice(0, 96))
    assert min(case["grid"].shape) > 48


@pytest.mark.parametrize("bundle", [WNET_2D, DOUTRANSNET, SWIN_LINK])
@pytest.mark.parametrize(("channel_name", "scheme"), [("noNorm", "none"), ("CT", "ct")])
def test_gray_2d_image_gets_its_declared_scheme(bundle, channel_name, scheme, tmp_path):
    labels = generate_lesions(64, (10, 11))
    data = write_dataset(tmp_path / "data", labels, (), lambda y: render_ct(y, 150), channel_name)
    config = resolve_config(bundle, data)
    assert [channel["scheme"] for channel in config["normalisation"]] == [scheme] * 3
    image = config["preprocessing"](config["split"].train[0])["image"]
    window = {"mean": 0, "deviation": 1} | config["normalisation"][0]
    assert image.max() * window["deviation"] + window["mean"] == pytest.approx(165, abs=5)


def test_stored_scheme_without_true_values_keeps_the_byte_range(tmp_path):
    Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64)).save(tmp_path / "a.png")
    case = LoadCased()({"image": tmp_path / "a.png"})
    for extra, expected in (({}, 255), ({"true_values": True}, 4095)):
        image = Preprocessd(None, [{"scheme": "none"} | extra] * 3)(case)["image"]
        assert image.max() == pytest.approx(expected)


def remove_orientation(path):
    scan = nibabel.load(path)
    unoriented = nibabel.Nifti1Image(np.asarray(scan.dataobj).copy(), None)
    unoriented.header.set_zooms(scan.header.get_zooms())
    unoriented.to_filename(path)
    return path


def test_lateral_model_refuses_a_scan_without_orientation(trained_3d, tmp_path):
    path = remove_orientation(save(tmp_path / "a.nii", *generate_scene(0)[::2]))
    with pytest.raises(UserError, match=r"a\.nii.*no orientation.*--assume_orientation True"):
        Segmenter(trained_3d).case(path)
    assert Segmenter(trained_3d, assume_orientation=True).case(path)["pred"].any()


def test_training_needs_an_orientation_in_all_scans_or_none(tmp_path):
    data = write_dataset(tmp_path / "data", generate_pairs((0, 4)), KIDNEYS)
    for path in data.glob("*/a.nii"):
        remove_orientation(path)
    with pytest.raises(UserError, match=r"a\.nii.*no orientation"):
        resolve_config(WNET_3D, data)
    for path in data.glob("*/b.nii"):
        remove_orientation(path)
    for _ in range(2):
        trained = train_wnet(WNET_3D, data, tmp_path / "run", fold="all")
    assert Segmenter(trained).case(data / "images/a.nii")["pred"].shape == (64, 16, 16)
