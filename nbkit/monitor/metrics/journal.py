"""Every logged value as a record: to a JSON Lines file and a callback, and back from the file."""

import io
import json
import math
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbkit import storage
from nbkit.distributed import get_rank, get_world_size
from nbkit.monitor.metrics.scalars import Readback, Scalar

OnLog = Callable[[dict[str, Any]], object]

FIELDS = ("step", "rank", "run", "timestamp", "n")
_ESCAPE = "metrics/"
_UPLOAD_INTERVAL_S = 10.0


def _field(name: str) -> str:
    return _ESCAPE + name if name.removeprefix(_ESCAPE) in FIELDS else name


class LocalFile:
    """Appends each line with one system call, so lines outlive the process and ranks cannot mix theirs."""

    def __init__(self, path: str) -> None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
            self.write(b"\n")  # a crash cut the last line short

    def write(self, line: bytes) -> None:
        while line:
            line = line[os.write(self._descriptor, line) :]

    def flush(self) -> None:
        pass


class RemoteFile:
    """Appends to a URL in batches, since each append is a request."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lines: list[bytes] = []
        self._due = 0.0
        weakref.finalize(self, self._upload, url, self._lines)

    def write(self, line: bytes) -> None:
        self._lines.append(line)
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        self._upload(self._url, self._lines)
        self._due = time.monotonic() + _UPLOAD_INTERVAL_S

    @staticmethod
    def _upload(url: str, lines: list[bytes]) -> None:
        if lines:
            with storage.open_file(url, "ab") as file:
                file.write(b"".join(lines))
            lines.clear()


class Journal:
    """Hands on each record as soon as its values have reached the host."""

    def __init__(self, path: str | None, on_log: OnLog | None) -> None:
        if on_log is not None and not callable(on_log):
            raise TypeError(f"on_log={on_log!r} cannot be called. Pass a function that takes a dict.")
        if path and "://" in path and "{rank}" not in path and get_world_size() > 1:
            raise ValueError(
                f"Several ranks cannot append to the one URL {path!r}. Put {{rank}} in it for a file each."
            )
        self._path = path
        self._on_log = on_log
        self._file: LocalFile | RemoteFile | None = None
        self._waiting: deque[tuple[dict[str, Any], list[str], Readback]] = deque()

    def record(self, run: str, step: int, values: dict[str, Scalar], weight: float = 1) -> None:
        fields = {"step": step, "rank": get_rank(), "run": run, "timestamp": round(time.time(), 3)}
        if weight != 1:
            fields["n"] = weight
        self._waiting.append((fields, [*map(_field, values)], Readback([*values.values()])))
        self.drain(wait=False)

    def drain(self, *, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0][2].ready()):
            fields, names, readback = self._waiting.popleft()
            values = dict(zip(names, readback.result(), strict=True))
            if self._path:
                strict = {name: v if math.isfinite(v) else str(v) for name, v in values.items()}
                self._open(self._path).write(json.dumps(fields | strict).encode() + b"\n")
            if self._on_log:
                self._on_log({"step": fields["step"]} | values)
        if wait and self._file:
            self._file.flush()

    def _open(self, path: str) -> LocalFile | RemoteFile:
        if self._file is None:
            path = path.replace("{rank}", str(get_rank()))
            self._file = RemoteFile(path) if "://" in path else LocalFile(path)
        return self._file


def read_records(path: str) -> Iterator[tuple[str, int, int, float, dict[str, float]]]:
    """The run, rank, step, weight and values of each line. Damaged lines are skipped with a warning."""
    damaged, good = [], 0
    with storage.open_file(path, "rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with storage.open_file(path, "rb") as file:
        for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="replace"), 1):
            if not line.strip():
                continue
            try:
                record = _parse(json.loads(line))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                damaged.append(number)
            else:
                good += 1
                yield record
    if damaged and not good:
        raise ValueError(
            f'{path} is not a metrics log: line {damaged[0]} should be like {{"step": 0, "loss": 1.5}}. '
            "Pass a file that MetricLogger(log_file=...) wrote."
        )
    if damaged:
        warnings.warn(
            f"Skipped {len(damaged)} damaged line(s) of {path}, first line {damaged[0]}.", stacklevel=3
        )


def _parse(record: dict[str, Any]) -> tuple[str, int, int, float, dict[str, float]]:
    step, weight = int(record["step"]), float(record.get("n", 1))
    if not 0 <= step < 2**53 or not 0 <= weight < math.inf:
        raise ValueError(record)
    values = {
        name.removeprefix(_ESCAPE) if name.removeprefix(_ESCAPE) in FIELDS else name: float(value)
        for name, value in record.items()
        if name not in FIELDS and value is not None
    }
    return str(record.get("run", "run")), int(record.get("rank", 0)), step, weight, values
