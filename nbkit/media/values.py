"""Turning numbers into colours: choosing one value range for a batch, and converting clips to bytes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from nbkit.media.clips import Array, warn

Pixels = NDArray[np.uint8]
ValueRange = tuple[float, float] | Literal["auto"] | None

NAN_COLOUR = (255, 0, 255)
# Few enough values that a piece and its float copy stay in the CPU's cache.
PIECE_VALUES = 2**18
_DEVICE_PIECE_VALUES = 2**22
_SAMPLE_VALUES = 2**16


def _kind(clip: Array) -> str:
    if isinstance(clip, np.ndarray):
        return {"b": "bool", "f": "float"}.get(clip.dtype.kind, "int")
    return "bool" if clip.dtype is torch.bool else "float" if clip.is_floating_point() else "int"


def _pieces(clip: Array) -> Iterator[Array]:
    channels, frames, height, width = clip.shape
    values = PIECE_VALUES if isinstance(clip, np.ndarray) or clip.is_cpu else _DEVICE_PIECE_VALUES
    stride = max(values // (channels * height * width), 1)
    return (clip[:, start : start + stride] for start in range(0, frames, stride))


def _widen(piece: Array) -> Array:
    """Convert a piece to a dtype that supports all arithmetic, which bfloat16 and float8 do not."""
    if isinstance(piece, np.ndarray):
        return piece
    if piece.dtype is torch.bfloat16 and piece.is_cpu:
        # A bfloat16 is the top half of a float32. numpy does the shift, since on pieces this small torch's
        # threads cost more than they save.
        bits: NDArray[np.int32] = np.left_shift(piece.view(torch.int16).numpy(), 16, dtype=np.int32)
        return bits.view(np.float32)
    return piece if piece.dtype is torch.float64 else piece.float()


class ValueStats:
    """The finite extremes of some clips, a sample of their values, and how many pixels are NaN."""

    def __init__(self, clips: Sequence[Array]) -> None:
        self._clips = clips
        self.low, self.high = math.inf, -math.inf
        self.nan_pixels = 0
        self.all_finite = True
        for stored in (piece for clip in clips for piece in _pieces(clip)):
            piece: Any = _widen(stored)
            low, high = float(piece.min()), float(piece.max())
            if not math.isfinite(low) or not math.isfinite(high):
                self.all_finite = False
                self.nan_pixels += int((piece != piece).any(0).sum())
                finite = piece[abs(piece) < math.inf]
                if not len(finite):
                    continue
                low, high = float(finite.min()), float(finite.max())
            self.low, self.high = min(self.low, low), max(self.high, high)

    def sample(self) -> NDArray[np.float64]:
        generator = np.random.default_rng(0)
        picks = []
        for clip in self._clips:
            count = max(_SAMPLE_VALUES // len(self._clips), 64)
            whole = math.prod(clip.shape) <= count
            index: Any = ... if whole else tuple(generator.integers(size, size=count) for size in clip.shape)
            picked = _widen(clip[index])
            picks.append(np.ravel(picked if isinstance(picked, np.ndarray) else picked.cpu().numpy()))
        return np.concatenate(picks, dtype=np.float64)


def _guess_range(stats: ValueStats) -> tuple[float, float]:
    """Return 0..1, unless the floats are plainly in -1..1 or 0..255. A model's overshoot is ignored."""
    low, high = stats.low, stats.high
    if low >= -0.25 and high <= 1.25:
        return 0.0, 1.0
    sample = stats.sample()
    exactly_signed = -1.001 <= low < -0.5 and high <= 1.001
    if exactly_signed or (low >= -1.5 and high <= 1.5 and np.mean(sample < -0.25) > 0.1):
        warn("The values look like -1..1 and are drawn so. Pass value_range=(-1, 1) to confirm, or another.")
        return -1.0, 1.0
    if low >= -32 and 16 <= high <= 288 and np.sum(sample > 2) >= np.sum((sample > 0) & (sample <= 2)):
        warn(
            "The values look like 0..255 and are drawn so. Pass value_range=(0, 255) to confirm, or another."
        )
        return 0.0, 255.0
    if np.mean((sample < -0.25) | (sample > 1.25)) > 0.05:
        _warn_clamped(stats, "0..1")
    return 0.0, 1.0


def _warn_clamped(stats: ValueStats, limits: str) -> None:
    warn(
        f"The values span {stats.low:.3g}..{stats.high:.3g} and were clamped to {limits}. "
        'Pass value_range=(low, high), or "auto" for their full span.'
    )


def _checked(value_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, () if isinstance(value_range, str) else value_range)
        if 0 < high - low < math.inf:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f'value_range={value_range!r} is not a range. Pass (low, high) with low < high, or "auto".'
    )


