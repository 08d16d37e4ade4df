"""The networks that the papers compare with."""

import pytest
import timm
import torch

from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.blocks.scope_blocks import GlobalBlock, LocalBlock
from hybridseg.networks.hybrid_unet import HybridUNet
from hybridseg.networks.smp_network import SMPNetwork
from hybridseg.networks.transunet import HYBRID_VIT, TransUNet
from hybridseg.training.imagenet import load_pretrained

SMALL_WIDTHS = (4, 4, 8, 8, 8)


def list_block_classes(module):
    return [type(m) for m in module.modules() if isinstance(m, LocalBlock | GlobalBlock)]


@pytest.mark.parametrize(
    ("encoder", "decoder", "encoder_blocks", "decoder_blocks"),
    [
        ("convolution", "transformer", [LocalBlock], [GlobalBlock]),
        ("transformer", "convolution", [GlobalBlock], [LocalBlock]),
        ("series", None, [LocalBlock, GlobalBlock], [LocalBlock, GlobalBlock]),
        ("parallel", None, [LocalBlock, GlobalBlock], [LocalBlock, GlobalBlock]),
    ],
)
def test_hybrid_unet_has_its_blocks_and_trains_every_parameter(
    encoder, decoder, encoder_blocks, decoder_blocks
):
    strides = [[1, 2, 2], [1, 2, 2], [2, 2, 2], [2, 2, 2]]
    network = HybridUNet(3, 2, 3, SMALL_WIDTHS, strides, encoder, decoder)
    assert list_block_classes(network.encoder) == 5 * encoder_blocks
    assert list_block_classes(network.decoder) == 4 * decoder_blocks
    scales = network.scales(torch.randn(2, 2, 4, 32, 16))
    shapes = [(4, 32, 16), (4, 16, 8), (4, 8, 4), (2, 4, 2), (1, 2, 1)]
    assert [logits.shape for logits in scales] == [(2, 3, *shape) for shape in shapes]
    sum(logits.square().mean() for logits in scales).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize(("arrangement", "expected"), [("series", False), ("parallel", True)])
def test_only_parallel_blocks_share_their_input(arrangement, expected):
    network, inputs = HybridUNet(2, widths=SMALL_WIDTHS, encoder=arrangement), []
    for module in network.encoder[0].modules():
        if isinstance(module, LocalBlock | GlobalBlock):
            module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    network(torch.randn(2, 1, 16, 16))
    assert inputs[0].equal(inputs[1]) == expected


def test_transunet_encodes_as_timm_does_and_trains_every_parameter():
    network, image = TransUNet(3, 2, (32, 48), layers=1), torch.randn(2, 3, 32, 48)
    inputs = []
    network.project.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    network(image).square().mean().backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []
    with torch.no_grad():
        torch.testing.assert_close(inputs[0].flatten(2).mT, network.vit.forward_features(image))
        expected = network.eval()(image)
    assert (FusedNetwork(network, "fp32")(image) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.slow
def test_transunet_loads_the_hybrid_vit(tmp_path):
    torch.save(state := timm.create_model(HYBRID_VIT).state_dict(), tmp_path / "vit.pt")
    network = TransUNet(image_size=(32, 48), layers=2)
    load_pretrained(network, tmp_path / "vit.pt")
    for name, tensor in network.vit.state_dict().items():
        assert name == "pos_embed" or tensor.equal(state[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "encoder"),
    [
        ("Unet", "resnet50"),
        ("Linknet", "resnet18"),
        ("PSPNet", "resnet50"),
        ("PSPNet", "mobilenetv2"),
        ("DeepLabV3Plus", "mobilenetv2"),
        ("DeepLabV3Plus", "xception"),
    ],
)
def test_smp_network_loads_its_encoder_and_matches_its_fused_copy(architecture, encoder, tmp_path):
    network, image = SMPNetwork(architecture, encoder, 1, 3).eval(), torch.randn(1, 1, 64, 96)
    torch.save(state := timm.create_model(network.source).state_dict(), tmp_path / "encoder.pt")
    load_pretrained(network, tmp_path / "encoder.pt")
    assert next(network.encoder.parameters()).equal(next(iter(state.values())))
    with torch.no_grad():
        expected = network(image)
    assert expected.shape == (1, 3, 64, 96)
    assert (FusedNetwork(network, "fp32")(image) - expected).norm() < 1e-3 * expected.norm()
