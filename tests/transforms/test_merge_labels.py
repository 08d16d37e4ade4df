import numpy as np
import pytest
from PIL import Image

from hybridseg.data.cache import get_content_digests
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased


def create_case(root, second_start, second_id=1):
    """Return a case whose masks cover columns 0 to 3, and four columns from ``second_start``."""
    image, first, second = np.zeros((3, 16, 16), np.uint8)
    first[:, :4], second[:, second_start : second_start + 4] = 1, second_id
    for name, pixels in (("a", image), ("a_mask", first), ("a_mask_1", second)):
        Image.fromarray(pixels).save(root / f"{name}.png")
    (case,) = LabeledDataset(root).get_cases("train")
    return case


def get_label_columns(case):
    return np.flatnonzero(LoadCased()(case)["label"][:, 0]).tolist()


def test_label_includes_every_lesion(tmp_path):
    assert get_label_columns(create_case(tmp_path, 8)) == [0, 1, 2, 3, 8, 9, 10, 11]


def test_overlapping_masks_are_merged_only_on_request(tmp_path):
    with pytest.raises(UserError, match=r"a_mask_1\.png: overlaps a_mask\.png.*merge_labels"):
        get_label_columns(create_case(tmp_path, 1))
    (tmp_path / "dataset.json").write_text('{"merge_labels": true}')
    assert get_label_columns(create_case(tmp_path, 1)) == [0, 1, 2, 3, 4]
    with pytest.raises(UserError, match="assigns other classes"):
        get_label_columns(create_case(tmp_path, 1, second_id=2))


def test_cache_key_covers_every_mask(tmp_path):
    assert get_content_digests(create_case(tmp_path, 8)) != get_content_digests(
        create_case(tmp_path, 9)
    )
