"""H.264 in MP4, as every browser plays it."""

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
from nbkit.media.grid import Film

# Each encoder thread holds frames of its own, so more would cost memory for little speed.
_MAX_THREADS = 2
X264_PARAMS = ":".join(
    [
        "psy=0:aq-mode=0:chroma-qp-offset=-3",  # be true to the pixels, not pleasing: these are results
        "me=dia:weightp=0:partitions=i8x8,p8x8",  # narrower searches, which cost about 0.1 dB
        "chromaloc=1",  # colour is averaged over each 2x2 block, so it sits at the centre
    ]
)


def write_mp4(film: Film, file: IO[bytes], fps: Fraction, quality: float) -> None:
    # 4:2:0 needs even sides. The last row or column is repeated, so nothing is stretched.
    height, width = film.height + film.height % 2, film.width + film.width % 2
    # Fast start rewrites the file to put its index first, which FFmpeg can do only to a named file.
    with (
        _named(file) as draft,
        av.open(draft, "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        options = {
            "preset": "veryfast",
            "crf": f"{23.6 + (75 - quality) * 0.36:.1f}",
            "x264-params": X264_PARAMS,
        }
        stream = container.add_stream("libx264", rate=fps, options=options)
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
        for index, frame in enumerate(film.frames()):
            for plane, channel in zip((red, green, blue), frame, strict=True):
                plane[: film.height, : film.width] = channel
                plane[film.height :] = plane[film.height - 1]
                plane[:, film.width :] = plane[:, film.width - 1, None]
            yuv = rgb.reformat(format="yuv420p", interpolation="AREA")
            yuv.pts, yuv.time_base = index, 1 / fps
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())


@contextmanager
def _named(file: IO[bytes]) -> Iterator[str]:
    """A path whose content becomes the file's."""
    name = getattr(file, "name", None)
    if isinstance(name, str) and os.path.isfile(name):
        yield os.path.abspath(name)
        return
    with tempfile.TemporaryDirectory(prefix="nbkit-") as folder:
        with storage.explaining_no_room(draft := os.path.join(folder, "video.mp4")):
            yield draft
        with open(draft, "rb") as finished:
            shutil.copyfileobj(finished, file)
