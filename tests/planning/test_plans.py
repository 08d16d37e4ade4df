import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.data.classes import Classes
from hybridseg.errors import UserError
from hybridseg.networks.cotr import MULTIPLES
from hybridseg.planning.costs import Machine
from hybridseg.planning.cotr import CoTrPlanner
from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.planning.measure import measure_case
from hybridseg.planning.nnunet import build_configurations
from hybridseg.planning.wnet import WNetPlanner
from hybridseg.transforms.load import LoadCased
from planning_cases import make_case
from scans import LABELS, generate_scene, save

LAPTOP, CARD = Machine(2, 16 * 2**30, 2), Machine(100, 24 * 2**30, 2)
TWO = Classes({"0": "background", "1": "organ"})


def make_plan(cases, machine=LAPTOP, overrides=None, dims=3, modalities=(), **options):
    planner = WNetPlanner(dims, **options)
    planner.machine = machine
    return planner.plan(cases, TWO, modalities, overrides or {})[0]


# What nnU-Net 2.8.1 plans for data sets of these sizes: spacing, patch, batch and batch Dice.
@pytest.mark.parametrize(
    ("cases", "classes", "expected"),
    [
        (
            [make_case([1, 1, 1], [36, 50, 35])] * 208,
            3,
            {
                "2d": ([1, 1], [56, 40], 292, True),
                "3d_fullres": ([1, 1, 1], [40, 56, 40], 7, False),
            },
        ),
        (
            [make_case([5, 0.976, 0.976], [90, 512, 512])],
            14,
            {
                "2d": ([0.976, 0.976], [512, 512], 4, True),
                "3d_fullres": ([5, 0.976, 0.976], [32, 224, 224], 2, True),
                "3d_lowres": ([5, 1.8156475, 1.8156475], [56, 192, 160], 2, False),
            },
        ),
    ],
    ids=["hippocampus", "abdomen"],
)
def test_configurations_are_nnunets(cases, classes, expected):
    configurations = build_configurations(
        Fingerprint(cases, Classes({str(n): n for n in range(classes)}), None)
    )
    assert configurations.keys() == expected.keys()
    for name, (spacing, *rest) in expected.items():
        assert configurations[name].spacing == pytest.approx(spacing)
        assert [
            configurations[name].patch_size.tolist(),
            configurations[name].batch_size,
            configurations[name].batch_dice,
        ] == rest


def test_few_thick_slices_come_first_and_get_a_finer_spacing():
    cases = [make_case([1.5, 1.5, step], [220, 250, 10]) for step in [5, 5] + [10] * 8]
    plan = make_plan(cases, CARD, fit=False)
    assert (plan["slice_axis"], plan["spacing"]) == ("R", [5, 1.5, 1.5])
    assert plan["strides"] == [[1, 2, 2], [2, 2, 2], [2, 2, 2], [2, 2, 2]]
    mixed = make_plan(cases + [make_case([10, 1.5, 1.5], [10, 220, 250])] * 5)
    assert mixed["slice_axis"] == "thickest"
    assert mixed["spacing"][0] > 3 * mixed["spacing"][2]


@given(
    spacing=st.tuples(*[st.floats(0.3, 10)] * 3),
    shape=st.tuples(*[st.integers(2, 600)] * 3),
    dims=st.integers(2, 3),
    minutes=st.sampled_from([1, 30, 1000]),
    machine=st.sampled_from([LAPTOP, CARD, Machine(50, 2**31, 4)]),
)
def test_any_data_gets_a_patch_that_the_network_takes(spacing, shape, dims, minutes, machine):
    plan = make_plan([make_case(spacing, shape)] * 5, machine, dims=dims, max_minutes=minutes)
    patch, multiples = np.array(plan["patch_size"]), np.prod(plan["strides"], axis=0)
    assert not (patch % multiples).any()
    assert (patch / multiples).prod() * plan["batch_size"] > 1  # Or BatchNorm fails.
    assert patch.max() <= 1.5 * max(np.multiply(shape, spacing)) / min(plan["spacing"]) + 1


def test_more_time_or_a_faster_machine_gives_a_larger_plan():
    cases = [make_case([3, 0.8, 0.8], [140, 512, 512])] * 20
    plans = [
        make_plan(cases, m, max_minutes=t) for m, t in ((LAPTOP, 10), (LAPTOP, 200), (CARD, 600))
    ]
    voxels, widths = ([np.prod(plan[key]) for plan in plans] for key in ("patch_size", "widths"))
    assert voxels == sorted(set(voxels))
    assert widths[0] < widths[1] <= widths[2]
    assert plans[0]["spacing"][2] > plans[2]["spacing"][2]
    assert "epochs" not in plans[0]
    assert make_plan(cases, CARD)["epochs"] > make_plan(cases)["epochs"] > 0


def test_thin_structures_keep_resolution_and_large_ones_fit_in_patch():
    vessels, polyps = ([make_case([1, 1], [600, 560], thickness)] * 9 for thickness in (1.2, 40))
    thin, bulky = (make_plan(cases, dims=2, max_minutes=10) for cases in (vessels, polyps))
    assert (thin["spacing"], thin["photo_size"]) == ([1, 1], [])
    assert bulky["photo_size"] == bulky["patch_size"]
    assert make_plan(polyps, dims=2, configuration="2d")["photo_size"] == []


