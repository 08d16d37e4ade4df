"""Dangling symlinks are refused by name, and system files are skipped."""

import json
import os

import numpy as np
import pytest

from formats import make_slices, save_series
from hybridseg.data.files import list_files
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def create_dangling_symlink(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("unmounted")


def test_system_files_are_neither_cases_nor_reported(tmp_path, caplog):
    directories = (
        *("lost+found", "$RECYCLE.BIN", "System Volume Information", "FOUND.000", "@eaDir/a.png"),
        *("#recycle", "#snapshot", "@Recycle", ".snapshot", ".Trash-1000", "__MACOSX"),
    )
    files = (
        *("Thumbs.db", "desktop.ini", "._a.png", ".DS_Store", "Icon\r", "~$notes.docx", "a.png~"),
        *("a.png:Zone.Identifier", "a.png\uf03aZone.Identifier", "a.png@SynoResource"),
    )
    for role in ("images", "labels"):
        create_files(tmp_path / role, "a.png", *files, *(f"{d}/a.png" for d in directories))
    assert [case["id"] for case in find_images(tmp_path / "images")] == ["a.png"]
    dataset = LabeledDataset(tmp_path)
    dataset.warn_of_unused_files()
    assert [case["id"] for case in dataset.get_cases("train")] == ["images/a.png"]
    assert "Left out" not in caplog.text


def test_only_system_directories_may_be_unreadable(tmp_path, monkeypatch):
    scandir = os.scandir

    def scan_root_only(path):
        if path != tmp_path:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    create_files(tmp_path, "a.png", "lost+found/1")
    monkeypatch.setattr(os, "scandir", scan_root_only)
    assert len(find_images(tmp_path)) == 1
    with pytest.raises(UserError, match=r"private: cannot be listed \(Permission denied"):
        find_images(create_files(tmp_path, "private/b.png"))


def test_symlinks_are_followed_but_cycles_are_not(tmp_path):
    create_files(tmp_path, "store/a.png", "data/b.png")
    (tmp_path / "data/images").symlink_to(tmp_path / "store")
    (tmp_path / "store/back").symlink_to(tmp_path / "data")
    (tmp_path / "store/parent").symlink_to(tmp_path)
    assert [file.as_posix() for file in list_files(tmp_path / "data")] == ["b.png", "images/a.png"]


@pytest.mark.parametrize(
    "name", ["test", "train/images/p2", "train/images/b.png", "train/labels/b.png", "dataset.json"]
)
def test_dangling_symlink_in_a_data_set_is_refused(tmp_path, name):
    create_files(tmp_path, "train/images/a.png", "train/labels/a.png")
    create_dangling_symlink(tmp_path / "README.md")
    assert len(LabeledDataset(tmp_path).get_cases("train")) == 1
    create_dangling_symlink(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}: is a dangling symlink to unmounted"):
        LabeledDataset(tmp_path)


@pytest.mark.parametrize("list_cases", [LabeledDataset, find_images])
def test_dangling_symlink_above_the_input_is_named(tmp_path, list_cases):
    create_dangling_symlink(tmp_path / "share")
    with pytest.raises(UserError, match="share: is a dangling symlink"):
        list_cases(tmp_path / "share/data")


def test_missing_test_split_of_a_list_is_not_replaced_by_training_cases(tmp_path):
    sections = {
        name: [{"image": f"{name}/a.png", "label": f"{name}/b.png"}]
        for name in ("train", "holdout")
    }
    create_files(tmp_path, "train/a.png", "train/b.png")
    (path := tmp_path / "list.json").write_text(json.dumps(sections))
    assert LabeledDataset(path).parts == {"train", "test"}
    create_dangling_symlink(tmp_path / "holdout")
    with pytest.raises(UserError, match="holdout: is a dangling symlink"):
        LabeledDataset(path)


@pytest.mark.parametrize("name", ["scan/IM0004", "scan/4.dcm", "other_scan", "b.nii.gz"])
def test_dangling_symlink_fails_one_inference_case(tmp_path, name):
    for directory in ("complete", "scan"):
        save_series(tmp_path / directory, make_slices(np.zeros((4, 4, 3)), np.eye(4)), "IM{:04}")
    create_dangling_symlink(tmp_path / name)
    failures = []
    for case in find_images(tmp_path, "volume"):
        try:
            LoadCased("volume")(case)
        except UserError as error:
            failures.append(str(error))
    (failure,) = failures
    assert f"{name}: is a dangling symlink" in failure
