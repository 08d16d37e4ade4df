import pytest
import torch

from hybridseg.acceleration.layers import accelerate
from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.cotr import VARIANTS, CoTr

SMALL = {"widths": (8, 12, 24), "layers": 2}
ABLATIONS = [
    {"points": 1, "heads": 4},
    {"multi_scale": False},
    {"cnn_encoder": False},
    {"cnn_encoder": False, "multi_scale": False},
    *(
        {"context": name}
        for name in ("none", "aspp", "pyramid_pooling", "non_local", "transformer")
    ),
]


def count_parameters(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize(
    ("variant", "classes", "parameters"),
    [
        ("CoTr", 12, 41_871_088),
        ("CoTr", 14, 41_872_504),
        ("CoTr-dagger", 12, 36_893_296),
        ("CoTr-star", 12, 27_933_424),
    ],
)
def test_variants_have_the_published_parameter_counts(variant, classes, parameters):
    with torch.device("meta"):
        assert count_parameters(CoTr(num_classes=classes, **VARIANTS[variant])) == parameters


def test_submodules_have_the_published_parameter_counts():
    with torch.device("meta"):
        network, without_cnn = CoTr(), CoTr(cnn_encoder=False)
    counts = [
        count_parameters(module)
        for module in (*network.encoder.stages, network.context, *network.decoder)
    ]
    assert counts[:4] == [22_080, 2_336_256, 10_030_080, 8_112_384]
    assert counts[4:] == [9_316_992, 9_143_808, 2_581_248, 319_744]
    assert round(count_parameters(without_cnn) / 1e6) == 22


def test_scales_are_ordered_finest_first():
    scales = CoTr(**SMALL).scales(torch.randn(1, 1, 16, 32, 48))
    shapes = [(16, 32, 48), (16, 16, 24), (8, 8, 12), (4, 4, 6)]
    assert [logits.shape[2:] for logits in scales] == shapes


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_ablation_differs_and_trains_and_predicts(ablation):
    network, image = CoTr(**SMALL, **ablation), torch.randn(2, 1, 16, 32, 48)
    assert count_parameters(network) != count_parameters(CoTr(**SMALL))
    sum(logits.square().mean() for logits in network.scales(image)).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []
    expected = network.eval()(image)
    assert expected.shape == (2, 12, 16, 32, 48)
    torch.testing.assert_close(torch.jit.script(network)(image), expected)
    fused = FusedNetwork(accelerate(network), "bf16")
    assert (fused(image) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("activation", "expected"), [("leaky_relu", True), ("relu", False)])
def test_only_leaky_relu_gives_negative_features(activation, expected):
    network = CoTr(**SMALL, activation=activation)
    maps = network.encoder(torch.randn(1, 1, 16, 32, 32))
    maps.append(network.decoder[0].block(maps[2]))
    assert [bool(level.min() < 0) for level in maps] == [expected] * 5


@pytest.mark.parametrize("positions_once", [False, True])
def test_positions_are_added_to_the_tokens_or_to_every_query(positions_once):
    detrans, inputs = CoTr(**SMALL, positions_once=positions_once).context, []
    for layer in detrans.layers:
        layer.attention.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments))
    detrans([torch.zeros(1, 24, 2, 2, 2), torch.zeros(1, 24, 1, 1, 1)])
    assert [queries.equal(tokens) for queries, tokens, *_ in inputs] == [positions_once] * 2
    assert bool(inputs[0][1].any()) == positions_once


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"context": "ASPP"}, "one of detrans, aspp"),
        ({"heads": 5}, "5 heads"),
        ({"widths": (8, 16, 32)}, "multiple of 6"),
        ({"depths": (1, 1)}, "3 numbers"),
        ({"points": 0}, "points"),
        ({"activation": "gelu"}, "one of leaky_relu, relu"),
    ],
)
def test_error_names_the_invalid_argument(argument, message):
    with pytest.raises(ValueError, match=message):
        CoTr(**SMALL | argument)
