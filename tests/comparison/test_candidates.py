import pytest
import torch
from monai.bundle import ConfigParser

from hybridseg.comparison.candidates import Candidate, require_distinct
from hybridseg.comparison.measures import measure_network
from hybridseg.comparison.network_specs import DEFAULT_NETWORKS, NETWORK_SPECS, find_shared_patch
from hybridseg.errors import UserError
from hybridseg.networks.doutransnet import DouTransNet
from hybridseg.networks.wnet import WNet


def test_arguments_are_read_as_people_type_them(tmp_path):
    candidate = Candidate.parse(
        "cotr:depths=[1, 1,1],context=non_local,multi_scale=false, dropout=0.2"
    )
    assert candidate.arguments == {
        "depths": [1, 1, 1],
        "context": "non_local",
        "multi_scale": False,
        "dropout": 0.2,
    }
    assert (
        candidate.directory == "cotr_depths_1_1_1_context_non_local_multi_scale_false_dropout_0.2"
    )
    assert Candidate.parse("cotr:context=none").arguments == {"context": "none"}
    (tmp_path / "my net.json").write_text('{"_target_": "SegResNet", "init_filters": 8,}')
    candidate = Candidate.parse(str(tmp_path / "my net.json"))
    assert (candidate.name, candidate.target, candidate.arguments) == (
        "my net",
        "SegResNet",
        {"init_filters": 8},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nwnet", r"Did you mean nnwnet\?"),
        ("segresnet", r"Did you mean SegResNet\?"),
        ("my.Net", "dotted path"),
        ("cotr:layer=2", r"no argument layer. Did you mean layers\?"),
        ("doutransnet:usf=no", "usf must be True or False"),
        ("cotr:2", "give each argument once"),
        ("cotr:layers=2,layers=3", "give each argument once"),
        ("cotr:layers=print(1)", "give each argument once"),
        ("nowhere.json", "nowhere.json"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        Candidate.parse(text)


def test_networks_cannot_share_a_directory():
    with pytest.raises(UserError, match="would share a folder"):
        require_distinct([Candidate.parse("dynunet"), Candidate.parse("DynUNet")])


def make_plan(patch, spacing, widths):
    values = {"patch_size": patch, "spacing": spacing, "widths": widths, "strides": []}
    return values | {
        "in_channels": 1,
        "labels": {"0": "", "1": ""},
        "network_def": {"_target_": ""},
    }


def test_dynunet_is_nnunets_network_for_acdc():
    """As nnU-Net's paper gives it: no kernel crosses the thick slices at first."""
    values = make_plan([20, 256, 224], [5, 1.56, 1.56], [24, 48, 96, 192, 256])
    definition = Candidate.parse("dynunet").build_definition(values)
    assert definition["strides"] == [
        [1, 1, 1],
        [1, 2, 2],
        [2, 2, 2],
        [2, 2, 2],
        [1, 2, 2],
        [1, 2, 2],
    ]
    assert definition["kernel_size"] == [[1, 3, 3], *[[3, 3, 3]] * 5]
    assert definition["filters"] == [32, 64, 128, 256, 320, 320]


def test_sizes_follow_the_plan():
    small, paper = (
        make_plan([32] * 3, [1] * 3, w) for w in ([8, 16, 32, 48, 64], [24, 48, 96, 192, 256])
    )
    widths = [
        Candidate.parse("cotr").build_definition(values)["widths"] for values in (small, paper)
    ]
    assert widths == [[16, 48, 96], [64, 192, 384]]


@pytest.mark.parametrize(
    "names",
    [
        DEFAULT_NETWORKS,
        pytest.param([*NETWORK_SPECS.keys() - DEFAULT_NETWORKS], marks=pytest.mark.slow),
    ],
    ids=["default", "baselines"],
)
@pytest.mark.parametrize("patch", [[36, 20], [6, 40, 24]])
def test_every_builtin_network_accepts_shared_patch(patch, names):
    values = make_plan(patch, [1] * len(patch), [8, 16, 32, 48, 64])
    values |= {"batch_size": 8, "fit_to_machine": True}
    del values["strides"]
    for name in (name for name in names if len(patch) in NETWORK_SPECS[name].dims):
        fitted = values | find_shared_patch([name], values)
        parser = ConfigParser(
            fitted | {"network_def": Candidate.parse(name).build_definition(fitted)}
        )
        image = torch.zeros(1, 1, *fitted["patch_size"])
        with torch.no_grad():
            assert (
                parser.get_parsed_content("network_def").eval()(image).shape[2:] == image.shape[2:]
            )


def test_flops_are_twice_the_published_products():
    with torch.device("meta"):
        assert measure_network(WNet(2, 3), 3, (512, 512))["gflops"] == pytest.approx(
            2 * 42.1, rel=0.01
        )
    network = DouTransNet(image_size=(64, 64), layers=1, patches=[8])
    deeper = DouTransNet(image_size=(64, 64), layers=2, patches=[8])
    layer = (
        measure_network(deeper, 1, (64, 64))["gflops"]
        - measure_network(network, 1, (64, 64))["gflops"]
    )
    assert layer * 1e9 == pytest.approx(2 * (64 * 12 * 768**2 + 2 * 64**2 * 768))
