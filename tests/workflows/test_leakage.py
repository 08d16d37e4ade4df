import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from hybridseg.config.initial_weights import _find_bundle_with
from hybridseg.data.split_record import SplitRecord
from hybridseg.data.splits import split_by_patient
from hybridseg.errors import UserError
from hybridseg.integrity.identity import identify_image
from hybridseg.integrity.leakage import remove_leaks
from hybridseg.integrity.leakage_filter import LeakageFilter
from support import CHECKOUT, WNET_2D, read_csv, read_json, run, train_wnet

NAMES = [f"p{patient}_{index}" for patient in range(5) for index in range(2)]


def make_pixels(seed):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(48, 48)), 1.5)
    return (128 + 150 * texture).clip(0, 255).astype(np.uint8)


def make_case(name, seed, offset=0, **keys):
    """Return a case. A nonzero ``offset`` gives a near-copy, and ``seed=None`` an empty slice."""
    pixels = np.zeros((1, 48, 48)) if seed is None else make_pixels(seed)[None] + float(offset)
    case = {"id": name, "patient": name.partition("_")[0], "original": pixels, **keys}
    return case | identify_image(case)


def write_cases(root, seeds, suffix=".png", size=48):
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for name, seed in seeds.items():
        image = Image.fromarray(make_pixels(seed)).resize((size, size))
        image.save(root / f"images/{name}{suffix}")
        image.point(lambda value: int(value > 140)).save(root / f"labels/{name}.png")
    return root


def get_ids(partition):
    return [[case["id"] for case in cases] for cases in partition]


def read_split(directory):
    record = read_json(directory / "split.json")
    return [[Path(name).stem for name in record[part]] for part in ("train", "validation")]


def evaluate_stems(bundle, data, output_directory, **flags):
    scores = run("evaluation", bundle, data, output_directory, quality="fast", **flags)
    return sorted(Path(row["case"]).stem for row in read_csv(scores / "cases.csv"))


@pytest.fixture(scope="module")
def grouped_data(tmp_path_factory):
    seeds = {name: seed for seed, name in enumerate(NAMES)}
    return write_cases(tmp_path_factory.mktemp("grouped"), seeds)


