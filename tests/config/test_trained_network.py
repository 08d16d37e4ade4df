import pytest
import torch

from hybridseg.config.resolution import load_config
from hybridseg.config.trained_network import load_trained_network
from hybridseg.runs.layout import find_bundle
from support import are_tensors_equal


def get_tensors(network):
    return dict(network.named_parameters()) | dict(network.named_buffers())


@pytest.mark.parametrize("name", ["cotr_btcv", "swin_link_thyroid"])
def test_skipped_initialization_gives_same_network(name):
    expected, config = (load_config(find_bundle(name), "inference", {}) for _ in range(2))
    network = load_trained_network(config)
    assert are_tensors_equal(get_tensors(network), get_tensors(expected["network"]))
    assert config["network"] is network


@pytest.mark.parametrize("has_loader", [True, False])
def test_network_is_initialized_only_without_loader(has_loader):
    config = load_config(find_bundle("pda_unet_retina"), "inference", {})
    state = torch.get_rng_state()
    load_trained_network(config if has_loader else config.with_values(network="@network_def"))
    assert torch.get_rng_state().equal(state) == has_loader
