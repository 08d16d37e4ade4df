import json
import subprocess
import sys
from pydoc import locate

import pytest
import torch

from hybridseg.networks.variants import find_variant, get_variants

COTR = "hybridseg.networks.cotr.CoTr"
DOUTRANSNET = "hybridseg.networks.doutransnet.DouTransNet"
PDA_UNET = "hybridseg.networks.pda_unet.PDAUNet"
SWIN_LINK = "hybridseg.networks.swin_link.SwinLink"
WNET = "hybridseg.networks.wnet.WNet"
TABLES = [
    (COTR, {}, "CoTr"),
    (DOUTRANSNET, {}, "DouTransNet"),
    (DOUTRANSNET, {"patches": [16]}, "DouTransNet"),
    (PDA_UNET, {}, "PDA-UNet"),
    (SWIN_LINK, {}, "S"),
    (WNET, {"spatial_dims": 2}, "2D"),
    (WNET, {}, "3D-M"),
]


@pytest.mark.parametrize(("target", "arguments", "default"), TABLES)
def test_variants_are_distinct_json_size_arguments(target, arguments, default):
    variants = get_variants(target, arguments)
    assert json.loads(json.dumps(variants)) == variants
    for name, size in variants.items():
        assert size.keys() == variants[default].keys() <= {"widths", "layers", "depths", "encoder"}
        assert find_variant(target, arguments | size) == name


@pytest.mark.parametrize(("target", "arguments", "default"), TABLES)
def test_missing_arguments_and_none_select_the_constructor_default(target, arguments, default):
    size = get_variants(target, arguments)[default]
    unset = dict.fromkeys(size)
    assert find_variant(target, arguments) == find_variant(target, arguments | unset) == default
    with torch.device("meta"):
        assert repr(locate(target)(**arguments, **unset)) == repr(
            locate(target)(**arguments, **size)
        )


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        (WNET, {"spatial_dims": 2, "widths": (16, 32, 64, 128, 256)}, "2D"),
        (WNET, {"spatial_dims": 3, "widths": (16, 32, 64, 128, 256)}, "3D-S"),
        (WNET, {"widths": [4] * 5}, "custom"),
        (WNET, {"spatial_dims": 4}, "custom"),
        (COTR, {"depths": (2, 2, 2), "num_classes": 3}, "CoTr-dagger"),
        (COTR, {"widths": [16, 48, 96]}, "custom"),
        (DOUTRANSNET, {"layers": 6}, "DouTransNet"),
        (DOUTRANSNET, {"layers": 6, "patches": [16]}, "large"),
    ],
)
def test_find_variant_compares_only_size_arguments(target, arguments, expected):
    assert find_variant(target, arguments) == expected


@pytest.mark.parametrize(
    "target", ["monai.networks.nets.UNet", "UNet", "hybridseg.networks.ensemble.Ensemble"]
)
def test_other_classes_have_no_variants(target):
    assert get_variants(target, {}) == {}
    assert find_variant(target, {"widths": [16, 32, 64, 128]}) == "custom"


def test_get_variants_returns_a_copy():
    get_variants(COTR, {})["CoTr"]["widths"].clear()
    assert get_variants(COTR, {})["CoTr"]["widths"] == [64, 192, 384]


def test_lookup_imports_neither_timm_nor_other_networks():
    code = f"""
import sys
from hybridseg.networks.variants import get_variants
assert get_variants({SWIN_LINK!r}, {{}})
others = {{target.rpartition(".")[0] for target in {[COTR, DOUTRANSNET, PDA_UNET, WNET]}}}
assert not others & set(sys.modules)
assert get_variants({DOUTRANSNET!r}, {{}})
assert "timm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}\n{code}"], check=True)
