"""Deformable attention against its definition, written out in float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.acceleration.deformable_sampling import sample_with_embedding_bag
from hybridseg.networks.blocks.detrans import (
    DeformableAttention,
    DeTrans,
    build_position_encoding,
    sample_with_grid,
)

SHAPES = st.tuples(*[st.integers(1, 5)] * 3)


def sample_trilinear(values, location):
    """Return the trilinear sample of (D, H, W, channel) `values` at `location`."""
    d, h, w = (
        (1 - (torch.arange(size) - coordinate).abs()).clamp(min=0)
        for size, coordinate in zip(values.shape[:3], location, strict=True)
    )
    return torch.einsum("d,h,w,dhwc->c", d, h, w, values)


def compute_reference_sample(values, locations, weights):
    points, *sizes = weights.shape
    sums = [
        sum(
            weights[p, b, q, h] * sample_trilinear(values[b, ..., h, :], locations[:, p, b, q, h])
            for p in range(points)
        )
        for b, q, h in itertools.product(*map(range, sizes))
    ]
    return torch.stack(sums).view(*sizes, -1)


def compute_output_and_gradients(function, output_gradient, inputs):
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs, output_gradient.to(result))]


@given(shape=SHAPES, batch=st.integers(1, 2), heads=st.integers(1, 2), points=st.integers(1, 3))
def test_samples_and_gradients_match_the_reference(shape, batch, heads, points):
    size = (points, batch, 4, heads)
    map_size = torch.tensor(shape).view(3, 1, 1, 1, 1)
    locations = torch.rand(3, *size) * (map_size + 3) - 2  # Some lie partly or wholly outside.
    inputs = [torch.randn(batch, *shape, heads, 5), locations, torch.rand(size)]
    output_gradient = torch.randn(*size[1:], 5)
    float64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    expected = compute_output_and_gradients(
        compute_reference_sample, output_gradient, float64_inputs
    )
    float32_inputs = [tensor.requires_grad_() for tensor in inputs]
    for sampler, sampler_inputs, tolerance in (
        (sample_with_embedding_bag, float64_inputs, 1e-12),
        (sample_with_embedding_bag, float32_inputs, 1e-5),
        (sample_with_grid, float64_inputs, 1e-12),
    ):
        actual = compute_output_and_gradients(sampler, output_gradient, sampler_inputs)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)


def test_out_of_bounds_locations_give_zero_and_nan_propagates():
    locations = torch.tensor([1e30, -math.inf, math.inf, math.nan]).expand(3, 1, 1, 4)[..., None]
    sums = sample_with_embedding_bag(
        torch.ones(1, 2, 3, 4, 1, 1), locations, torch.ones(1, 1, 4, 1)
    )
    torch.testing.assert_close(sums.flatten(), torch.tensor([0, 0, 0, math.nan]), equal_nan=True)


def compute_reference_attention(attention, queries, maps):
    """Return the attention of flat ``queries`` to one sample's (D, H, W, width) ``maps``."""
    heads, points, levels = attention.heads, attention.points, len(maps)
    values = [attention.values(level).unflatten(-1, (heads, -1)) for level in maps]
    sizes = [torch.tensor(level.shape[:3]).double() for level in maps]
    centers = [
        (torch.tensor(index) + 0.5) / size
        for level, size in zip(maps, sizes, strict=True)
        for index in itertools.product(*map(range, level.shape[:3]))
    ]
    rows = []
    for query, center in zip(queries, centers, strict=True):
        offsets = attention.offsets(query).view(3, levels, points, heads)
        weights = attention.weights(query).view(-1, heads).softmax(0).view(levels, points, heads)
        by_head = [
            sum(
                weights[n, p, h]
                * sample_trilinear(
                    values[n][..., h, :], center * sizes[n] - 0.5 + offsets[:, n, p, h]
                )
                for n, p in itertools.product(range(levels), range(points))
            )
            for h in range(heads)
        ]
        rows.append(torch.cat(by_head))
    return attention.join(torch.stack(rows))


def capture_attention(detrans, maps):
    """Return the queries and the output of the first layer's attention."""
    captured = []
    hook = detrans.layers[0].attention.register_forward_hook(
        lambda module, inputs, result: captured.extend([inputs[0], result])
    )
    detrans(maps)
    hook.remove()
    return captured


def test_attention_and_gradients_match_the_reference():
    detrans = DeTrans(12, levels=2, layers=1, heads=3, points=2, dropout=0).double()
    attention = detrans.layers[0].attention
    for parameter in attention.parameters():
        parameter.data.normal_(0, 0.3)
    maps = [torch.randn(1, 12, *shape).double() for shape in ((2, 4, 6), (1, 2, 3))]
    queries, actual = capture_attention(detrans, [level.requires_grad_() for level in maps])
    expected = compute_reference_attention(
        attention, queries[0], [m[0].movedim(0, -1) for m in maps]
    )
    output_gradient, inputs = torch.randn_like(expected), [*maps, *attention.parameters()]
    torch.testing.assert_close(actual[0], expected)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(y, inputs, output_gradient, retain_graph=True)
            for y in (actual[0], expected)
        )
    )


@given(shape=SHAPES, axis=st.sampled_from([None, 0, 1, 2]))
def test_offset_zero_samples_the_query_voxel_and_offset_one_its_neighbor(shape, axis):
    detrans = DeTrans(6, levels=1, layers=1, heads=2, points=4, dropout=0)
    attention = detrans.layers[0].attention
    attention.values.weight.data = attention.join.weight.data = torch.eye(6)
    attention.offsets.bias.data.zero_()
    expected = image = torch.randn(2, 6, *shape)
    if axis is not None:
        attention.offsets.bias.data.view(3, -1)[axis] = 1
        expected = image.roll(-1, axis + 2)
        expected.select(axis + 2, -1).zero_()
    _, actual = capture_attention(detrans, [image])
    torch.testing.assert_close(actual.mT.reshape(image.shape), expected, atol=1e-5, rtol=0)


def test_initial_offsets_match_the_official_code():
    offsets = DeformableAttention(12, heads=6, levels=2, points=4).offsets.bias.view(3, 2, 4, 6)
    assert offsets[:, 1, 2, 0].tolist() == [3, 0, 0]
    assert offsets[:, 0, 1, 1].tolist() == pytest.approx([4 / 3, 2 / 3**0.5, 2])


def test_position_encoding_has_sine_cosine_pairs_for_each_axis():
    coordinates = [(torch.arange(size) + 0.5) / size for size in (2, 3, 5)]
    encoded = build_position_encoding(coordinates, 384).view(2, 3, 5, 3, 64, 2)
    for axis, coordinate in enumerate((1.5 / 2, 0.5 / 3, 3.5 / 5)):
        angle = 2 * math.pi * coordinate / 10000 ** (2 * 7 / 128)
        assert encoded[1, 0, 3, axis, 7].tolist() == pytest.approx(
            [math.sin(angle), math.cos(angle)], abs=1e-6
        )
