"""The rules of auto_segmentation follow properties of the data, the machine and the budget."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridseg.data.classes import Classes
from hybridseg.errors import UserError
from hybridseg.networks.unet import UNet
from hybridseg.planning.auto import AutoPlanner
from hybridseg.planning.costs import Machine
from planning_cases import make_case

LAPTOP, CARD = Machine(1.5, 16 * 2**30, 2), Machine(100, 24 * 2**30, 2)
CLASSES = Classes({"0": "background", "1": "organ"})


def make_plan(case, minutes=5, machine=LAPTOP, is_online=True, color=1.0, **overrides):
    case["measures"]["traits"] = {"colour": color}
    planner = AutoPlanner(lambda source: is_online, max_minutes=minutes)
    planner.machine = machine
    return planner.plan([case] * 20, CLASSES, (), overrides)[0]


def make_photo(thickness=40.0):
    return make_case([1, 1], [600, 500], thickness)


def test_large_objects_get_a_pretrained_encoder_on_whole_images():
    plan = make_plan(make_photo())
    assert (plan["backbone"], plan["max_rotation"]) == ("dinov2_small", 180)
    assert plan["photo_size"] == plan["patch_size"]
    assert min(plan["patch_size"]) >= 160


def test_without_pretrained_weights_whole_images_train_from_scratch():
    plan = make_plan(make_photo(), is_online=False)
    assert plan["backbone"] == "scratch"
    assert min(plan["photo_size"]) > 64


def test_small_objects_raise_the_image_size():
    large, small = (make_plan(make_photo(thickness), minutes=1) for thickness in (40.0, 4.5))
    assert math.prod(small["photo_size"]) > 2 * math.prod(large["photo_size"])


def test_gray_images_keep_their_top():
    plan = make_plan(make_photo(), color=0.0)
    assert (plan["mirror_axes"], plan["max_rotation"]) == ([0], 15)


def test_thin_structures_keep_their_resolution():
    plan = make_plan(make_photo(1.2))
    assert (plan["backbone"], plan["photo_size"], plan["spacing"]) == ("scratch", [], [1, 1])


THICK, ABDOMEN = ([10, 1.5, 1.5], [9, 220, 220]), ([3, 0.8, 0.8], [120, 512, 512])


@pytest.mark.parametrize(
    ("grid", "options", "dims", "backbone"),
    [
        (THICK, {}, 2, "convnext_pico"),
        (THICK, {"minutes": 600, "machine": CARD}, 2, "convnext_pico"),
        (THICK, {"is_online": False}, 2, "scratch"),
        (ABDOMEN, {}, 2, "convnext_pico"),
        (ABDOMEN, {"minutes": 60, "machine": CARD}, 3, "scratch"),
        (ABDOMEN, {"is_online": False}, 3, "scratch"),
        (ABDOMEN, {"patch_size": [32, 32, 32]}, 3, "scratch"),
        (([1, 1, 1], [40, 40, 40]), {}, 3, "scratch"),
    ],
)
def test_volumes_get_dimensions_by_anisotropy_size_and_budget(grid, options, dims, backbone):
    plan = make_plan(make_case(*grid), **options)
    assert (len(plan["patch_size"]), plan["backbone"]) == (dims, backbone)


@pytest.mark.parametrize("case", [make_photo(), make_photo(1.2), make_case(*ABDOMEN)])
def test_plan_grows_with_the_budget(case):
    short, long = make_plan(case, 2), make_plan(case, 600, CARD)
    assert math.prod(long["patch_size"]) > 2 * math.prod(short["patch_size"])


def test_3d_patch_is_refused_for_2d_images():
    with pytest.raises(UserError, match="two values"):
        make_plan(make_photo(), patch_size=[8, 32, 32])


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.floats(0.3, 8), st.integers(2, 400)), min_size=2, max_size=3),
    st.floats(0.5, 40),
    st.sampled_from([0.1, 10, 1000]),
)
def test_network_accepts_every_planned_patch(axes, thickness, minutes):
    spacing, shape = map(list, zip(*axes, strict=True))
    case = make_case(spacing if len(axes) == 3 else [1, 1], shape, thickness)
    plan = make_plan(case, minutes, is_online=False)
    with torch.device("meta"):
        network = UNet(1, 2, plan["backbone"], plan["widths"], plan["strides"])
    assert not (np.array(plan["patch_size"]) % network.multiples).any()
    # A norm needs several values for each channel.
    assert math.prod(plan["patch_size"]) > math.prod(network.multiples)
