import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit.tensors import apply_channels_last, is_half, parse_dtype, shift_dim, tensor_slice, view_range


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(shape))))
    return torch.arange(math.prod(shape)).view(shape).permute(order)


@given(tensors(), st.data())
def test_shift_dim_is_moveaxis(x, data):
    source, destination = (data.draw(st.integers(-x.ndim, x.ndim - 1)) for _ in range(2))
    moved = shift_dim(x, source, destination)
    assert moved.is_contiguous()
    assert np.array_equal(moved, np.moveaxis(x.numpy(), source, destination))


@given(tensors(), st.data())
def test_view_range_is_a_reshape_of_those_dimensions(x, data):
    start = data.draw(st.integers(0, x.ndim - 1))
    stop = data.draw(st.integers(start + 1, x.ndim))
    expected = x.numpy().reshape(*x.shape[:start], 1, -1, *x.shape[stop:])
    assert np.array_equal(view_range(x, start, stop, (1, -1)), expected)
    assert np.array_equal(view_range(x, start - x.ndim, stop - x.ndim or None, (1, -1)), expected)


@given(tensors(), st.data())
def test_tensor_slice_is_indexing(x, data):
    begin = [data.draw(st.integers(-n, n - 1)) for n in x.shape]
    size = [data.draw(st.integers(-1, n - b % n)) for n, b in zip(x.shape, begin, strict=True)]
    index = [slice(b % n, None if s < 0 else b % n + s) for n, b, s in zip(x.shape, begin, size, strict=True)]
    assert np.array_equal(tensor_slice(x, begin, size), x.numpy()[tuple(index)])


def test_a_linear_layer_on_channels_last_is_a_pointwise_convolution():
    x, linear = torch.randn(2, 3, 4, 5), torch.nn.Linear(3, 6)
    expected = torch.conv2d(x, linear.weight[..., None, None], linear.bias)
    torch.testing.assert_close(apply_channels_last(x, linear), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: shift_dim(x, 2, 0), "source=2"),
        (lambda x: view_range(x, 1, 3, (6,)), "1:3"),
        (lambda x: view_range(x, 1, 2, (4, -1)), r"shape=\(4, -1\)"),
        (lambda x: tensor_slice(x, [0, 4], [1, 3]), "overrun dimension 1, of length 6"),
        (lambda x: tensor_slice(x, [-3], [1]), "begin=-3"),
        (lambda x: tensor_slice(x, [0], [1, 1]), "equal lengths"),
        (lambda x: apply_channels_last(x, torch.flatten), r"\(12,\)"),
        (lambda x: parse_dtype("bf17"), "'bf17' is not a dtype"),
        (lambda x: parse_dtype("zeros"), "'zeros' is not a dtype"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 6))


def test_dtypes():
    names = "BF16", "fp16", "half", "float32", "torch.float64", torch.int16
    expected = [torch.bfloat16, torch.float16, torch.float16, torch.float32, torch.float64, torch.int16]
    assert list(map(parse_dtype, names)) == expected
    assert list(map(is_half, names)) == [True, True, True, False, False, False]
