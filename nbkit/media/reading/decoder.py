"""What every format's reader offers, and the two ways in which it can fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from nbkit.media.values import Pixels


class DamagedFile(Exception):
    """The file is at fault, not the request."""


class FrameCountChanged(Exception):
    """The frames are not those that were listed. The source has a new timeline, so plan again."""


@dataclass
class FrameTimes:
    """When each frame appears and, last, when the last one ends, in seconds from the first."""

    times: list[float]
    #: How far the format's rounding may have moved a time.
    slack: float = 1e-6

    @property
    def frames(self) -> int:
        return len(self.times) - 1


class Decoder(Protocol):
    """An open file. Making one reads headers only, so that a picture can be refused for its size."""

    height: int
    width: int
    timeline: FrameTimes

    def probe(self) -> None:
        """Decode what it takes to know the shown size, and where the frames begin."""

    def count_frames(self) -> None:
        """Decode what it takes to make the timeline exact."""

    def frames(self, indices: Sequence[int], height: int, width: int) -> Iterator[Pixels]:
        """Some frames in rising order, each ``h w 3`` and valid only until the next."""


def read_exactly(file: IO[bytes], count: int) -> bytes:
    """The next ``count`` bytes, which must all be there."""
    data = file.read(count)
    if len(data) < count:
        raise DamagedFile("it is cut short")
    return data
