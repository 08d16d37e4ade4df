import json
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import monai.bundle
import pytest

from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError
from hybridseg.sharing.package import package_bundle
from hybridseg.training.trainer import Trainer
from support import WNET_2D, WNET_3D, read_json, run, train_wnet


@pytest.fixture
def push(monkeypatch, tmp_path):
    """Push a run to a fake Hub, in which git applies the root ``.gitignore``."""
    repository = tmp_path / "hub"

    class FakeHub:
        def __init__(self, token):
            pass

        def create_repo(self, **options):
            subprocess.run(["git", "init", "--quiet", tmp_path / "index"], check=True)

        def upload_folder(self, repo_id, folder_path):
            git = ["git", f"--git-dir={tmp_path}/index/.git", f"--work-tree={folder_path}"]
            rules = Path(folder_path, ".gitignore")
            listing = subprocess.check_output([*git, "ls-files", "-z", "--others", "-X", rules])
            for name in filter(None, listing.decode().split("\0")):
                (repository / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(folder_path, name), repository / name)

    def push_run(directory):
        monai.bundle.push_to_hf_hub("someone/model", directory.name, str(directory.parent))
        return repository

    monkeypatch.setattr(huggingface_hub, "HfApi", FakeHub)
    return push_run


def assert_no_private_content(repository):
    for path in filter(Path.is_file, repository.rglob("*")):
        assert path.relative_to(repository).parts[0] not in ("checkpoints", "logs", "folds", "eval")
        assert b"scan_0" not in path.read_bytes(), path


def test_pushed_run_works_and_has_no_case_names(scans, tmp_path, push):
    directory = train_wnet(WNET_3D, scans, tmp_path / "run", steps_per_epoch=1)
    shutil.copytree(shutil.copytree(directory, tmp_path / "fold"), directory / "folds/0")
    image = scans / "imagesTr/scan_00.nii.gz"
    expected = run("inference", directory, image, directory / "eval") / "scan_00_seg.nii.gz"
    assert_no_private_content(repository := push(directory))
    masks = run("inference", repository, image, tmp_path / "masks")
    assert (masks / expected.name).read_bytes() == expected.read_bytes()
    assert "scan_00" in (directory / "split.json").read_text()
    assert SplitRecord.load(repository).trained_on == SplitRecord.load(directory).trained_on


def test_interrupted_run_pushes_no_cached_images(scans, tmp_path, push, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_iteration", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_wnet(WNET_3D, scans, directory := tmp_path / "run")
    assert any((directory / "checkpoints/cache").iterdir())
    assert_no_private_content(repository := push(directory))
    assert (repository / "configs/train.json").is_file()


def test_training_preserves_gitignore_and_edited_card(lesions, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    train_wnet(WNET_2D, lesions, tmp_path)
    (tmp_path / "docs/README.md").write_text("mine")
    train_wnet(WNET_2D, lesions, tmp_path)
    assert {(tmp_path / name).read_text() for name in (".gitignore", "docs/README.md")} == {"mine"}


def test_package_refuses_case_lists_and_accepts_any_class_name(trained_2d, tmp_path):
    path = shutil.copytree(trained_2d, tmp_path / "run") / "configs/evaluate.json"
    config = read_json(path) | {"labels": {"0": "background", "1": "A: lesion"}}
    path.write_text(json.dumps(config))
    assert package_bundle(tmp_path / "run", tmp_path).is_file()
    config["dataset"]["data"] = [{"image": "smith.png"}]
    path.write_text(json.dumps(config))
    with pytest.raises(UserError, match="dataset#data lists cases by name"):
        package_bundle(tmp_path / "run", tmp_path / "second")
