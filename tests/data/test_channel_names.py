import json

import pytest
from monai.bundle import ConfigParser

from hybridseg.data.channel_names import find_channel_names, read_channel_names


def write_description(path, encoding="utf-8", **content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding)
    return path


def test_names_are_stripped_and_sorted_by_index(tmp_path):
    declared = {"10": "ADC", "2": "\tPET\n", "0": "CT ", "note": "checked", "11": None}
    path = write_description(tmp_path / "dataset.json", channel_names=declared)
    assert read_channel_names(path) == ["CT", "PET", "ADC", ""]


def test_names_with_config_prefixes_are_plain_text_to_monai(tmp_path):
    declared = ["fat", "%fat", " $1/0", "@width", "$import absent_module"]
    names = read_channel_names(write_description(tmp_path / "a.json", channel_names=declared))
    assert ConfigParser({"names": names}).get_parsed_content("names") == names
    assert len(set(names)) == len(declared)


@pytest.mark.parametrize("input_path", [".", "test", "test/images", "test/images/a.nii"])
def test_description_is_found_above_the_input(tmp_path, input_path):
    path = write_description(tmp_path / "dataset.json", "utf-16", Modality={"0": "T1", "1": "T2"})
    (tmp_path / "test/images").mkdir(parents=True)
    assert find_channel_names(tmp_path / input_path) == {path: ["T1", "T2"]}


def test_nearest_description_applies_to_each_image(tmp_path):
    write_description(tmp_path / "dataset.json", modality="CT")
    paths = [write_description(tmp_path / name / "dataset.json", modality=name) for name in "ab"]
    cases = [{"image": tmp_path / name / "imagesTs/1.nii"} for name in "ab"]
    assert find_channel_names(tmp_path, cases) == {paths[0]: ["a"], paths[1]: ["b"]}


def test_distant_and_foreign_descriptions_are_ignored(tmp_path):
    write_description(tmp_path / "dataset.json", modality="CT")
    (tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "a/b/dataset.json").write_text("[1, 2]")
    assert find_channel_names(tmp_path / "a/b/c") == {}
