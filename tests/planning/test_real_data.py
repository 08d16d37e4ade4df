"""Plans for public data sets, against those that nnU-Net 2.8.1 makes for the same files."""

import pytest

from hybridseg.data.cache import Cache
from hybridseg.data.classes import Classes
from hybridseg.data.layouts import LabeledDataset
from hybridseg.integrity.verification import CaseInspector
from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.planning.nnunet import build_configurations
from hybridseg.transforms import LoadCased, Preprocessd, Preprocessing
from support import get_real_data

ZSCORE = {"scheme": "zscore"}
CT = {
    "scheme": "ct",
    "hounsfield": True,
    "low": -125,
    "high": 271,
    "mean": 85.354,
    "deviation": 58.304,
}


@pytest.mark.parametrize(
    ("name", "spacing", "patches", "batches", "scheme"),
    [
        ("Task04_Hippocampus", [1, 1, 1], [[56, 40], [40, 56, 40]], [292, 7], ZSCORE),
        ("ACDC", [6.35, 1.5625, 1.5625], [[256, 224], [14, 256, 224]], [56, 4], ZSCORE),
        ("BTCV_small", [3, 2.39375, 2.39375], [[160, 160], [128, 128, 128]], [111, 2], CT),
    ],
)
def test_plans_are_nnunets(tmp_path, name, spacing, patches, batches, scheme):
    directory = LabeledDataset(get_real_data(name), image_kind=None)
    inspector = CaseInspector(
        Preprocessing([LoadCased(None), Preprocessd()]), Cache(tmp_path), None, for_planning=True
    )
    fingerprint = Fingerprint(
        list(map(inspector, directory.get_cases("train"))), Classes(directory.labels), None
    )
    configurations = build_configurations(fingerprint)
    assert configurations["3d_fullres"].spacing == pytest.approx(spacing)
    assert [plan.patch_size.tolist() for plan in configurations.values()] == patches
    assert [plan.batch_size for plan in configurations.values()] == batches
    assert fingerprint.get_normalization(directory.modalities) == [pytest.approx(scheme, abs=0.05)]
