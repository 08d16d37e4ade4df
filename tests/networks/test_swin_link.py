import pytest
import torch

from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.swin_link import VARIANTS, DecoderLevel, SwinLink
from hybridseg.networks.swin_variants import CNNS


def build_on_meta_device(**options):
    with torch.device("meta"):
        return SwinLink(**options)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("variant", "parameters"),
    [("T", 37_081_211), ("S", 58_399_115), ("B", 103_719_353), ("L", 233_145_365)],
)
def test_paper_form_has_the_parameter_count_of_its_description(variant, parameters):
    network = build_on_meta_device(**VARIANTS[variant], bridge_stride=2)
    assert count_parameters(network) == parameters


def test_paper_bridge_downsamples_into_the_decoder_block():
    level = DecoderLevel(8, 4, has_bridge=True, bridge_stride=2).eval()
    x, tokens = torch.randn(1, 8, 3, 3), torch.randn(1, 4, 6, 6)
    assert level.bridge(tokens).shape == x.shape
    torch.testing.assert_close(level(x, tokens), level.block(x + level.bridge(tokens)))


def test_googlenet_encoder_returns_the_maps_at_strides_4_to_32():
    network = build_on_meta_device(in_channels=1, encoder="googlenet", bridge_stride=2)
    image = torch.empty(2, 1, 224, 224, device="meta")
    shapes = [(192, 56, 56), (480, 28, 28), (832, 14, 14), (1024, 7, 7)]
    assert [maps.shape[1:] for maps in network.encoder(image)] == shapes
    assert network(image).shape == (2, 1, 224, 224)
    # torchvision documents 6,624,904 parameters, which include the classifier.
    assert count_parameters(network.encoder) == 6_624_904 - 1025 * 1000


@pytest.mark.parametrize(("size", "window"), [(224, 7), (384, 12), (448, 7)])
def test_window_size_follows_image_size(size, window):
    network = build_on_meta_device(encoder="T", image_size=(size, size))
    assert network.encoder.model.layers[3].blocks[1].window_size == (window, window)
    assert network(torch.empty(1, 3, size, size, device="meta")).shape == (1, 1, size, size)


def test_encoder_returns_the_stage_inputs_of_timm():
    encoder, x, stage_inputs = SwinLink(encoder="T").encoder.eval(), torch.randn(2, 3, 224, 224), []
    with torch.no_grad():
        maps = encoder(x)
        for stage in encoder.model.layers[:3]:
            stage.blocks.register_forward_pre_hook(lambda _, inputs: stage_inputs.append(inputs[0]))
        last = encoder.model.forward_features(x)
    for actual_map, expected_map in zip(maps, [*stage_inputs, last], strict=True):
        torch.testing.assert_close(
            actual_map, expected_map.permute(0, 3, 1, 2), atol=1e-4, rtol=1e-4
        )


def test_plus_encoder_returns_the_normalized_stage_outputs():
    encoder, x = SwinLink(encoder="T+").encoder.eval(), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        stage_outputs = encoder.model.forward_intermediates(x, intermediates_only=True)
        for actual_map, expected_map in zip(encoder(x), stage_outputs, strict=True):
            std, mean = torch.std_mean(expected_map, 1, correction=0, keepdim=True)
            torch.testing.assert_close(
                actual_map, (expected_map - mean) / std, atol=1e-3, rtol=1e-3
            )


def test_ablation_removes_only_the_three_bridges():
    network = build_on_meta_device(encoder="T")
    bridges = [count_parameters(level.bridge) for level in network.levels]
    assert len(bridges) == 3
    assert count_parameters(build_on_meta_device(encoder="T", bridges=False)) == count_parameters(
        network
    ) - sum(bridges)


@pytest.mark.parametrize("encoder", CNNS)
def test_cnn_encoder_predicts_and_matches_its_fused_copy(encoder):
    network, x = SwinLink(1, 3, encoder).eval(), torch.randn(1, 1, 224, 224)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
    with torch.no_grad():
        expected = network.encoder(x)
        actual = FusedNetwork(network, "fp32").network.encoder(x)
        assert network(x).shape == (1, 3, 224, 224)
    for actual_map, expected_map in zip(actual, expected, strict=True):
        assert (actual_map - expected_map).norm() <= 1e-3 * expected_map.norm()


def test_errors_list_the_valid_encoders_and_sizes():
    with pytest.raises(ValueError, match=r"T, S, B, L, T\+, .*, mobilenetv2"):
        SwinLink(encoder="alexnet")
    with pytest.raises(ValueError, match="bridge_stride must be 1 or 2"):
        SwinLink(bridge_stride=3)
    with pytest.raises(ValueError, match=r"\[384, 384\]"):
        SwinLink(image_size=(256, 256))
