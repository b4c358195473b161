"""Writing H.264 in MP4, with the settings that every browser can play."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import IO

import av
import numpy as np

from nbkit import storage
from nbkit.media.grid import FrameSource

# Each encoder thread holds frames of its own, so more would cost memory for little speed.
_MAX_THREADS = 2
_X264_PARAMS = [
    "psy=0:aq-strength=0.2",  # favour exact pixels over a pleasing picture, but spare bits on dense texture
    "me=dia:subme=2:chroma-me=0:weightp=0:weightb=0:partitions=i8x8,p8x8",  # narrower searches, for speed
    "rc-lookahead=16",
    "chromaloc=1",  # colour is averaged over each 2x2 block, so it sits at the centre
]
_CHROMA_OFFSET = 4
_BLOCKS_SAMPLED = 8192


def _edge_loss(source: FrameSource) -> float:
    """Estimate the colour levels that 4:2:0 subsampling loses at sharp edges, beyond its loss to noise."""
    if source.grey or min(source.height, source.width) < 2:
        return 0.0
    frame = next(source.frames([source.length // 2]))
    y, x = (
        2
        * np.random.default_rng(0)
        .integers([source.height // 2, source.width // 2], size=(_BLOCKS_SAMPLED, 2))
        .T
    )
    blocks = np.stack(
        [frame[:, y + down, x + across] for down in (0, 1) for across in (0, 1)], dtype=np.float32
    )
    lost = (blocks - blocks.mean(1, keepdims=True)).var(0).mean(0)
    return max(float(np.sqrt(lost.mean()) - 3 * np.sqrt(np.median(lost))), 0.0)


def _x264_options(source: FrameSource, quality: float) -> dict[str, str]:
    # Colour gets extra bits, except in flat scenes with sharp edges. There 4:2:0 subsampling has already lost
    # what the bits would keep.
    easing = np.interp(_edge_loss(source), [2, 6], [0, 2 * _CHROMA_OFFSET]) * min((100 - quality) / 25, 1)
    return {
        "preset": "veryfast",
        "crf": f"{np.interp(quality, [0, 75, 100], [51, 26.7, 14.6]):.1f}",
        "x264-params": ":".join([*_X264_PARAMS, f"chroma-qp-offset={int(easing) - _CHROMA_OFFSET}"]),
    }


def write_mp4(source: FrameSource, file: IO[bytes], fps: Fraction, quality: float) -> None:
    # 4:2:0 needs even sides. The last row or column is repeated, so nothing is stretched.
    height, width = source.height + source.height % 2, source.width + source.width % 2
    # Fast start rewrites the file to put its index first, which FFmpeg can do only to a named file.
    with (
        _named(file) as draft,
        av.open(draft, "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        stream = container.add_stream("libx264", rate=fps, options=_x264_options(source, quality))
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        codec = stream.codec_context
        codec.thread_type, codec.thread_count = "FRAME", min(os.cpu_count() or 1, _MAX_THREADS)
        # The BT.601 matrix that swscale applies, limited range, sRGB primaries and transfer. Without
        # these tags, browsers guess from the picture's size.
        codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc = 6, 1, 1, 13
        rgb = av.VideoFrame(width, height, "gbrp")
        green, blue, red = (
            np.frombuffer(plane, np.uint8).reshape(height, -1)[:, :width]  # type: ignore[call-overload]
            for plane in rgb.planes
        )
        for index, frame in enumerate(source.frames()):
            for plane, channel in zip((red, green, blue), frame, strict=True):
                plane[: source.height, : source.width] = channel
                plane[source.height :] = plane[source.height - 1]
                plane[:, source.width :] = plane[:, source.width - 1, None]
            yuv = rgb.reformat(format="yuv420p", interpolation="AREA", threads=1)
            yuv.pts, yuv.time_base = index, 1 / fps
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())


@contextmanager
def _named(file: IO[bytes]) -> Iterator[str]:
    """Yield a path whose content ends up in ``file``: its own path, or else a temporary one."""
    name = getattr(file, "name", None)
    if isinstance(name, str) and os.path.isfile(name):
        yield os.path.abspath(name)
        return
    with tempfile.TemporaryDirectory(prefix="nbkit-") as folder:
        with storage.explaining_no_room(draft := os.path.join(folder, "video.mp4")):
            yield draft
        with open(draft, "rb") as finished:
            shutil.copyfileobj(finished, file)
