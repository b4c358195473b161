"""The interface of every format's decoder, and the two exceptions that a decoder raises."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from nbkit.media.values import Pixels


class DamagedFile(Exception):
    """The file cannot be decoded. The message is a clause that says why."""


class FrameCountChanged(Exception):
    """The decoded frames differ from those listed. The decoder has a new timeline, so plan again."""


@dataclass
class FrameTimes:
    """The second at which each frame appears, counted from the first, followed by the end of the last."""

    times: list[float]
    #: How far the format's rounding may have moved a time.
    slack: float = 1e-6

    @property
    def frames(self) -> int:
        return len(self.times) - 1


class Decoder(Protocol):
    """An open file. The constructor reads only headers, so that a huge picture can be refused in time."""

    height: int
    width: int
    timeline: FrameTimes

    def probe(self) -> None:
        """Decode just enough to know the displayed size, and where the frames begin."""

    def count_frames(self) -> None:
        """Decode just enough to make ``timeline`` exact."""

    def frames(self, indices: Sequence[int], height: int, width: int) -> Iterator[Pixels]:
        """Yield the frames at rising ``indices``. Each is ``h w 3``, and valid only until the next."""


def read_exactly(file: IO[bytes], count: int) -> bytes:
    """Read ``count`` bytes, or raise ``DamagedFile`` if the file ends first."""
    data = file.read(count)
    if len(data) < count:
        raise DamagedFile("it is cut short")
    return data
