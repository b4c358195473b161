"""``read_video``: a file's frames as a tensor, the way a player would show them."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch

from nbkit import storage
from nbkit.display import format_bytes
from nbkit.media.clips import warn
from nbkit.media.grid import whole_number
from nbkit.media.values import Pixels

MAX_BYTES = 4 * 2**30
# Playlists and the like are left out: they would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,ogg,flv"
_HDR_TRANSFERS = (16, 18)
# No codec stores a frame further than this from its place in time.
_REORDERING = 32


class _Damaged(Exception):
    """The file is at fault, not the request."""


@dataclass
class _Request:
    """What ``read_video`` was asked for: which frames, at what size, within how much memory."""

    name: str
    start: int
    stop: int | None
    size: int | tuple[int, int] | None
    max_bytes: int | None

    def plan(self, length: int, height: int, width: int) -> tuple[int, int, int]:
        """The frames, height and width of the result, once it is known to be allowed."""
        count = (length if self.stop is None else min(self.stop, length)) - self.start
        if count <= 0:
            raise ValueError(f"start={self.start} is past the end of {self.name}, which has {length} frames.")
        if isinstance(self.size, tuple):
            height, width = self.size
        elif self.size is not None:
            height, width = (max(round(side * self.size / min(height, width)), 1) for side in (height, width))
        if self.max_bytes is not None and (needed := 12 * count * height * width) > self.max_bytes:
            raise ValueError(
                f"{count:,} frames of {width}x{height} from {self.name} would take {format_bytes(needed)}, "
                f"over the limit of {format_bytes(self.max_bytes)}. Pass stop or size, or raise max_bytes."
            )
        return count, height, width


def read_video(
    path: str | os.PathLike[str],
    *,
    start: int = 0,
    stop: int | None = None,
    size: int | tuple[int, int] | None = None,
    max_bytes: int | None = MAX_BYTES,
) -> torch.Tensor:
    """Read an MP4, MOV, WebM, GIF, WebP or PNG file as RGB floats in 0..1, of shape ``c t h w``.

    Args:
        path: A local path or an fsspec URL. The format is told from the content.
        start: The first frame to read.
        stop: The frame to stop before.
        size: ``(height, width)`` to resize to, or the length of the shorter side.
        max_bytes: A larger result is refused before it is decoded. None: no limit.

    >>> from nbkit import save_video
    >>> read_video(save_video(torch.rand(3, 8, 20, 40), "memory://docs/clip.mp4"), start=2, size=10).shape
    torch.Size([3, 6, 10, 20])
    """
    import av
    from PIL import Image

    start = whole_number("start", start, 0)
    stop = None if stop is None else whole_number("stop", stop, start + 1)
    if isinstance(size, (tuple, list)) and len(size) == 2:
        size = (whole_number("size[0]", size[0], 1), whole_number("size[1]", size[1], 1))
    elif size is not None:
        size = whole_number("size", size, 1)
    request = _Request(os.fspath(path), start, stop, size, max_bytes)
    with storage.open_file(path, "rb") as file:
        magic = file.read(12)
        file.seek(0)
        is_image = magic.startswith((b"GIF8", b"\x89PNG", b"\xff\xd8\xff")) or magic[8:] == b"WEBP"
        try:
            if not magic:
                raise _Damaged("it is empty")
            return _collect(_image_frames(file, request) if is_image else _video_frames(file, request))
        except (_Damaged, av.FFmpegError, Image.DecompressionBombError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ValueError(
                f"{request.name} cannot be read as a video: {reason}. Check that it is a whole "
                "MP4, MOV, WebM, GIF, WebP or PNG file."
            ) from error


def _collect(frames: Iterator[tuple[int, Pixels]]) -> torch.Tensor:
    video, filled = None, 0
    for count, frame in frames:
        if video is None:
            video = np.empty((3, count, *frame.shape[:2]), np.float32)
        np.divide(frame.transpose(2, 0, 1), np.float32(255), out=video[:, filled])
        filled += 1
    if video is None:
        raise _Damaged("no frame could be decoded")
    return torch.from_numpy(video[:, :filled]).contiguous()


def _image_frames(file: IO[bytes], request: _Request) -> Iterator[tuple[int, Pixels]]:
    from PIL import Image, ImageOps

    try:
        with Image.open(file, formats=["GIF", "WEBP", "PNG", "JPEG"]) as image:
            sideways = image.format in ("JPEG", "WEBP") and image.getexif().get(0x0112, 1) > 4
            stored = image.size if sideways else image.size[::-1]
            count, height, width = request.plan(getattr(image, "n_frames", 1), *stored)
            for index in range(request.start, request.start + count):
                image.seek(index)
                frame = ImageOps.exif_transpose(image) if image.format in ("JPEG", "WEBP") else image
                if frame.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 8 bits
                    frame = Image.fromarray((np.asarray(frame) >> 8).astype(np.uint8))
                on_black = Image.new("RGBA", frame.size, "black")
                on_black.alpha_composite(frame.convert("RGBA"))
                yield (
                    count,
                    np.asarray(on_black.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)),
                )
    except (OSError, EOFError, SyntaxError, IndexError, struct.error) as error:
        raise _Damaged(error) from error


def _video_frames(file: IO[bytes], request: _Request) -> Iterator[tuple[int, Pixels]]:
    import av

    converter, flags = av.video.reformatter.VideoReformatter(), av.video.reformatter.Interpolation
    # Without these flags, which older PyAV lacks, the picture comes out about one level darker.
    exact = flags.AREA | getattr(flags, "ACCURATE_RND", 0) | getattr(flags, "FULL_CHR_H_INT", 0)

    def opened() -> Any:
        file.seek(0)
        return av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="replace")

    with opened() as container:
        times = _frame_times(container, request)
    with opened() as container:
        stream = container.streams.best("video")
        stream.thread_type = "AUTO"
        # Only MP4's index is exact enough to seek by; elsewhere frames are counted from the start.
        first = (
            times[request.start] if "mp4" in container.format.name and request.start < len(times) else None
        )
        if first is not None and request.start:
            container.seek(first, stream=stream)
        plan, given = None, 0
        for index, frame in enumerate(container.decode(stream)):
            turns = round(getattr(frame, "rotation", 0) / 90) % 4
            if plan is None:
                shown = (frame.height, round(frame.width * (stream.sample_aspect_ratio or 1)))
                plan = request.plan(len(times), *(shown[::-1] if turns % 2 else shown))
                if stream.codec_context.color_trc in _HDR_TRANSFERS:
                    warn(f"{request.name} is HDR. It is read without tone mapping, so it will look pale.")
            if index < request.start if first is None else frame.pts < first:
                continue
            count, height, width = plan
            height, width = (width, height) if turns % 2 else (height, width)
            # Not planar RGB: swscale's fast path to it leaves the last columns of some widths unwritten.
            rgb = converter.reformat(frame, width, height, "rgb24", interpolation=exact).to_ndarray()
            yield count, np.rot90(rgb, turns)
            given += 1
            if given == count:
                return


def _frame_times(container: Any, request: _Request) -> list[int]:
    """When each frame is shown, in order. Packets are read but not decoded, which is quick."""
    stream = container.streams.best("video") if container.streams.video else None
    if stream is None or stream.codec_context is None:
        raise _Damaged("it has no video stream in a known codec")
    times: list[int] = []
    packets = 0
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise _Damaged(f"it is cut short or damaged at frame {packets}")
        packets += bool(packet.size)
        if packet.size and not packet.is_discard:  # a trimmed clip keeps frames that are not to be shown
            times.append(packet.pts or 0)
        if request.stop is not None and len(times) >= request.stop + _REORDERING:
            return sorted(times)
    # A clip that was trimmed also lists more frames than it gives, but those that it gives fill its time.
    if "mp4" in container.format.name and packets < stream.frames and stream.duration and len(times) > 1:
        span = (max(times) - min(times)) * (len(times) + 2) / (len(times) - 1)
        if span < stream.duration:
            raise _Damaged(f"it is cut short after {packets} of {stream.frames} frames")
    return sorted(times)
