"""Splitting the user's tensors, lists and dicts into rows of clips, each a ``c t h w`` view."""

import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit.tensors import to_local

Array = torch.Tensor | np.ndarray[Any, Any]
Videos = Array | Sequence[Any] | Mapping[Any, Any]

CHANNELS = (1, 3, 4)
_ALIASES = {
    **dict.fromkeys(("channel", "channels"), "c"),
    **dict.fromkeys(("time", "f", "frame", "frames"), "t"),
    "height": "h",
    "width": "w",
    "batch": "b",
}
_USUAL = (
    "b c t h w",
    "b t c h w",
    "b t h w c",
    "c t h w",
    "t c h w",
    "t h w c",
    "b t h w",
    "c h w",
    "h w c",
    "t h w",
    "h w",
)


class ClipRow(NamedTuple):
    """The clips of one row of a grid, and the label that is drawn above them."""

    label: str | None
    clips: list[Array]


def warn(message: str) -> None:
    """Issue a warning that points at the first line outside ``nbkit.media``."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nbkit.media"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def collect(videos: Videos, layout: str, sizes: Mapping[str, int] | None) -> tuple[list[ClipRow], str]:
    """Return one row for each entry of a dict, or a single unlabelled row for any other input.

    The second result is a sentence about the first array that may hold images and not a clip, if any does.
    """
    axes = _parse(layout)
    entries = videos.items() if isinstance(videos, Mapping) else [(None, videos)]
    rows, doubt = [], ""
    for key, value in entries:
        name = f"videos[{key!r}]" if isinstance(videos, Mapping) else "videos"
        parts = (
            {f"{name}[{i}]": v for i, v in enumerate(value)}
            if isinstance(value, (list, tuple))
            else {name: value}
        )
        arrays = {part: _as_array(part, array) for part, array in parts.items()}
        clips = [
            clip for part, array in arrays.items() for clip in _split(part, array, layout, axes, sizes or {})
        ]
        for part, array in arrays.items():
            doubt = doubt or _doubt(part, tuple(array.shape), axes)
        if not clips:
            raise ValueError(f"{name} is empty. Pass at least one clip.")
        rows.append(ClipRow(str(key) if isinstance(videos, Mapping) else None, clips))
    if not rows:
        raise ValueError("videos is an empty dict. Pass at least one clip.")
    return rows, doubt


def _doubt(name: str, shape: tuple[int, ...], axes: list[list[str]]) -> str:
    """Say how an array was read, if it lacks the layout's batch axis and fits ``b c h w`` as well."""
    if axes != [[axis] for axis in "bcthw"] or len(shape) != 4:
        return ""
    # One grey picture reads alike both ways, and four colour frames are likelier than images with alpha.
    if shape[1] not in CHANNELS or shape[:2] in ((1, 1), (3, 4)):
        return ""
    channels, images = (f"{shape[0]} {word}{'s' * (shape[0] > 1)}" for word in ("channel", "image"))
    return (
        f"{name} has shape {shape}, and is drawn as one clip with {channels} and {shape[1]} "
        f'frame{"s" * (shape[1] > 1)}. For {images}, pass layout="b c h w". For a clip, pass "c t h w".'
    )


