import json

import numpy as np
import pytest

from hybridseg.data.classes import Classes, infer_labels, read_declared_labels
from hybridseg.errors import UserError

VESSEL = {"0": "background", "1": "vessel"}


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_any_white_value_is_foreground(white):
    assert Classes(VESSEL).to_indices(np.array([0, white]), "a.png").tolist() == [0, 1]


def test_non_contiguous_ids_round_trip():
    classes, mask = Classes({"0": "bg", "300": "b", "4": "a"}), np.array([300, 0, 4])
    assert classes.to_indices(mask, "a.png").tolist() == [2, 0, 1]
    assert classes.to_ids(classes.to_indices(mask, "a.png")).tolist() == mask.tolist()


@pytest.mark.parametrize("values", [[0, 2], [1, 255]])
def test_undeclared_ids_are_refused(values):
    with pytest.raises(UserError, match=r"a\.png.*not among"):
        Classes(VESSEL).to_indices(np.array(values), "a.png")


def test_labels_are_inferred_from_masks():
    assert infer_labels([[0, 255], [0, 1], [0]], VESSEL) == VESSEL
    assert list(infer_labels([[0, 255], [0, 128]], VESSEL)) == ["0", "128", "255"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("labels", [{"0": "background", "2": "vène"}, {"vène": 2}])
def test_dataset_json_labels_are_read_by_id_or_by_name(tmp_path, labels, encoding):
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": labels}, ensure_ascii=False), encoding
    )
    assert read_declared_labels(tmp_path / "dataset.json") == {"0": "background", "2": "vène"}


def test_class_name_with_config_prefix_is_refused(tmp_path):
    (tmp_path / "dataset.json").write_text('{"labels": {"1": "$print(1)"}}')
    with pytest.raises(UserError, match=r"dataset\.json.*cannot start"):
        read_declared_labels(tmp_path / "dataset.json")
