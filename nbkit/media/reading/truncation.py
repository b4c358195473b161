"""Detecting a truncated video file, which FFmpeg would usually read as a shorter video.

Each container has a function that walks its structure, and returns True if the file ends too early.
"""

import os
import struct
from collections.abc import Callable
from typing import IO

_SEGMENT = 0x18538067


def _at(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _mp4(file: IO[bytes], size: int) -> bool:
    position, kind = 0, b""
    while position + 8 <= size:
        head = _at(file, position, 16)
        length, kind = int.from_bytes(head[:4]), head[4:8]
        if length == 1:
            length = int.from_bytes(head[8:].ljust(8, b"\xff"))
        if length < 8:  # the box runs to the end, wherever that is
            return False
        position += length
    # Some cameras append data that is no box. A fragment's header needs its data after it.
    return kind == b"moof" or (position > size and kind in (b"mdat", b"moov"))


def _matroska(file: IO[bytes], size: int) -> bool:
    position = 0
    while position < size:
        head = _at(file, position, 12).ljust(12, b"\x80")
        # The leading zeros of an element's name, and of its length, say how many bytes each has.
        name_bytes = 9 - head[0].bit_length()
        if name_bytes > 4 or not head[name_bytes]:
            return False
        length_bytes = 9 - head[name_bytes].bit_length()
        unknown = 2 ** (7 * length_bytes) - 1
        length = int.from_bytes(head[name_bytes : name_bytes + length_bytes]) & unknown
        # A live recording gives no length for its outer elements, so their children are walked.
        position += name_bytes + length_bytes + (0 if length == unknown else length)
        if length not in (0, unknown) and int.from_bytes(head[:name_bytes]) == _SEGMENT:
            break
    return position > size


def _avi(file: IO[bytes], size: int) -> bool:
    position, streamed = 0, False
    while position + 8 <= size:
        kind, length = struct.unpack("<4sI", _at(file, position, 8))
        if kind != b"RIFF" and not streamed:
            return False
        if kind in (b"RIFF", b"LIST") and length in (0, 2**32 - 1):
            position, streamed = position + 12, True
        elif position + 8 + length > size:
            return True
        else:
            position += 8 + length + length % 2
    return streamed and position < size


def _ogg(file: IO[bytes], size: int) -> bool:
    position, is_last = 0, False
    while (head := _at(file, position, 27 + 255)).startswith(b"OggS") and len(head) >= 27:
        position += 27 + head[26] + sum(head[27 : 27 + head[26]])
        is_last = bool(head[5] & 4)
    return position > size or not is_last


def _flv(file: IO[bytes], size: int) -> bool:
    _, found, rest = _at(file, 0, 1024).partition(b"\x00\x08filesize\x00")
    if found and len(rest) >= 8 and struct.unpack(">d", rest[:8])[0] > size:
        return True
    position = int.from_bytes(_at(file, 5, 4)) + 4
    while position < size:
        position += 11 + int.from_bytes(_at(file, position + 1, 3)) + 4
    return position > size


def _mpegts(file: IO[bytes], size: int) -> bool:
    """MPEG-TS states no length, so check that the file ends on a whole packet. Each begins with 0x47."""
    tail = _at(file, max(size - 1024, 0), 1024)
    layouts = ((188, 188), (188, 192), (204, 204))
    return not any(set(tail[-last::-stride]) == {0x47} for last, stride in layouts)


_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "ogg": _ogg,
    "flv": _flv,
    "mpegts": _mpegts,
}
#: FFmpeg's names for the containers that can be read. Playlists are left out, since they would make FFmpeg
#: open other files and URLs.
CONTAINERS = tuple(_CHECKS)


def is_truncated(file: IO[bytes], container: str) -> bool:
    file.seek(0, os.SEEK_END)
    return _CHECKS[container](file, file.tell())
