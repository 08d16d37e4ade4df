import pytest
import torch

from hybridseg.networks.doutransnet import VARIANTS, DouTransNet


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def build_on_meta_device(**options):
    with torch.device("meta"):
        return DouTransNet(**options)


def test_paper_variant_has_the_documented_parameter_count():
    assert count_parameters(build_on_meta_device(**VARIANTS[2]["DouTransNet"])) == 92_528_781


@pytest.mark.parametrize(
    ("patches", "grids"), [((16, 14), [14, 16]), ((16, 8), [14, 28]), ((14, 8), [16, 28])]
)
def test_patches_are_measured_in_input_pixels(patches, grids):
    network = build_on_meta_device(patches=patches)
    assert [branch.grid for branch in network.branches] == [[size, size] for size in grids]
    assert network(torch.empty(1, 1, 224, 224, device="meta")).shape == (1, 9, 224, 224)


def test_all_three_ablations_give_transunet():
    network = build_on_meta_device(patches=[16], pooling=False, usf=False)
    assert [len(branch.vit.blocks) for branch in network.branches] == [12]
    assert count_parameters(network.pooling) == 0
    assert [(level.lend, len(level.convolutions)) for level in network.levels] == [(None, 2)] * 2
    assert network(torch.empty(1, 1, 224, 224, device="meta")).shape == (1, 9, 224, 224)
