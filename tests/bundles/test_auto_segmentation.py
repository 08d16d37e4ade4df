import pytest
import timm
import torch
from safetensors.torch import save_file

from hybridseg.networks.unet import BACKBONES, UNet, get_backbone_strides
from hybridseg.training.imagenet import load_pretrained
from support import AUTO, read_json, read_weights, run

SHORT = {"epochs": 1, "steps_per_epoch": 1}


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    """A random model of timm's, and its file as a stub for the pretrained weights."""
    model = timm.create_model(BACKBONES["dinov2_small"].source).eval()
    save_file(model.state_dict(), path := tmp_path_factory.mktemp("dinov2") / "a.safetensors")
    return model, path


def test_encoder_computes_what_timm_does_with_resampled_weights(dinov2):
    load_pretrained(network := UNet(backbone="dinov2_small").eval(), dinov2[1])
    reference = timm.create_model(BACKBONES["dinov2_small"].source, img_size=256, patch_size=16)
    reference.load_state_dict(network.encoder.state_dict())
    image = torch.randn(1, 3, 256, 256)
    with torch.no_grad():
        expected = reference.forward_features(image)[:, 1:]
        torch.testing.assert_close(network.encoder(image)[0][:, -384:].flatten(2).mT, expected)
    assert network.encoder.blocks[3].mlp.fc1.weight.equal(dinov2[0].blocks[3].mlp.fc1.weight)


def test_pretrained_backbone_takes_a_volume_slice_by_slice():
    with torch.device("meta"):
        network = UNet(1, 4, "convnext_pico", strides=get_backbone_strides("convnext_pico", 3))
        assert network(torch.zeros(2, 1, 3, 64, 32)).shape == (2, 4, 3, 64, 32)


def test_photos_get_the_pretrained_encoder_and_its_license(lesions, dinov2, tmp_path, captured_log):
    flags = SHORT | {"pretrained_path": dinov2[1], "patch_size": [32, 32]}
    run("training", AUTO, lesions, tmp_path, **flags)
    assert "Network: a 2D U-Net on a pretrained dinov2_small" in captured_log.text
    assert "lvd142m, Apache-2.0" in (tmp_path / "docs/README.md").read_text()
    frozen = "blocks.0.mlp.fc1.weight"
    assert read_weights(tmp_path)[f"encoder.{frozen}"].equal(dinov2[0].state_dict()[frozen])


def test_offline_training_warns_and_needs_no_download(lesions, tmp_path, captured_log):
    run("training", AUTO, lesions, tmp_path, **SHORT)
    assert "a network that needs no download" in captured_log.text
    assert read_json(tmp_path / "plan.json")["backbone"] == "scratch"


def test_volumes_train_in_3d_and_fine_tuning_keeps_the_network(scans, tmp_path):
    first = run("training", AUTO, scans, tmp_path / "first", **SHORT, variant="tiny")
    tuned = run("training", AUTO, scans, tmp_path / "tuned", **SHORT, init_from=first)
    assert len(read_json(first / "plan.json")["patch_size"]) == 3
    assert read_json(tuned / "plan.json") == read_json(first / "plan.json")
