"""Decoding ignored values, regions, per-case classes and per-structure masks."""

import json

import numpy as np
import pytest
from PIL import Image

from hybridseg.data.case_labels import resolve_case_labels
from hybridseg.data.class_alignment import align_classes
from hybridseg.data.classes import Classes, parse_declaration, parse_labels
from hybridseg.data.label_encoding import attach_encoding
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.pairs import Pairs
from hybridseg.data.partial_classes import renumber_annotated_ids, require_only_annotated
from hybridseg.data.scored_cases import list_labeled_cases
from hybridseg.errors import UserError
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.transforms.load import LoadCased
from scans import save

BRATS = {"background": 0, "whole": [1, 2, 3, 4], "core": [1, 3, 4], "enhancing": 4}


def write_array(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 3:
        save(path, values.astype(np.uint8), np.eye(4))
    else:
        Image.fromarray(values.astype(np.uint8).T).save(path)


def write_files(directory, files, **description):
    for name, values in files.items():
        write_array(directory / name, values)
    if description:
        (directory / "dataset.json").write_text(json.dumps(description))


def draw_rows(*spans, shape=(40, 12)):
    """Return a mask in which each (start, stop, value) fills those rows, less a border."""
    mask = np.zeros(shape, int)
    for start, stop, value in spans:
        mask[start:stop, 2:-2] = value
    return mask


def load_cases(directory, previous=None, ignore_index=None):
    dataset = LabeledDataset(directory, image_kind=None)
    cases, declared = resolve_case_labels(
        dataset.get_cases("train"), dataset.labels, [], None, ignore_index
    )
    survey = MaskSurvey.from_cases(cases, [])
    encoding = survey.infer_encoding(declared, previous, ignore_index=ignore_index)
    return list(map(LoadCased(None), attach_encoding(cases, encoding))), encoding


@pytest.mark.parametrize(
    ("stored", "labels", "ignore_index"),
    [
        ((0, 1, 2), {"background": 0, "a": 1, "ignore": 2}, None),
        ((0, 1, 255), {"0": "background", "1": "a", "255": "Ignore"}, None),
        ((1, 2, 0), {"ignore": 0, "background": 1, "a": 2}, None),
        ((0, 1, 255), None, 255),
        ((0, 255, 128), None, 128),
        ((0, 1, 255), {"1": "a"}, 255),
        ((0, 1, 2), {"1": "a", "2": "void"}, 2),
    ],
)
@pytest.mark.parametrize("suffix", [".png", ".nii.gz"])
def test_ignored_value_is_no_class(tmp_path, stored, labels, ignore_index, suffix):
    roles = draw_rows((5, 15, 1), (20, 40, 2), shape=(40, 12, 3)[: 2 + (suffix != ".png")])
    files = {f"images/a{suffix}": roles, f"labels/a{suffix}": np.array(stored)[roles]}
    write_files(tmp_path, files, labels=labels)
    (case,), encoding = load_cases(tmp_path, ignore_index=ignore_index)
    assert np.array_equal(case["ignored"], roles == 2)
    assert np.array_equal(case["label"] > 0, roles == 1)
    assert len(encoding.labels or "ab") == 2
    assert MaskEncoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding


def test_run_ignores_its_value_only_in_labels_that_use_it_alike(tmp_path):
    previous = parse_declaration({"0": "background", "1": "a", "255": "ignore"})
    for name, spans in {"sparse": [(5, 9, 1), (20, 30, 255)], "binary": [(20, 30, 255)]}.items():
        mask = draw_rows(*spans)
        write_files(tmp_path / name, {"images/a.png": mask, "labels/a.png": mask})
    (sparse,), _ = load_cases(tmp_path / "sparse", previous)
    (binary,), _ = load_cases(tmp_path / "binary", previous)
    assert sparse["ignored"].sum() == np.count_nonzero(binary["label"]) == 80
    assert "ignored" not in binary


@pytest.mark.parametrize(
    ("labels", "order", "ids", "regions"),
    [
        (BRATS, [2, 1, 4], {1: 1, 2: 2, 3: 1, 4: 4}, [[2, 1, 4], [1, 4], [4]]),
        (BRATS, [2, 3, 4], {1: 3, 2: 2, 3: 3, 4: 4}, [[2, 3, 4], [3, 4], [4]]),
        ({"cup": 2, "disc": [1, 2]}, None, {1: 1, 2: 2}, [[1, 2], [2]]),
        ({"both": [1, 2], "a": 1, "b": 2}, [1, 1, 2], {1: 1, 2: 2, 3: 3}, [[3, 1, 2], [1], [2]]),
        ({"a": [1, 3], "b": [2, 3]}, [1, 2], {1: 1, 2: 2, 3: 3}, [[1, 3], [2, 3], [3]]),
        ({"merged": [1, 2], "b": 3}, [2, 3], {1: 2, 2: 2, 3: 3}, []),
    ],
)
def test_regions_keep_every_stored_value_in_its_classes(labels, order, ids, regions):
    encoding = parse_declaration(parse_labels(labels, "dataset.json", order))
    assert (encoding.ids, list(map(list, encoding.regions))) == ({0: 0} | ids, regions)
    restored = parse_declaration(Classes(encoding.labels, encoding.regions).to_declaration())
    assert (restored.labels, restored.regions) == (encoding.labels, encoding.regions)


@pytest.mark.parametrize(
    ("labels", "order", "message"),
    [
        (BRATS, [1, 2], "regions_class_order"),
        ({"a": [0, 1], "b": 1}, None, "value 0 is in a class"),
        ({"a": [1, 2], "b": [2, 1]}, None, "same values"),
        ({"a": [1, "x"]}, None, "Labels must give"),
        ({"a": []}, None, "Labels must give"),
        ({"background": 0, "ignore": 1}, None, "No class"),
    ],
)
def test_contradictory_declaration_is_refused(labels, order, message):
    with pytest.raises(UserError, match=message):
        parse_labels(labels, "dataset.json", order)


def test_inner_class_that_the_model_lacks_counts_as_its_container():
    encoding = parse_declaration(parse_labels(BRATS, "dataset.json"))
    model = {"0": "background", "7": "whole", "8": "enhancing"}
    alignment = align_classes(encoding, model, Pairs(None))
    assert alignment.encoding.ids == {0: 0, 1: 7, 2: 7, 3: 7, 4: 8}
    assert alignment.regions == [[7, 8], [8]]


def test_unlabeled_images_are_refused_or_skipped(tmp_path):
    mask = draw_rows((5, 9, 1))
    write_files(tmp_path, dict.fromkeys(["images/a.png", "images/b.png", "labels/a.png"], mask))
    with pytest.raises(UserError, match=r"(?s)--skip_unlabeled.*b\.png"):
        list_labeled_cases(LabeledDataset(tmp_path))
    entries = [{"image": f"images/{n}.png", "label": f"labels/{n}.png"} for n in "ab"]
    for description in ({}, {"training": entries}):
        write_files(tmp_path, {}, **description)
        cases = list_labeled_cases(LabeledDataset(tmp_path, skip_unlabeled=True))
        assert [case["id"] for case in cases] == ["images/a.png"]


def write_list(directory, classes_by_case, **description):
    """Write a data list whose masks all hold the value 1."""
    entries = [
        {"image": f"{index}.png", "label": f"{index}_mask.png", "classes": classes}
        for index, classes in enumerate(classes_by_case)
    ]
    names = [entry[key] for entry in entries for key in ("image", "label")]
    files = dict.fromkeys(names, draw_rows((5, 9, 1)))
    write_files(directory, files, training=entries, **description)


def test_cases_may_number_their_own_classes(tmp_path):
    write_list(tmp_path, [{"1": "liver"}, {"1": "kidney"}, {"Kidneys": 1, "liver": 2}])
    cases, encoding = load_cases(tmp_path)
    assert encoding.labels == {"0": "background", "1": "liver", "2": "kidney"}
    assert [case["label"].max() for case in cases] == [1, 2, 2]
    assert [case.get("annotated_ids") for case in cases] == [(1,), (2,), None]


def test_own_classes_inherit_or_override_the_ignored_value(tmp_path):
    write_list(tmp_path, [{"1": "liver"}, {"255": "kidney"}])
    write_array(tmp_path / "0_mask.png", draw_rows((5, 9, 1), (20, 30, 255)))
    write_array(tmp_path / "1_mask.png", draw_rows((20, 30, 255)))
    (liver, kidney), _ = load_cases(tmp_path, ignore_index=255)
    assert liver["ignored"].sum() == np.sum(kidney["label"] == 2) == 80


def test_classes_that_contradict_the_labels_are_refused(tmp_path):
    labels = {"1": "liver", "2": "kidney"}
    for classes, declared, message in (
        (["livr"], labels, "Did you mean liver"),
        (["liver"], None, 'needs "labels"'),
        (3, labels, "must be like"),
    ):
        write_list(tmp_path, [classes], labels=declared)
        with pytest.raises(UserError, match=message):
            load_cases(tmp_path)
    write_list(tmp_path, [["kidney"]], labels=labels)
    (case,), encoding = load_cases(tmp_path)
    with pytest.raises(UserError, match='holds liver, which is not in its "classes"'):
        require_only_annotated(case, [0, 1], Classes(encoding.labels), "a.png")


@pytest.mark.parametrize(("annotated", "expected"), [((1, 2), (1,)), ((1, 2, 3), (1, 2))])
def test_pair_is_annotated_only_with_both_members(annotated, expected):
    pairs = Pairs({"kidneys": {"2": "right", "3": "left"}})
    case = renumber_annotated_ids({"annotated_ids": annotated}, {1: 1, 2: 2, 3: 3}, pairs)
    assert case["annotated_ids"] == expected


@pytest.mark.parametrize(
    ("image", "mask", "description"),
    [
        ("s000{0}/ct.nii.gz", "s000{0}/segmentations/{1}.nii.gz", {}),
        ("images/a{0}.nii.gz", "labels/a{0}/{1}.nii.gz", {}),
        ("images/a{0}.png", "masks/a{0}_{1}.png", {"structure_masks": True}),
        ("images/a{0}.png", "masks/{1}/a{0}.png", {"structure_masks": True}),
        ("images/a{0}.png", "{1}_masks/a{0}.png", {"structure_masks": True}),
    ],
)
def test_structure_masks_are_recovered_from_one_label(tmp_path, image, mask, description):
    shape = (40, 12, 3) if image.endswith(".gz") else (40, 12)
    spans = {"liver": (2, 18), "tumor": (4, 7), "vessel": (14, 24), "spleen": (30, 36)}
    masks = {name: draw_rows((*span, 255), shape=shape) for name, span in spans.items()}
    files = {mask.format(case, name): masks[name] for case in (1, 2) for name in masks}
    del files[mask.format(2, "spleen")]
    write_files(tmp_path, files | {image.format(n): masks["liver"] for n in (1, 2)}, **description)
    (complete, partial), encoding = load_cases(tmp_path)
    regions = {encoding.labels[str(ids[0])]: ids for ids in encoding.regions}
    assert regions.keys() == {*masks, "liver + vessel"}
    for name, expected in masks.items():
        assert np.array_equal(np.isin(complete["label"], regions[name]), expected > 0)
    assert "annotated_ids" not in complete
    assert {ids[0] for ids in regions.values()} - {*partial["annotated_ids"]} == {2}


def test_labels_select_structures_and_boundary_overlap_goes_to_the_smaller(tmp_path):
    masks = {"liver": draw_rows((2, 24, 1)), "kidney_left": draw_rows((24, 30, 1))}
    masks |= {"rib": draw_rows((32, 34, 1)), "ignore": draw_rows((36, 40, 1))}
    masks["liver"][24, 2] = 1
    entry = {"image": "a.png", "label": {name: f"{name}.png" for name in masks}}
    files = {f"{name}.png": mask for name, mask in masks.items()} | {"a.png": masks["liver"]}
    write_files(tmp_path, files, training=[entry], labels={"5": "Liver", "7": "left kidney"})
    (case,), encoding = load_cases(tmp_path)
    assert not encoding.regions
    assert np.array_equal(case["label"], draw_rows((2, 24, 5), (24, 30, 7)))
    assert np.array_equal(case["ignored"], masks["ignore"] > 0)


@pytest.mark.parametrize(
    ("names", "second", "message"),
    [
        (("alice", "bob"), [(3, 20, 1)], "two raters"),
        (("rater1", "rater2"), [(25, 30, 1)], "several masks"),
        (("liver", "organs"), [(22, 25, 1), (25, 30, 2)], "holds the values"),
    ],
)
def test_masks_that_are_no_structures_are_refused(tmp_path, names, second, message):
    masks = (draw_rows((2, 18, 1)), draw_rows(*second))
    files = {f"labels/a/{name}.png": mask for name, mask in zip(names, masks, strict=True)}
    write_files(tmp_path, files | {"images/a.png": masks[0]})
    with pytest.raises(UserError, match=message):
        load_cases(tmp_path)
