import re

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from hybridseg.errors import UserError
from hybridseg.networks.blocks.vit_branch import VIT
from hybridseg.networks.doutransnet import RESNET, DouTransNet
from hybridseg.networks.swin_link import SwinLink
from hybridseg.training.imagenet import list_pretrained_parameters, load_pretrained
from hybridseg.training.layer_rates import LayerwiseMuon, freeze_parameters


def make_state_dict(name, **options):
    """Return a random state dict of timm's model `name`, as a stub for its ImageNet weights."""
    return {k: v + 1 for k, v in timm.create_model(name, **options).state_dict().items()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imagenet")
    resnet, vit = make_state_dict(RESNET), make_state_dict(VIT, depth=2, num_classes=3)
    torch.save({"state_dict": resnet}, directory / "one.pth")
    save_file(vit, directory / "other.safetensors")
    return directory, resnet, vit


def build_small_network(channels=1):
    return DouTransNet(channels, 2, (32, 32), layers=1)


def test_directory_initializes_the_resnet_and_both_branches(files):
    directory, resnet, vit = files
    load_pretrained(network := build_small_network(), directory)
    assert all(tensor.equal(resnet[k]) for k, tensor in network.resnet.model.state_dict().items())
    for branch in network.branches:
        assert all(t.equal(vit[f"blocks.{k}"]) for k, t in branch.vit.blocks.state_dict().items())
        assert branch.vit.pos_embed.mean().item() == pytest.approx(1, abs=0.01)


def test_two_channels_get_an_adapted_first_kernel(files):
    load_pretrained(network := build_small_network(2), files[0])
    expected = 1.5 * files[1]["conv1.weight"][:, :2]
    torch.testing.assert_close(network.resnet.model.conv1.weight, expected)


def test_only_missing_models_are_downloaded_without_a_token(files, monkeypatch):
    requests = []

    def record_download(repository, name, revision, token):
        assert re.fullmatch("[0-9a-f]{40}", revision)
        requests.append((repository, token, huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY))
        return files[0] / "other.safetensors"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", record_download)
    load_pretrained(build_small_network(), files[0] / "one.pth")
    assert requests == [(f"timm/{VIT}", False, True)]


def test_download_error_names_both_alternatives():
    with pytest.raises(
        UserError, match=r"(?s)downloaded: No route.*--pretrained_path.*--pretrained False"
    ):
        load_pretrained(build_small_network(), None)


def test_partial_or_mismatched_checkpoints_are_rejected(files, tmp_path):
    _, resnet, _ = files
    invalid_states = {
        "deeper": resnet | {"layer3.22.conv1.weight": torch.zeros(1)},
        "partial": {k: v for k, v in resnet.items() if k != "layer2.3.bn3.running_var"},
        "renamed": {f"backbone.{k}": v for k, v in resnet.items()},
    }
    for name, state in invalid_states.items():
        torch.save(state, tmp_path / name)
        with pytest.raises(UserError, match=f"{name} does not hold the weights of {RESNET}"):
            load_pretrained(build_small_network(), tmp_path / name)


def test_two_files_for_one_model_are_rejected(files, tmp_path):
    for name in ("a.pt", "b.pt"):
        torch.save(files[1], tmp_path / name)
    with pytest.raises(UserError, match=r"both .*a\.pt and .*b\.pt"):
        load_pretrained(build_small_network(), tmp_path)


def test_swin_position_biases_are_resized_for_a_larger_window(tmp_path):
    network = SwinLink(encoder="T", image_size=(384, 384))
    save_file(make_state_dict(network.encoder.source), tmp_path / "swin.safetensors")
    load_pretrained(network, tmp_path / "swin.safetensors")
    table = network.encoder.model.layers[0].blocks[0].attn.relative_position_bias_table
    assert len(table) == 23**2
    assert table.mean().item() == pytest.approx(1, abs=0.02)


def test_layerwise_rates_apply_and_only_pretrained_parameters_are_frozen():
    network = SwinLink(encoder="mobilenetv2")
    freeze_parameters(
        network, ["encoder.model.conv_stem.*", "centre.*"], list_pretrained_parameters(network)
    )
    optimizer = LayerwiseMuon(network, 0.01, {"encoder.*": 0.1, "head.2.*": 10})
    initial = {name: parameter.clone() for name, parameter in network.named_parameters()}
    network(torch.randn(2, 3, 224, 224)).square().mean().backward()
    optimizer.step()
    updates = {n: (p - initial[n]).abs().max().item() for n, p in network.named_parameters()}
    assert updates["encoder.model.conv_stem.weight"] == 0 < updates["centre.0.weight"]
    assert updates["encoder.model.bn1.bias"] == pytest.approx(0.001, rel=0.01)
    assert updates["head.2.bias"] == pytest.approx(0.1, rel=0.01)
