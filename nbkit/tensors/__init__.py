"""Shapes, nested data, dtypes and samplers."""

from nbkit.tensors.dtypes import is_half, parse_dtype, to_local
from nbkit.tensors.json_values import serialize
from nbkit.tensors.nested import batch_size, to
from nbkit.tensors.nonfinite import find_nonfinite
from nbkit.tensors.samplers import sample_binary, sample_gaussian, sample_gumbel, sample_topk
from nbkit.tensors.shapes import apply_channels_last, shift_dim, tensor_slice, view_range

__all__ = [
    "apply_channels_last",
    "batch_size",
    "find_nonfinite",
    "is_half",
    "parse_dtype",
    "sample_binary",
    "sample_gaussian",
    "sample_gumbel",
    "sample_topk",
    "serialize",
    "shift_dim",
    "tensor_slice",
    "to",
    "to_local",
    "view_range",
]