def _parse(layout: str) -> list[list[str]]:
    """Return each dimension's axis names: several for a group such as ``(b t)``, and none for ``1``."""
    if not isinstance(layout, str) or not re.fullmatch(r"(?:[\w\s]|\([\w\s]*\))*", layout):
        raise ValueError(f'layout={layout!r} cannot be read. Name each axis, as in "b c t h w".')
    spaced = " ".join(layout) if layout.isalpha() else layout
    axes = [
        [_ALIASES.get(name, name) for name in re.findall(r"\w+", token) if name != "1"]
        for token in re.findall(r"\([^)]*\)|\w+", spaced.lower())
    ]
    names = [name for axis in axes for name in axis]
    if len(set(names)) < len(names) or not {"h", "w"} <= set(names):
        raise ValueError(f'layout={layout!r} must name h and w, and no axis twice, as "b c t h w" does.')
    return axes


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        tensor = to_local(value.detach())
        if tensor.is_meta or tensor.is_complex() or tensor.is_nested:
            kind = "meta" if tensor.is_meta else "complex" if tensor.is_complex() else "nested"
            fix = {"meta": "a tensor with values", "complex": "its .abs()", "nested": "its .unbind()"}[kind]
            raise TypeError(f"{name} is a {kind} tensor, which cannot be drawn. Pass {fix}.")
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_neg()
        try:
            return tensor.numpy() if tensor.is_cpu else tensor
        except TypeError:  # numpy has no bfloat16 or float8
            return tensor
    if isinstance(value, (str, bytes)) or hasattr(value, "__fspath__"):
        raise TypeError(f"{name} is the path {value!r}, not a video. Load it with nbkit.read_video first.")
    if not hasattr(value, "__array__") and not hasattr(value, "__array_interface__"):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a tensor or array, or a list or dict of them."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, which cannot be drawn. Pass real numbers or bools.")
    return array


def _split(
    name: str, array: Array, layout: str, axes: list[list[str]], sizes: Mapping[str, int]
) -> list[Array]:
    import einops

    shape = tuple(array.shape)
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}, which holds no pixels. Pass at least one frame.")
    batch = [axis for axis in axes if axis and not set(axis) & set("cthw")]
    if len(shape) == len(axes) - 1 and batch:
        axes = [axis for axis in axes if axis is not batch[0]]
    if len(shape) != len(axes):
        raise ValueError(
            f'{name} has shape {shape}, but layout="{layout}" has {len(axes)} axes.{_hint(shape)}'
        )
    names = [name for axis in axes for name in axis]
    batch_names = [name for name in names if name not in set("cthw")]
    pattern = " ".join(f"({' '.join(axis)})" for axis in axes)
    target = " ".join([*batch_names, *(name if name in names else "()" for name in "cthw")])
    try:
        lengths = {_ALIASES.get(name, name): size for name, size in sizes.items()}
        clips: Array = einops.rearrange(array, f"{pattern} -> {target}", **lengths)
    except einops.EinopsError as error:
        raise ValueError(
            f'{name} has shape {shape}, which does not fit layout="{layout}" with sizes={dict(sizes)}. '
            'A group such as "(b t)" needs the length of one part, as in sizes={"t": 8}.'
        ) from error
    channels, frames, height, width = clips.shape[-4:]
    if channels not in CHANNELS:
        raise ValueError(
            f'{name} has shape {shape}, which gives {channels} channels under layout="{layout}". '
            f"Channels must be 1, 3 or 4.{_hint(shape)}"
        )
    if width in CHANNELS and min(frames, height) >= 16:
        warn(
            f'{name} has shape {shape}, so it is {width} pixel(s) wide under layout="{layout}".{_hint(shape)}'
        )
    return [clips[index] for index in np.ndindex(*clips.shape[:-4])]


def _hint(shape: tuple[int, ...]) -> str:
    """Suggest the usual layout that fits a shape best, as a sentence for an error or a warning."""
    fitting = []
    for layout in _USUAL:
        if len(names := layout.split()) == len(shape):
            sizes = dict(zip(names, shape, strict=True))
            if sizes.get("c", 1) in CHANNELS:
                fitting.append(
                    (min(sizes["h"], sizes["w"]) <= 4, "c" not in sizes, sizes.get("c") != 3, layout)
                )
    if not fitting:
        return " Give a layout that names each axis, or select 1, 3 or 4 channels."
    best = min(fitting, key=lambda entry: entry[:3])[-1]
    images = f', or "{best.replace("t", "b")}" for images' if best[0] == "t" else ""
    return f' Did you mean layout="{best}"{images}?'
