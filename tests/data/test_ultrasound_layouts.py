import shutil

import h5py
import numpy as np
import pytest

from hybridseg.data.cache import get_content_digests
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.splits import Split
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased
from support import compute_dice
from ultrasound import format_svg, generate_screen, write_aimi, write_ddti, write_marks, write_tn3k

NODULE = {"0": "background", "1": "nodule"}


def test_ddti_polygons_become_masks_and_patients_are_not_split(tmp_path):
    write_ddti(tmp_path / "download/thyroid", range(1, 11))
    dataset = LabeledDataset(tmp_path)
    assert dataset.labels == NODULE
    (case,) = [case for case in dataset.get_cases("train") if case["id"] == "4_2.jpg"]
    assert np.array_equal(LoadCased()(case)["label"].T, generate_screen([4, 2])[1])
    for fold in range(5):
        split = Split(tmp_path, fold)
        train_patients, validation_patients = (
            {c["id"].split("_")[0] for c in p} for p in (split.train, split.validation)
        )
        assert (
            len(train_patients),
            len(validation_patients),
            train_patients & validation_patients,
        ) == (8, 2, set())


def test_invalid_and_empty_annotations_are_excluded_and_logged(tmp_path, caplog):
    write_ddti(tmp_path, range(1, 6))
    points = generate_screen(0)[2]
    write_marks(tmp_path / "1.xml", {1: format_svg(points)[:200]})
    write_marks(tmp_path / "2.xml", {1: "", 2: format_svg(points)})
    write_marks(tmp_path / "3.xml", {1: format_svg(points[:2], kind="arrow")})
    (tmp_path / "4.xml").unlink()
    dataset = LabeledDataset(tmp_path)
    dataset.warn_of_unused_files()
    assert [case["id"] for case in dataset.get_cases("train")] == ["2_2.jpg", "5_1.jpg"]
    for message in (
        "1_1.jpg is cut off",
        "no outline for 2_1.jpg",
        "no outline for 3_1",
        "4.xml: cannot",
    ):
        assert message in caplog.text


def test_copies_of_an_image_with_other_outlines_do_not_share_a_cache_entry(tmp_path):
    shutil.copy(write_ddti(tmp_path, [2]) / "2_1.jpg", tmp_path / "2_2.jpg")
    first, second = map(get_content_digests, LabeledDataset(tmp_path).get_cases("train"))
    assert first != second


def test_tn3k_has_a_test_part(tmp_path):
    dataset = LabeledDataset(write_tn3k(tmp_path, trainval=3, test=2))
    assert (len(dataset.get_cases("train")), dataset.labels) == (3, NODULE)
    assert (
        compute_dice(
            LoadCased()(dataset.get_cases("test")[1])["label"].T, generate_screen([1, 1])[1]
        )
        > 0.99
    )


@pytest.mark.parametrize("input_path", ["", "clips/dataset.hdf5"])
def test_aimi_is_read_by_the_frame_and_split_by_nodule(tmp_path, input_path):
    write_aimi(tmp_path / "clips/dataset.hdf5", range(10))
    (tmp_path / "clips/metadata.csv").write_text("annot_id\n")
    split = Split(tmp_path / input_path, 0, paper_split=True, paper="Swin Link")
    parts = split.train, split.validation, split.set_aside
    assert [len(part) for part in parts] == [12, 4, 4]
    assert sum(len({case["patient"] for case in part}) for part in parts) == 10
    (case,) = [case for case in split.dataset.get_cases("train") if case["id"] == "dataset/7_2"]
    loaded, (pixels, mask, _) = LoadCased()(case), generate_screen((7, 2))
    assert np.array_equal(loaded["image"][0].T, pixels)
    assert np.array_equal(loaded["label"].T, 255 * mask)
    assert len(find_images(tmp_path / input_path)) == 20


def test_frame_digest_depends_only_on_that_frame(tmp_path):
    cases = LabeledDataset(path := write_aimi(tmp_path / "a.h5", [1])).get_cases("train")
    before = list(map(get_content_digests, cases))
    with h5py.File(path, "r+") as store:
        store["mask"][1, 0, 0] = 255
    assert [get_content_digests(case) == old for case, old in zip(cases, before, strict=True)] == [
        True,
        False,
    ]


def test_stored_ids_cannot_escape_the_output_directory_or_collide(tmp_path):
    with h5py.File(path := write_aimi(tmp_path / "a.h5", [1]), "r+") as store:
        store["annot_id"][:], store["frame_num"][:] = [b"../x"] * 2, [b"1"] * 2
    assert [case["id"] for case in find_images(path)] == ["a/---x_1", "a/---x_1_row1"]


def test_hdf5_file_without_aimi_tables_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as store:
        store["image"] = np.zeros((2, 8, 8), "u1")
    with pytest.raises(UserError, match=r"a\.h5: lacks mask, annot_id"):
        LabeledDataset(tmp_path / "a.h5")