def test_remaining_values_are_planned_around_overrides():
    cases = [make_case([1, 1, 1], [100, 100, 100])] * 5
    plan = make_plan(cases, overrides={"spacing": [8, 1, 1], "batch_size": 3})
    assert (plan["spacing"], plan["batch_size"], plan["strides"][0]) == ([8, 1, 1], 3, [1, 2, 2])
    assert plan["patch_size"][0] <= 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"spacing": [1, 1]}}, "spacing needs 3"),
        ({"overrides": {"mirror_axes": [3]}}, "mirror_axes"),
        ({"overrides": {"patch_size": [512] * 3}}, "GB"),
        ({"configuration": "3d_lowres"}, "have 3d_fullres"),
    ],
)
def test_plans_that_cannot_work_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        make_plan([make_case([1, 1, 1], [40, 40, 40])] * 5, **options)


@pytest.mark.parametrize(
    ("modality", "lowest", "retained", "scheme"),
    [
        (["CT"], [-125, -125], 1, "ct"),
        ([], [-1024, -1000], 1, "ct"),
        (["CT"], [-1024, 0], 1, "zscore"),
        (["T2"], [0, 0], 0.5, "zscore_nonzero"),
        (["noNorm"], [0, 0], 1, "none"),
        ([], [0, 0], 1, "zscore"),
    ],
)
def test_normalisation_follows_the_modality(modality, lowest, retained, scheme):
    cases = [make_case([1, 1, 1], [40, 40, 40], lowest=low, retained=retained) for low in lowest]
    assert make_plan(cases, modalities=modality)["normalisation"][0]["scheme"] == scheme


def test_fingerprint_of_real_files(tmp_path):
    cases, foreground = [], []
    for seed in range(8):
        image, label, affine = generate_scene(seed)
        image[:, :, :2] = 0
        files = {"image": save(tmp_path / "a.nii", image, affine)}
        case = LoadCased(None)(files | {"label": save(tmp_path / "b.nii", label, affine)})
        cases.append({"measures": measure_case(case), "label_values": [0, 2, 300], "label": "b"})
        foreground.append(image[label > 0])
    fingerprint, pooled = Fingerprint(cases, Classes(LABELS), None), np.concatenate(foreground)
    assert fingerprint.summarize()["median_shape"] == [12, 18, 20]
    assert fingerprint.thicknesses["left block"] == pytest.approx(12 / 6)
    (window,) = fingerprint.get_normalization(["CT"])
    expected = [*np.percentile(pooled, (0.5, 99.5)), pooled.mean(), pooled.std()]
    assert list(window.values())[1:5] == pytest.approx(expected, abs=1.5)
    assert not {1, 2} & set(fingerprint.find_symmetric_axes())  # The ball lies right and in front.
    scattered = [
        make_case([1, 1], [9, 9], position=position) for position in np.linspace(-0.3, 0.3, 9)
    ]
    assert Fingerprint(scattered, TWO, None).find_symmetric_axes() == [0, 1]


def make_cotr_plan(cases, machine=LAPTOP, **options):
    planner = CoTrPlanner(**options)
    planner.machine = machine
    return planner.plan(cases, TWO, ["CT"], {})[0]


@given(
    spacing=st.tuples(st.floats(0.5, 10), st.floats(0.3, 3)),
    shape=st.tuples(st.integers(2, 600), *[st.integers(8, 512)] * 2),
    minutes=st.sampled_from([1, 45, 3000]),
)
def test_any_scans_get_a_patch_that_cotr_takes_and_no_finer_grid(spacing, shape, minutes):
    sorted_spacing = sorted([*spacing, spacing[1]], reverse=True)
    plan = make_cotr_plan([make_case(sorted_spacing, shape, lowest=-1000)] * 3, max_minutes=minutes)
    patch = np.array(plan["patch_size"])
    assert not (patch % MULTIPLES).any()
    assert (patch <= np.maximum(shape, 32) + 16).all()
    assert (np.array(plan["spacing"]) >= np.array(sorted_spacing) - 1e-5).all()


def test_cotr_uses_paper_size_on_request_or_with_sufficient_budget():
    cases = [make_case([3, 0.76, 0.76], [148, 512, 512], lowest=-1024)] * 21
    paper, ample = (
        make_cotr_plan(cases, CARD, fit=False),
        make_cotr_plan(cases, CARD, max_minutes=600),
    )
    for plan in (paper, ample):
        assert (plan["patch_size"], plan["widths"]) == ([48, 192, 192], [64, 192, 384])
        assert (plan["layers"], plan["batch_size"]) == (6, 2)
        window = [plan["normalisation"][0][key] for key in ("low", "high", "mean", "deviation")]
        assert window == [-958, 327, 82.92, 136.97]
    assert paper["spacing"] == [3, 0.76, 0.76]
    assert make_cotr_plan(cases, max_minutes=45)["widths"] < paper["widths"]


def test_cotr_gives_bone_another_window():
    case = make_case([3, 1, 1], [100, 256, 256], lowest=-1024)
    case["measures"]["intensities"][0]["quantiles"] = list(range(200, 1200))
    assert make_cotr_plan([case])["normalisation"][0]["high"] > 1100
