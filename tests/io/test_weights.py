import errno

import pytest
import torch
from torch import nn

from hybridseg.errors import UserError
from hybridseg.io.atomic import open_atomic
from hybridseg.io.weights import load_weights
from support import are_tensors_equal


def create_network(outputs=2):
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, outputs))


def test_wrapped_and_prefixed_weights_load(tmp_path):
    source, target = create_network(), create_network()
    wrapped = {"state_dict": {f"module.{key}": t for key, t in source.state_dict().items()}}
    torch.save(wrapped, tmp_path / "w.pt")
    load_weights(tmp_path / "w.pt", target)
    assert are_tensors_equal(source.state_dict(), target.state_dict())


def test_only_fine_tuning_accepts_partial_weights(tmp_path, caplog):
    source, target = create_network(), create_network(outputs=5)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    with pytest.raises(UserError, match="another network"):
        load_weights(tmp_path / "w.pt", target)
    load_weights(tmp_path / "w.pt", target, partly=True)
    assert target[0].weight.equal(source[0].weight)
    assert "1.weight" in caplog.text
    with pytest.raises(UserError, match="0 fit"):
        load_weights(tmp_path / "w.pt", nn.Linear(9, 9), partly=True)


def test_placeholders_and_pickled_objects_are_refused(tmp_path):
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save(create_network(), tmp_path / "object.pt")
    for name in ("pointer.pt", "object.pt"):
        with pytest.raises(UserError, match=f"{name}.*incomplete"):
            load_weights(tmp_path / name, create_network())


def test_failed_write_keeps_the_old_file_and_no_temporary_file(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"old")

    def write_until_disk_full():
        with open_atomic(path) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"model\.pt.*No space"):
        write_until_disk_full()
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