@pytest.fixture(scope="module")
def grouped_run(grouped_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return train_wnet(WNET_2D, grouped_data, directory, patient_id_regex=r"(p\d)_")


def test_copy_removes_its_patient_from_validation_but_empty_slice_does_not():
    train = [make_case("a_1", 1), make_case("a_2", None)]
    validation = [make_case("b_1", 1, offset=3), make_case("b_2", 2), make_case("a_3", 4)]
    validation += [make_case("c_1", None), make_case("c_2", 3)]
    partition = remove_leaks(train, validation, [], SplitRecord())
    assert get_ids(partition) == [["a_1", "a_2"], ["c_2"]]


def test_inherited_image_moves_all_images_of_its_patient():
    ancestry = SplitRecord.from_cases([make_case("old", 2, offset=3)], [], [], SplitRecord())
    validation = [make_case("b_left", 2), make_case("b_right", 3), make_case("c_left", 4)]
    partition = remove_leaks([make_case("a_left", 1)], validation, [], ancestry)
    assert get_ids(partition) == [["a_left", "b_left", "b_right"], ["c_left"]]


def test_training_keeps_test_copies_only_if_they_are_most_of_the_test_part():
    train = [make_case("a_1", 1), make_case("a_2", 2), make_case("b_1", 3)]
    test = [make_case("t", 1, offset=3), make_case("u", 4)]
    assert get_ids(remove_leaks(train, [], test, SplitRecord())) == [["b_1"], []]
    assert len(remove_leaks(train, [], test[:1], SplitRecord())[0]) == 3


def test_test_part_that_divides_declared_patient_is_refused():
    train, test = (
        make_case(f"a_{n}", n, patient_source="a list", patient_digest="1") for n in (1, 2)
    )
    with pytest.raises(UserError, match="test part"):
        remove_leaks([train], [], [test], SplitRecord())


def test_ensemble_scores_copy_with_the_member_that_held_it_out():
    first, second = make_case("a", 1), make_case("b", 2)
    content = SplitRecord.from_cases([first, second], [], [], SplitRecord()).content()
    record = SplitRecord(content["train"], hashes=content["hashes"])
    record.held_out_by[first["digest"]] = 3
    leakage_filter = LeakageFilter(record, keep_trained=False)
    assert leakage_filter(copy := make_case("x", 1, offset=3))
    assert copy["member"] == 3
    assert not leakage_filter(make_case("y", 2, offset=3))


def test_training_omits_resized_copy_of_test_image(tmp_path, captured_log):
    captured_log.set_level("INFO")
    write_cases(tmp_path / "data/train", {"p1_1": 1, "p2_1": 2, "p2_2": 5, "p3_1": 3})
    write_cases(tmp_path / "data/test", {"x": 2, "y": 4}, ".jpg", 72)
    assert read_split(train_wnet(WNET_2D, tmp_path / "data", tmp_path / "run", fold="all")) == [
        ["p1_1", "p3_1"],
        [],
    ]
    assert captured_log.text.count("Grouped 4 images into 3 patients") == 1


def test_evaluation_omits_copies_and_other_images_of_training_patients(grouped_run, tmp_path):
    trained = read_split(grouped_run)[0][0]
    seeds = {"1_1": NAMES.index(trained), "1_2": 20, "2_1": 21, "3_1": 22}
    renamed = write_cases(tmp_path / "renamed", seeds, ".jpg", 64)
    assert evaluate_stems(grouped_run, renamed, tmp_path / "first") == ["2_1", "3_1"]
    scope = " ".join(read_json(tmp_path / "first/metrics.json")["scope"])
    assert "Left out 1 images" in scope
    assert "Left out 1 other images of patients" in scope

    later = write_cases(tmp_path / "later", {f"{trained[:2]}_7": 23, "p9_1": 24})
    assert evaluate_stems(grouped_run, later, tmp_path / "second") == ["p9_1"]
    stems = evaluate_stems(grouped_run, later, tmp_path / "third", patient_id_regex="(.*)")
    assert len(stems) == 2


@pytest.mark.parametrize("name", ["models/model.pt", "checkpoints/last.pt"])
def test_record_survives_in_copied_weights(grouped_run, grouped_data, tmp_path, name):
    weights = shutil.copy(grouped_run / name, tmp_path / "copy.pt")
    tuned = train_wnet(WNET_2D, grouped_data, tmp_path / "run", init_from=weights, fold=1)
    assert read_split(tuned)[1] == []
    inherited = SplitRecord.from_weights(weights)
    assert inherited.trained_on == SplitRecord.load(grouped_run).trained_on
    assert SplitRecord.from_weights(tuned / name).hashes.keys() > inherited.hashes.keys()


def test_shared_files_name_no_case_or_patient(grouped_run):
    state = torch.load(grouped_run / "models/model.pt", weights_only=True)
    assert all(isinstance(tensor, torch.Tensor) for tensor in state.values())
    patient_digests = set(SplitRecord.load(grouped_run).patients.values())
    assert len(patient_digests) == 5
    for text in (state.training_record, (grouped_run / "seen_images.json").read_text()):
        assert not any(secret in text for secret in (*NAMES, *patient_digests))


def test_copy_of_shipped_weights_finds_its_bundle(tmp_path):
    bundle = CHECKOUT / "bundles/nnwnet_hippocampus"
    weights = shutil.copy(bundle / "models/model.pt", tmp_path / "copy.pt")
    assert _find_bundle_with(weights, bundle.parent) == bundle


def test_legacy_run_resumes_with_its_split(grouped_data, tmp_path, monkeypatch):
    def split_by_image(cases, fold):
        return split_by_patient([case | {"patient": case["id"]} for case in cases], fold)

    with monkeypatch.context() as patch:
        patch.setattr("hybridseg.data.splits.split_by_patient", split_by_image)
        directory = train_wnet(WNET_2D, grouped_data, tmp_path / "run")
    content = read_json(directory / "split.json")
    legacy = {key: content[key] for key in ("format", "train", "validation", "inherited")}
    (directory / "split.json").write_text(json.dumps(legacy))
    train, validation = read_split(directory)
    assert {name[:2] for name in train} & {name[:2] for name in validation}
    assert read_split(train_wnet(WNET_2D, grouped_data, directory)) == [train, validation]

    changed = write_cases(shutil.copytree(grouped_data, tmp_path / "changed"), {"p7_1": 30})
    with pytest.raises(UserError, match="images and labels"):
        train_wnet(WNET_2D, changed, directory)
