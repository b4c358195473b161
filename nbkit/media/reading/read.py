"""``read_video`` and ``video_info``: a file's frames as a tensor, the way a player would show them."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from numpy.typing import ArrayLike

from nbkit import storage
from nbkit.display import format_bytes
from nbkit.media.encode import as_rate
from nbkit.media.grid import whole_number
from nbkit.media.reading.decoder import DamagedFile, Decoder, FrameCountChanged, FrameTimes

MAX_BYTES = 4 * 2**30
_PIXEL_BYTES = 12
# A small max_bytes is meant for the result, and must not refuse a thumbnail of 4K footage.
_ORDINARY_FRAME_BYTES = 2**27


@dataclass(frozen=True)
class VideoInfo:
    """What ``read_video`` would give for a file. ``fps`` is the mean rate, and 0 for a still picture."""

    frames: int
    fps: float
    height: int
    width: int
    seconds: float


@dataclass
class _ReadRequest:
    """What ``read_video`` was asked for: which frames, at what size, within how much memory."""

    name: str
    start: int = 0
    stop: int | None = None
    step: int = 1
    fps: float | None = None
    size: int | tuple[int, int] | None = None
    max_bytes: int | None = MAX_BYTES

    def check_frame(self, decoder: Decoder) -> None:
        """Refuse a file whose frames are too large to decode. Resizing happens only after decoding."""
        needed = _PIXEL_BYTES * decoder.height * decoder.width
        if self.max_bytes is not None and needed > max(self.max_bytes, _ORDINARY_FRAME_BYTES):
            raise ValueError(
                f"{self.name} states a size of {decoder.width}x{decoder.height}. Decoding one frame would "
                f"take {format_bytes(needed)}, over the limit of {format_bytes(self.max_bytes)}. "
                "If that size is right, raise max_bytes."
            )
        _check_memory(needed)

    def plan(self, decoder: Decoder) -> tuple[list[int], int, int]:
        """Return the frame indices, height and width of the result, or raise if it would be too large."""
        timeline, height, width = decoder.timeline, decoder.height, decoder.width
        stop = timeline.frames if self.stop is None else min(self.stop, timeline.frames)
        if stop <= self.start:
            raise ValueError(
                f"start={self.start} is past the end of {self.name}, which has {timeline.frames} frames."
            )
        if isinstance(self.size, tuple):
            height, width = self.size
        elif self.size is not None:
            height, width = (max(round(side * self.size / min(height, width)), 1) for side in (height, width))
        indices = range(self.start, stop, self.step)
        seconds = timeline.times[stop] - timeline.times[self.start] - timeline.slack
        count = len(indices) if self.fps is None else max(math.ceil(seconds * self.fps), 1)
        needed = _PIXEL_BYTES * count * height * width
        if self.max_bytes is not None and needed > self.max_bytes:
            raise ValueError(
                f"{count:,} frames of {width}x{height} from {self.name} would take {format_bytes(needed)}, "
                f"over the limit of {format_bytes(self.max_bytes)}. "
                "Pass stop, step or size, or raise max_bytes."
            )
        _check_memory(needed)
        if self.fps is None:
            return list(indices), height, width
        return _on_screen(timeline, self.start, stop, np.arange(count) / self.fps), height, width


def _check_memory(needed: int) -> None:
    """Raise if the host lacks the memory. Pillow allocates in pieces, so it would be killed, not refused."""
    import psutil

    if needed > psutil.virtual_memory().total:
        raise MemoryError


def _on_screen(timeline: FrameTimes, start: int, stop: int, seconds: ArrayLike) -> list[int]:
    """Return the frame that is on screen at each of ``seconds``, counted from frame ``start``."""
    moments = np.add(seconds, timeline.times[start] + timeline.slack)
    later: list[int] = np.searchsorted(timeline.times[start + 1 : stop], moments, side="right").tolist()
    return [start + count for count in later]


def read_video(
    path: str | os.PathLike[str],
    *,
    start: int = 0,
    stop: int | None = None,
    size: int | tuple[int, int] | None = None,
    max_bytes: int | None = MAX_BYTES,
    step: int = 1,
    fps: float | None = None,
) -> torch.Tensor:
    """Read an MP4, MOV, WebM, GIF, WebP or PNG file as RGB floats in 0..1, of shape ``c t h w``.

    Args:
        path: A local path or an fsspec URL. The format is told from the content.
        start: The first frame to read.
        stop: The frame to stop before.
        size: ``(height, width)`` to resize to, or the length of the shorter side.
        max_bytes: A larger result is refused before it is decoded. None: no limit.
        step: Read every nth frame, as ``[start:stop:step]`` would.
        fps: Read what is on screen this many times a second, which drops or repeats frames.

    Returns:
        The frames, as a float tensor on the CPU.

    Raises:
        ValueError: The file is cut short, is no video or is too large, or both ``step`` and ``fps`` were
            given.

    Examples:
        >>> from nbkit import save_video
        >>> path = save_video(torch.rand(3, 8, 20, 40), "memory://docs/clip.mp4", fps=16)
        >>> read_video(path, start=2, size=10).shape, read_video(path, fps=4).shape
        (torch.Size([3, 6, 10, 20]), torch.Size([3, 2, 20, 40]))
    """
    start, step = whole_number("start", start, 0), whole_number("step", step, 1)
    stop = None if stop is None else whole_number("stop", stop, start + 1)
    if isinstance(size, (tuple, list)) and len(size) == 2:
        size = (whole_number("size[0]", size[0], 1), whole_number("size[1]", size[1], 1))
    elif size is not None:
        size = whole_number("size", size, 1)
    if fps is not None and step != 1:
        raise ValueError(f"step={step} and fps={fps!r} both choose the frames. Pass one of them.")
    rate = None if fps is None else float(as_rate(fps))
    request = _ReadRequest(os.fspath(path), start, stop, step, rate, size, max_bytes)
    with _opened(request) as decoder:
        request.check_frame(decoder)
        decoder.probe()
        request.plan(decoder)  # refuses a long video before its frames are counted
        decoder.count_frames()
        try:
            return _collect(decoder, *request.plan(decoder))
        except FrameCountChanged:
            pass  # the decoder has corrected its timeline, so plan and read again
        return _collect(decoder, *request.plan(decoder))


def video_info(path: str | os.PathLike[str]) -> VideoInfo:
    """Describe a video file as ``read_video`` would read it.

    Args:
        path: A local path or an fsspec URL.

    Returns:
        Its ``frames``, ``fps``, ``height``, ``width`` and ``seconds``, as attributes.

    Raises:
        ValueError: The file is cut short, or is no video.

    Examples:
        >>> from nbkit import save_video
        >>> video_info(save_video(torch.rand(3, 8, 20, 40), "memory://docs/clip.gif", fps=16))
        VideoInfo(frames=8, fps=16.0, height=20, width=40, seconds=0.5)
    """
    with _opened(_ReadRequest(os.fspath(path))) as decoder:
        decoder.probe()
        decoder.count_frames()
    frames, seconds = decoder.timeline.frames, decoder.timeline.times[-1]
    fps = frames / seconds if seconds else 0.0
    return VideoInfo(frames, round(fps, 9), decoder.height, decoder.width, round(seconds, 9))


def _decoder_for(file: IO[bytes], request: _ReadRequest) -> Decoder:
    from nbkit.media.reading import ffmpeg, pillow

    magic = file.read(12)
    file.seek(0)
    if not magic:
        raise DamagedFile("it is empty")
    if magic.startswith((b"GIF8", b"\x89PNG")):
        return pillow.GifPngDecoder(file, request.stop, is_gif=magic.startswith(b"GIF8"))
    if magic.startswith(b"\xff\xd8\xff"):
        return pillow.JpegDecoder(file)
    if magic[8:] == b"WEBP":
        return pillow.WebPDecoder(file)
    return ffmpeg.FFmpegDecoder(file, request.name, request.stop)


@contextmanager
def _opened(request: _ReadRequest) -> Iterator[Decoder]:
    import av
    from PIL import Image

    with storage.open_file(request.name, "rb") as file:
        try:
            yield _decoder_for(file, request)
        except (DamagedFile, av.FFmpegError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ValueError(
                f"{request.name} cannot be read as a video: {reason}. Check that it is a whole "
                "MP4, MOV, WebM, GIF, WebP or PNG file."
            ) from error
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"{request.name} is within max_bytes, but over Pillow's own limit: {error} "
                "If that size is right, raise PIL.Image.MAX_IMAGE_PIXELS."
            ) from error
        except MemoryError as error:
            raise ValueError(
                f"{request.name} does not fit in memory, though max_bytes={request.max_bytes} allows it. "
                "If the file is sound, read less of it with stop, step or size."
            ) from error


def _collect(decoder: Decoder, indices: list[int], height: int, width: int) -> torch.Tensor:
    repeats = {index: len(list(same)) for index, same in itertools.groupby(indices)}
    video, filled = np.empty((3, len(indices), height, width), np.float32), 0
    for frame, count in zip(decoder.frames(list(repeats), height, width), repeats.values(), strict=True):
        np.divide(frame.transpose(2, 0, 1)[:, None], np.float32(255), out=video[:, filled : filled + count])
        filled += count
    return torch.from_numpy(video)