class PixelConverter:
    """Converts pieces of a batch's clips to bytes, with one value range and colormap for the whole batch."""

    def __init__(self, clips: Sequence[Array], value_range: ValueRange, colormap: Any) -> None:
        auto = isinstance(value_range, str) and value_range == "auto"
        given = None if auto or value_range is None else _checked(value_range)
        self._colours = None if colormap is None else _colour_table(colormap, clips)
        floats, ints = (
            ValueStats([clip for clip in clips if _kind(clip) == kind]) for kind in ("float", "int")
        )
        if auto:
            low, high = min(floats.low, ints.low), max(floats.high, ints.high)
            given = (low, high) if 0 < high - low < math.inf else None
        self._ranges = {
            "bool": (0.0, 1.0),
            "int": given or (0.0, 255.0),
            "float": given or _guess_range(floats),
        }
        if not given and (ints.low < 0 or ints.high > 255):
            _warn_clamped(ints, "0..255")
        elif not given and ints.high == 1:
            warn("The integers are all 0 or 1, which look black. For a mask, pass value_range=(0, 1).")
        self._inside = {
            kind: stats.all_finite
            and self._ranges[kind][0] <= stats.low
            and stats.high <= self._ranges[kind][1]
            for kind, stats in (("float", floats), ("int", ints))
        }
        self._has_nan = floats.nan_pixels > 0
        if self._has_nan:
            warn(f"{floats.nan_pixels:,} pixel(s) are NaN. They are drawn in magenta.")
        #: Whether every pixel will be grey.
        self.grey = not self._has_nan and colormap is None and all(len(clip) == 1 for clip in clips)

    def convert(self, piece: Array) -> Pixels:
        """Convert ``c t h w`` numbers to ``c t h w`` bytes, with one channel or three."""
        kind = _kind(piece)
        low, high = self._ranges[kind]
        piece = _widen(piece)
        if isinstance(piece, np.ndarray):
            pixels = _quantise_array(piece, low, high, clamp=not self._inside.get(kind, True))
        else:
            pixels = _quantise_tensor(piece, low, high)
        if len(pixels) == 4:
            pixels = _over_checkerboard(pixels)
        elif len(pixels) == 1 and self._colours is not None:
            pixels = self._colours[:, pixels[0]]
        if self._has_nan and kind == "float":
            nan = (
                np.isnan(piece).any(0)
                if isinstance(piece, np.ndarray)
                else piece.isnan().any(0).cpu().numpy()
            )
            pixels = np.where(nan, np.array(NAN_COLOUR, np.uint8).reshape(3, 1, 1, 1), pixels)
        return pixels


def _quantise_array(piece: NDArray[Any], low: float, high: float, *, clamp: bool) -> Pixels:
    if piece.dtype == np.uint8 and (low, high) == (0, 255):
        return piece
    dtype = np.float32 if piece.itemsize <= 4 and high - low > 1e-30 else np.float64
    with np.errstate(all="ignore"):
        if low:
            scaled = np.subtract(piece, low, dtype=dtype)
            scaled *= 255 / (high - low)
        else:
            scaled = np.multiply(piece, 255 / high, dtype=dtype)
        scaled += 0.5
        if clamp:
            np.clip(scaled, 0, 255, out=scaled)
        return np.asarray(scaled.astype(np.uint8))


def _quantise_tensor(piece: torch.Tensor, low: float, high: float) -> Pixels:
    """Convert a piece on its own device, so that only bytes are copied to the host."""
    scaled = (piece - low).mul_(255 / (high - low)).add_(0.5).nan_to_num_(0).clamp_(0, 255)
    return scaled.to(torch.uint8).cpu().numpy()


def _over_checkerboard(rgba: Pixels) -> Pixels:
    rows, columns = np.ogrid[: rgba.shape[2], : rgba.shape[3]]
    board = np.where((rows // 4 + columns // 4) % 2, 153, 204).astype(np.uint16)
    alpha = rgba[3].astype(np.uint16)
    return np.asarray((rgba[:3] * alpha + board * (255 - alpha) + 127) // 255, np.uint8)


def _colour_table(colormap: Any, clips: Sequence[Array]) -> Pixels:
    import matplotlib

    if all(len(clip) != 1 for clip in clips):
        raise ValueError(
            f"colormap={colormap!r} applies to clips of one channel, and these have {len(clips[0])}. "
            "Select a channel, or leave it out."
        )
    if isinstance(colormap, str) and colormap in matplotlib.colormaps:
        colormap = matplotlib.colormaps[colormap]
    if not callable(colormap):
        raise ValueError(f'colormap={colormap!r} is not one of matplotlib\'s. Try "viridis" or "coolwarm".')
    return np.asarray(np.rint(colormap(np.linspace(0, 1, 256))[:, :3].T * 255), np.uint8)
