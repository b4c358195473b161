"""Every logged value as a record: to a JSON Lines file and a callback, and back from the file."""

import io
import json
import logging
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbkit import storage
from nbkit.display.live import at_cell_end
from nbkit.display.muting import is_muted
from nbkit.distributed import get_rank, get_world_size
from nbkit.monitor.metrics.headers import is_held_out
from nbkit.monitor.metrics.log_files import LocalFile, RemoteFile, remote_file
from nbkit.tensors.readback import Readback, Scalar

OnLog = Callable[[dict[str, Any]], object]

_VALIDATION = "validation_loop"
FIELDS = ("step", "rank", "run", "timestamp", "n", _VALIDATION)
_ESCAPE = "metrics/"
#: Room for some hundred thousand metrics in one update. A line is parsed whole, at many times its size.
MAX_LINE = 2**24


class Logline(NamedTuple):
    """One line of a log. ``validation`` names the validation loop that it comes from, if any."""

    run: str
    rank: int
    step: int
    weight: float
    validation: str | None
    values: dict[str, float]


def _field(name: str) -> str:
    return _ESCAPE + name if name.removeprefix(_ESCAPE) in FIELDS else name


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

    def record(
        self, run: str, step: int, values: dict[str, Scalar], weight: float, validation: str | None
    ) -> None:
        if is_muted():
            return
        fields = {"step": step, "rank": get_rank(), "run": run, "timestamp": round(time.time(), 3)}
        if weight != 1:
            fields["n"] = weight
        if validation:
            fields[_VALIDATION] = validation
        self._waiting.append((fields, [*map(_field, values)], Readback([*values.values()])))
        self.drain(wait=False)
        if self._waiting or isinstance(self._file, RemoteFile):
            at_cell_end(self._settle)

    def drain(self, *, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0][2].ready()):
            fields, names, readback = self._waiting.popleft()
            values = dict(zip(names, readback.result(), strict=True))
            if self._path:
                strict = {name: v if math.isfinite(v) else str(v) for name, v in values.items()}
                self._write(self._path, json.dumps(fields | strict).encode() + b"\n")
            if self._on_log:
                self._on_log({"step": fields["step"]} | values)
        if wait and self._file:
            self._file.flush()

    def _settle(self) -> None:
        try:
            self.drain(wait=True)
        except Exception as error:  # the cell is over, so there is no caller to raise to
            logging.getLogger("nbkit").warning("The last metrics of this cell were not handed on: %s", error)

    def _write(self, path: str, line: bytes) -> None:
        if len(line) > MAX_LINE:
            raise ValueError(
                f"This update makes a line of {len(line):,} characters, and a log's limit is {MAX_LINE:,} "
                f"(16 MiB), so it is not in {path}. Log fewer or shorter names at a time."
            )
        if self._file is not None:
            self._file.write(line)
            return
        path = path.replace("{rank}", str(get_rank()))
        self._file = remote_file(path) if "://" in path else LocalFile(path)
        self._file.write(line)
        self._file.flush()  # so that a wrong URL fails in the first step


def read_records(path: str) -> Iterator[Logline]:
    """The lines of a log. Damaged ones are skipped with a warning."""
    damaged, good = [], 0
    with storage.open_file(path, "rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with storage.open_file(path, "rb") as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ValueError(
                    f"Line {number} of {path} is over the limit of {MAX_LINE:,} characters (16 MiB). "
                    "Delete that line, or pass a file that MetricLogger(log_file=...) wrote."
                )
            if not line.strip():
                continue
            try:
                record = _parse(json.loads(line))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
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


def _parse(record: dict[str, Any]) -> Logline:
    step, weight = int(record["step"]), float(record.get("n", 1))
    if not 0 <= step < 2**53 or not 0 <= weight < math.inf:
        raise ValueError(record)
    validation = record.get(_VALIDATION)
    if not (isinstance(validation, str) and is_held_out(validation)):
        # In the logs of version 0.1, it can only be a metric.
        record, validation = {_ESCAPE + _VALIDATION: validation} | record, None
    values = {
        name.removeprefix(_ESCAPE) if name.removeprefix(_ESCAPE) in FIELDS else name: float(value)
        for name, value in record.items()
        if name not in FIELDS and value is not None
    }
    return Logline(
        str(record.get("run", "run")), int(record.get("rank", 0)), step, weight, validation, values
    )
