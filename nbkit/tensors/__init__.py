"""Shapes, nested data, dtypes and samplers."""

from nbkit.tensors.dtypes import is_half, parse_dtype, to_local

__all__ = ["is_half", "parse_dtype", "to_local"]
