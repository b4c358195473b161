"""Decoding video files with FFmpeg. A frame's number is its position in a decode of the whole file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import Interpolation, VideoReformatter

from nbkit.media.clips import warn
from nbkit.media.reading.decoder import DamagedFile, FrameCountChanged, FrameTimes
from nbkit.media.reading.truncation import CONTAINERS, is_truncated
from nbkit.media.values import Pixels

_HDR_TRANSFERS = (16, 18)
# No codec stores a frame further than this from its place in time.
_REORDERING = 32
# In these containers and codecs, each packet is one frame and carries its time. Others may have hidden
# frames, fields or placeholders.
_LISTING_CONTAINERS = ("mov", "matroska")
_LISTING_CODECS = ("h264", "hevc", "vp9", "av1", "prores", "mjpeg", "ffv1", "png", "rawvideo")
# Without the last two flags, the picture comes out about one level darker.
_EXACT = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class _Packet(NamedTuple):
    """A packet whose frame is shown. Its ``place`` also counts the packets that a trimmed clip hides."""

    place: int
    pts: Any
    dts: Any
    duration: int
    is_key: bool


class FFmpegDecoder:
    """The ``Decoder`` of a video file's first ``limit`` frames.

    Where the packets list the frames, decoding starts at a key frame and each frame is checked against the
    list. Otherwise, or once that check fails, frames are counted by decoding from the first.
    """

    def __init__(self, file: IO[bytes], name: str, limit: int | None) -> None:
        self._file, self._name = file, name
        self._limit = None if limit is None else limit + _REORDERING
        self._turns = 0
        with self._open() as container:
            stream = container.streams.best("video") if container.streams.video else None
            if stream is None or stream.codec_context is None:
                raise DamagedFile("it has no video stream in a known codec")
            kind, codec = container.format.name.split(",")[0], stream.codec_context
            self.height, self.width = codec.height, codec.width
            self._aspect = stream.sample_aspect_ratio or 1
            self._tick = Fraction(stream.time_base)
            self._rates = [Fraction(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate]
            self._packets = list(itertools.islice(_list_packets(container, stream, kind), self._limit))
            self._stamps = _in_order(packet.pts for packet in self._packets)
            self._listed = bool(
                self._stamps and kind in _LISTING_CONTAINERS and codec.codec.canonical_name in _LISTING_CODECS
            )
        if len(self._packets) != self._limit and is_truncated(file, kind):
            raise DamagedFile(f"it is cut short after {len(self._packets)} frames")
        self.timeline = self._timeline(self._stamps, len(self._packets))

    def probe(self) -> None:
        with closing(self._decode(threads=False)) as frames:
            first = next(frames, None)
        if first is None:
            raise DamagedFile("no frame could be decoded")
        self._turns = round(first.rotation / 90) % 4
        shown = (first.height, max(round(first.width * self._aspect), 1))
        self.height, self.width = shown[::-1] if self._turns % 2 else shown
        self._is_hdr = first.color_trc in _HDR_TRANSFERS
        # A clip that was cut out of another may begin with frames whose references are gone.
        self._listed = self._listed and first.pts == self._stamps[0]

    def count_frames(self) -> None:
        if not self._listed:
            with closing(self._decode()) as frames:
                stamps = [frame.pts for frame in itertools.islice(frames, self._limit)]
            stored = [packet.dts for packet in self._packets] if len(stamps) == len(self._packets) else []
            self.timeline = self._timeline(_in_order(stamps) or _in_order(stored), len(stamps))

    def frames(self, indices: Sequence[int], height: int, width: int) -> Iterator[Pixels]:
        converter, wanted = VideoReformatter(), set(indices)
        height, width = (width, height) if self._turns % 2 else (height, width)
        numbered = self._seek_and_decode(indices[0]) if self._listed else enumerate(self._decode())
        for index, frame in numbered:
            if index in wanted:
                # Not planar RGB: swscale's fast path to it leaves the last columns of some widths unwritten.
                rgb = converter.reformat(frame, width, height, "rgb24", interpolation=_EXACT).to_ndarray()
                if index == indices[0] and self._is_hdr:
                    warn(f"{self._name} is HDR. It is read without tone mapping, so it will look pale.")
                yield np.rot90(rgb, self._turns)
            if index == indices[-1]:
                return
        raise DamagedFile(f"frame {indices[-1]} could not be decoded")

    def _seek_and_decode(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield numbered frames from the last key frame at or before ``start``.

        If a frame is not the one that the packets list, this recounts and raises ``FrameCountChanged``.
        """
        # In an open GOP, a frame that is stored after a key frame but shown before it needs the previous key
        # frame. So key frames are chosen by the time at which they are shown.
        keys = [packet for packet in self._packets if packet.is_key and packet.pts <= self._stamps[start]]
        key = max(keys, key=lambda packet: packet.pts, default=None)
        first = 0 if key is None else self._stamps.index(key.pts)
        with closing(self._decode(key.place if key and first else 0)) as frames:
            shown = itertools.dropwhile(lambda frame: (frame.pts or 0) < self._stamps[first], frames)
            try:
                for index, frame in zip(range(first, len(self._stamps)), shown, strict=False):
                    # With intra refresh, a key frame only begins a gradual recovery.
                    is_whole = frame.key_frame and frame.pict_type == PictureType.I
                    if frame.pts != self._stamps[index] or (0 < first == index and not is_whole):
                        break
                    yield index, frame
            except av.FFmpegError:
                if not first:
                    raise
        self._listed, listed = False, self.timeline.frames
        self.count_frames()
        if self.timeline.frames < listed:
            warn(f"{self._name} lists {listed} frames, but only {self.timeline.frames} can be decoded.")
        raise FrameCountChanged

    def _open(self) -> Any:
        self._file.seek(0)
        options = {"format_whitelist": ",".join(CONTAINERS)}
        return av.open(self._file, "r", options=options, metadata_errors="replace")

    def _decode(self, place: int = 0, *, threads: bool = True) -> Any:
        """Yield the frames from packet ``place`` on. It skips packets, since a seek uses other timestamps."""
        with self._open() as container:
            stream = container.streams.best("video")
            codec = stream.codec_context
            codec.thread_type = "AUTO" if threads else "SLICE"
            for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
                if number >= place:
                    yield from codec.decode(packet)
                elif number == 0:  # the first packet may hold codec settings that are not repeated
                    codec.decode(packet)
                    codec.decode(None)
                    codec.flush_buffers()
            yield from codec.decode(None)

    def _timeline(self, stamps: list[int], count: int) -> FrameTimes:
        period = 1 / (self._rates[0] if self._rates else Fraction(25))
        if stamps:
            slack, tick = min(float(self._tick), 1e-3), float(self._tick)
            times = [(stamp - stamps[0]) * tick for stamp in stamps]
            # If a constant frame rate explains the times, use that rate: the stored times were rounded, as
            # Matroska's are to milliseconds.
            steady = [
                1 / rate
                for rate in self._rates
                if np.abs(np.arange(count) / float(rate) - times).max() <= min(slack, 0.25 / rate)
            ]
            last = next((packet.duration for packet in self._packets if packet.pts == stamps[-1]), 0) * tick
            if not steady or last > steady[0] + slack:
                return FrameTimes([*times, times[-1] + (last or float(period))], min(slack, tick / 2))
            period = steady[0]
        return FrameTimes([index * period.numerator / period.denominator for index in range(count + 1)])


def _in_order(stamps: Iterable[Any]) -> list[int]:
    """Return the timestamps sorted, or an empty list if any is missing or repeated."""
    listed = list(stamps)
    return [] if None in listed or len(set(listed)) < len(listed) else sorted(listed)


def _list_packets(container: Any, stream: Any, kind: str) -> Iterator[_Packet]:
    """Yield the packets whose frames are shown. They are not decoded, so this is quick."""
    count, shown = 0, []
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise DamagedFile(f"it is cut short or damaged at frame {count}")
        if packet.size and not packet.is_discard:
            shown.append(packet.pts or 0)
            yield _Packet(count, packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe)
        count += bool(packet.size)
    # An MP4 that has fewer packets than it states is truncated, unless it was trimmed. A trimmed clip's
    # frames still fill its stated duration.
    if kind == "mov" and count < stream.frames and stream.duration and len(shown) > 1:
        span = (max(shown) - min(shown)) * (len(shown) + 2) / (len(shown) - 1)
        if span < stream.duration:
            raise DamagedFile(f"it is cut short after {count} of {stream.frames} frames")
