import io
import json
import logging
import shutil
import sys
from pathlib import Path

import monai.bundle
import pytest
from PIL import Image

from hybridseg import Segmenter
from hybridseg.config.options import PATHS
from hybridseg.config.resolution import load_config
from hybridseg.errors import UserError
from hybridseg.io.json_file import read_json
from hybridseg.workflows.terminal import exit_on_user_error
from support import CHECKOUT, WNET_2D, get_config_path, run, train_wnet

NAMES = [
    "a #1",
    "a::b",
    "$scans",
    "$1/0",
    "$scans (1)",
    "$Bob's",
    "@scans",
    "@run",
    "%scans",
    "~no",
]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def image(lesions):
    return min((lesions / "images").iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_every_path_flag_stays_text(name):
    bundle, visited_keys = CHECKOUT / "bundles/doutransnet_acdc", set()
    for command in ("training", "evaluation"):
        keys = read_json(get_config_path(command, bundle)).keys() & set(PATHS)
        config = load_config(bundle, command, dict.fromkeys(keys, name))
        assert {config[key] for key in keys} == {Path(name)}
        visited_keys |= keys
    assert visited_keys == set(PATHS)


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("@dataset_dir", "$data #1"),
        ("%dataset_dir", "$data #1"),
        ("$@dataset_dir + '/masks #2'", "$data #1/masks #2"),
        ("$@bundle_root + '/eval'", WNET_2D / "eval"),
        ("$'ma' + 'sks'", "masks"),
    ],
)
def test_reference_resolves_unless_it_exists_as_a_path(reference, expected):
    flags = {"dataset_dir": "$data #1", "output_dir": reference}
    assert load_config(WNET_2D, "inference", flags)["output_dir"] == Path(expected)
    Path(reference).mkdir(parents=True)
    assert load_config(WNET_2D, "inference", flags)["output_dir"] == Path(reference)


@pytest.mark.parametrize("pattern", [r"#(\d+)", r"@(\w+)", r"%(\d+)::"])
def test_patient_id_regex_stays_text(pattern):
    config = load_config(WNET_2D, "training", {"patient_id_regex": pattern})
    assert config["patient_id_regex"] == config.values["patient_id_regex"] == pattern


def test_invalid_reference_is_a_user_error():
    with pytest.raises(UserError, match=r"--output_dir .*@root.*start it with \./"):
        load_config(WNET_2D, "inference", {"output_dir": "$@root + '/masks'"})


@pytest.mark.filterwarnings("ignore:.*failed to learn")
def test_runner_keeps_paths_as_text(lesions, image):
    shutil.copytree(lesions, "$data #1")
    shutil.copytree(WNET_2D, "Study #2/a::b")
    train_wnet(Path("Study #2/a::b"), "$data #1", "@run #1::2", cache_dir="$cache")
    run("inference", Path("@run #1::2"), f"$data #1/images/{image.name}", "$masks")
    assert Segmenter("@run #1::2")(image).shape == Image.open(image).size[::-1]
    names = sorted(map(str, Path().iterdir()))
    assert names == ["$cache", "$data #1", "$masks", "@run #1::2", "Study #2"]
    assert Path(f"$masks/{image.stem}_seg.png").is_file()


def test_runner_resolves_references(trained_2d, image):
    bundle = shutil.copytree(trained_2d, Path("run #1"))
    run("inference", bundle, "@image", "$@bundle_root + '/eval'", image=image)
    assert (bundle / f"eval/{image.stem}_seg.png").is_file()


def test_args_file_and_case_list_keep_paths_as_text(trained_2d, image):
    names = [f"{name}{image.suffix}" for name in ("$a", "b #1", "c::d")]
    cases = [{"image": shutil.copy(image, name)} for name in names]
    Path("args.json").write_text(json.dumps({"output_dir": "masks #1", "dataset#data": cases}))
    monai.bundle.run(
        config_file=str(get_config_path("inference", trained_2d)), args_file="args.json"
    )
    masks = sorted(path.name for path in Path("masks #1").glob("*.png"))
    assert masks == ["$a_seg.png", "b #1_seg.png", "c::d_seg.png"]


def test_class_names_keep_hash_signs(lesions, image):
    labels = {"0": "background", "1": "tooth #1", "2": "tooth #2"}
    Path("data/labels").mkdir(parents=True)
    shutil.copytree(lesions / "images", "data/images")
    for path in Path("data/images").iterdir():
        (mask := Image.new("L", Image.open(path).size)).paste(1, (4, 4, 20, 20))
        mask.save(f"data/labels/{path.stem}.png")
    bundle = train_wnet(WNET_2D, "data", Path("run"), labels=dict(labels))
    assert read_json(get_config_path("inference", bundle))["labels"] == labels
    report = (run("inference", bundle, image, Path("masks")) / "report.html").read_text()
    assert "tooth #2: The weights had no example" in report
    labels["1"] = "a::b"
    assert load_config(bundle, "inference", {"labels": labels})["labels"] == labels


@pytest.mark.parametrize("character_count", [76, 83])
def test_long_file_names_get_masks_and_maps(trained_2d, image, character_count):
    Path("images").mkdir()
    for suffix in "12":
        Image.open(image).save(f"images/{'海' * character_count}{suffix}.png")
    for _ in range(2):
        run("inference", trained_2d, "images", "masks", save_probabilities=True)
        for pattern in ("*1_seg.png", "*2_seg.png", "*1_seg_probability_1.png"):
            assert len(list(Path("masks").glob(pattern))) == 1


def test_json_accepts_hash_comments():
    Path("a.json").write_text('{ # the "ids"\n "a": "#1 // 2", # it\'s /* open\n "b": 2, # end\n}')
    assert read_json(Path("a.json")) == {"a": "#1 // 2", "b": 2}


def test_stdout_escapes_unencodable_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252"))
    handler = logging.StreamHandler(sys.stdout)
    with exit_on_user_error():
        handler.handle(logging.makeLogRecord({"msg": "é肝"}))
    assert buffer.getvalue().strip() == b"\xe9\\u809d"
