"""Writing every logged value to a JSON Lines file or a callback, and reading such a file back."""

import atexit
import io
import json
import logging
import math
import os
import threading
import time
import uuid
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

from nbkit import storage
from nbkit.display.live import at_cell_end
from nbkit.display.muting import is_muted, uncharted
from nbkit.distributed import get_rank, get_world_size
from nbkit.monitor.metrics.headers import is_held_out
from nbkit.monitor.metrics.records import RunMark
from nbkit.tensors.readback import Readback, Scalar

OnLog = Callable[[dict[str, Any]], object]

_VALIDATION = "validation_loop"
FIELDS = ("step", "rank", "run", "timestamp", "n", _VALIDATION)
_ESCAPE = "metrics/"
_RESUMED = "resumed_at"  # an integer, which no metric is written as
_BRANCH, _MARK = "run_branch", "run_mark"  # objects, likewise
#: The longest line, with room for over 100,000 metrics. Parsing a line takes many times its size.
MAX_LINE = 2**24
#: Lines go to a URL this often, or sooner once none has been written for ``IDLE_S``.
UPLOAD_INTERVAL_S = 10.0
IDLE_S = 2.0


class LogBranch(NamedTuple):
    """Links the lines from here on to the earlier ones that they go on from."""

    id: str | None
    #: The run's name in those lines, and the id of the last link before them, if there was one.
    parent_run: str
    parent: str | None
    #: Whether it is a run of its own, even if the parent has not gone further.
    is_new: bool


class LogLine(NamedTuple):
    """One line of a log. ``validation`` names the validation loop that it comes from, if any."""

    run: str
    rank: int
    step: int
    weight: float
    validation: str | None
    values: dict[str, float]
    timestamp: float
    #: On a logger's first line after it was loaded or restored, the first step that it had not logged.
    resumed_at: int | None
    branch: LogBranch | None
    mark: RunMark | None


def _field(name: str) -> str:
    """Return the key for a metric in a line. A name that is also one of the ``FIELDS`` gets a prefix."""
    return _ESCAPE + name if name.removeprefix(_ESCAPE) in FIELDS else name


class MetricWriter:
    """Passes each update to the log file and to ``on_log``, as soon as its values have reached the host."""

    def __init__(self, path: str | None, on_log: OnLog | None) -> None:
        if on_log is not None and not callable(on_log):
            raise TypeError(f"on_log={on_log!r} cannot be called. Pass a function that takes a dict.")
        if path and "://" in path and "{rank}" not in path and get_world_size() > 1:
            raise ValueError(
                f"Several ranks cannot append to the one URL {path!r}. Put {{rank}} in it for a file each."
            )
        self._path = path
        self.on_log = on_log
        #: Whether the logger has a table. Then what ``on_log`` gives to a tracker is not charted again.
        self.is_charted = False
        #: The run's name in the last line, and the id of the last link. A saved state keeps them.
        self.place: list[Any] | None = None
        self._for_next_line: dict[str, Any] = {}
        self._file: LocalFile | RemoteFile | None = None
        self._waiting: deque[tuple[dict[str, Any], list[str], list[str], Readback]] = deque()

    def note_resumed(self, step: int, saved_at: Sequence[Any] | None, restore: RunMark | None = None) -> None:
        """Have the next line say that the run goes on from ``step``, of the lines before ``saved_at``."""
        waiting = self._for_next_line.get(_BRANCH) if restore else None
        self._for_next_line, self.place = {_RESUMED: step}, list(saved_at) if saved_at else None
        if saved_at:
            link = waiting or LogBranch(uuid.uuid4().hex[:16], saved_at[0], saved_at[1], False)._asdict()
            self._for_next_line[_BRANCH] = link | {"is_new": restore is not None}
        if restore:
            self._for_next_line[_MARK] = {"kind": restore.kind, "text": restore.text}

    def note_renamed(self) -> None:
        if self.place:
            self._for_next_line.setdefault(
                _BRANCH, LogBranch(None, self.place[0], self.place[1], False)._asdict()
            )

    def record_mark(self, run: str, mark: RunMark) -> None:
        """Write a line that has a mark and no values."""
        if self._path:
            if _MARK in self._for_next_line:
                self.record(run, mark.step, {}, 1.0, None)
            self._for_next_line[_MARK] = {"kind": mark.kind, "text": mark.text}
            self.record(run, mark.step, {}, 1.0, None)

    def record(
        self,
        run: str,
        step: int,
        values: dict[str, Scalar],
        weight: float,
        validation: str | None,
        trained: Container[str] = (),
    ) -> None:
        """``on_log`` gets each name in ``trained`` behind that of the validation loop."""
        if is_muted():
            return
        fields = {"step": step, "rank": get_rank(), "run": run, "timestamp": round(time.time(), 3)}
        if weight != 1:
            fields["n"] = weight
        if validation:
            fields[_VALIDATION] = validation
        if self._for_next_line or not self.place or self.place[0] != run:
            fields, self._for_next_line = fields | self._for_next_line, {}
            link: Any = fields.get(_BRANCH, {})
            self.place = [run, link.get("id") or (self.place and self.place[1])]
        names = labels = [*map(_field, values)]
        if validation:
            labels = [f"{validation} {name}" if name in trained else _field(name) for name in values]
        self._waiting.append((fields, names, labels, Readback([*values.values()])))
        self.drain(wait=False)
        if self._waiting or isinstance(self._file, RemoteFile):
            at_cell_end(self._settle)

    def drain(self, *, wait: bool) -> None:
        """Write the updates whose values have arrived. With ``wait``, write all and flush the file."""
        while self._waiting and (wait or self._waiting[0][-1].ready()):
            fields, names, labels, readback = self._waiting.popleft()
            values = readback.result()
            if self._path:
                strict = {n: v if math.isfinite(v) else str(v) for n, v in zip(names, values, strict=True)}
                self._write(self._path, json.dumps(fields | strict).encode() + b"\n")
            if self.on_log and values:
                with uncharted() if self.is_charted else nullcontext():
                    self.on_log({"step": fields["step"]} | dict(zip(labels, values, strict=True)))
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


def read_records(path: str) -> Iterator[LogLine]:
    """Yield the lines of a log. Damaged ones are skipped with a warning."""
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


def _parse(record: dict[str, Any]) -> LogLine:
    step, weight = int(record["step"]), float(record.get("n", 1))
    if not 0 <= step < 2**53 or not 0 <= weight < math.inf:
        raise ValueError(record)
    validation = record.get(_VALIDATION)
    if not (isinstance(validation, str) and is_held_out(validation)):
        # Any other value under this key is a metric, which a version 1 log wrote without a prefix.
        record, validation = {_ESCAPE + _VALIDATION: validation} | record, None
    resumed_at = record.pop(_RESUMED) if type(record.get(_RESUMED)) is int else None
    values = {
        name.removeprefix(_ESCAPE) if name.removeprefix(_ESCAPE) in FIELDS else name: number
        for name, value in record.items()
        if name not in FIELDS and (number := _number(value)) is not None
    }
    run, rank, timestamp = str(record.get("run", "run")), int(record.get("rank", 0)), record.get("timestamp")
    branch = mark = None
    if isinstance(link := record.get(_BRANCH), dict):
        own, parent = (link[key] and str(link[key]) for key in ("id", "parent"))
        branch = LogBranch(own, str(link["parent_run"]), parent, bool(link["is_new"]))
    if isinstance(noted := record.get(_MARK), dict):
        mark = RunMark(step, "restore" if noted["kind"] == "restore" else "visit", str(noted["text"]))
    return LogLine(
        run, rank, step, weight, validation, values, _number(timestamp) or 0.0, resumed_at, branch, mark
    )


def _number(value: Any) -> float | None:
    """Return a field's number, or None for a field that holds something else, such as a note."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


class LocalFile:
    """Appends each line with one system call, so lines outlive the process and ranks cannot mix theirs."""

    def __init__(self, path: str) -> None:
        self._path, file = path, Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        self._may_be_cut = True  # a crash may have left half a line at the file's end

    def write(self, line: bytes) -> None:
        if self._may_be_cut:
            size = os.fstat(self._descriptor).st_size
            line = b"\n" + line if size and os.pread(self._descriptor, 1, size - 1) != b"\n" else line
            self._may_be_cut = False
        written = 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError as error:
            self._may_be_cut = True
            self._take_back(written)
            raise (
                storage.no_room(error, self._path, "It has the earlier lines, but not this one.") or error
            ) from None

    def flush(self) -> None:
        pass

    def _take_back(self, count: int) -> None:
        """Remove the start of a line, unless another rank has written after it."""
        with suppress(OSError):
            end = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            if count and end == os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, end - count)


class RemoteFile:
    """Appends to a URL in batches, from a thread, so that neither a request nor an outage stops a step.

    A line waits here until the store is known to have it.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._lines: list[bytes] = []
        self._uploading, self._starting = threading.Lock(), threading.Lock()
        self._is_watched = False
        self._last_write = 0.0
        #: How many of the lines were in a request that failed, and may have arrived all the same. None means
        #: that the file is known to end with this process's last upload.
        self._in_doubt: int | None = 0

    def write(self, line: bytes) -> None:
        with self._starting:
            self._lines.append(line)
            self._last_write = monotonic()
            if not self._is_watched:
                self._is_watched = True
                atexit.register(self.flush)
                threading.Thread(target=self._watch, name="nbkit-log-upload", daemon=True).start()

    def flush(self) -> None:
        with self._uploading:
            try:
                self._upload()
            except Exception as error:
                kind = type(error) if type(error) in (PermissionError, FileNotFoundError) else OSError
                raise kind(
                    f"Could not append to {self._url}: {type(error).__name__}: {error}. {len(self._lines):,} "
                    "line(s) are kept for another try. Check the URL and the store, then call flush()."
                ) from error

    def _upload(self) -> None:
        lead = self._reconcile(self._in_doubt) if self._lines and self._in_doubt is not None else b""
        if count := len(self._lines):
            self._in_doubt = count
            with storage.open_file(self._url, "ab") as file:
                file.write(lead + b"".join(self._lines[:count]))
            self._in_doubt, self._lines[:count] = None, []

    def _reconcile(self, count: int) -> bytes:
        """Drop lines that arrived although their request failed. Return a newline if the last was cut off."""
        filesystem, path = storage.resolve(self._url)
        doubted = self._lines[:count]
        try:
            size = os.path.getsize(path) if filesystem is None else filesystem.info(path)["size"]
        except FileNotFoundError:
            return b""
        with storage.open_file(self._url) as file:
            file.seek(max(size - sum(map(len, doubted)) - 1, 0))
            tail = file.read()
        arrived, missing = Counter(tail.splitlines(keepends=True)), []
        for line in doubted:
            arrived[line] -= 1
            missing += [line] * (arrived[line] < 0)
        self._in_doubt, self._lines[:count] = 0, missing
        return b"\n" if tail and not tail.endswith(b"\n") else b""

    def _watch(self) -> None:
        due, failing = monotonic() + UPLOAD_INTERVAL_S, False
        while True:
            sleep(IDLE_S / 4)
            if monotonic() >= due or (not failing and monotonic() >= self._last_write + IDLE_S):
                try:
                    self.flush()
                    failing = False
                except OSError as error:
                    if not failing:
                        logging.getLogger("nbkit").warning("%s", error)
                    failing = True
                due = monotonic() + UPLOAD_INTERVAL_S
            with self._starting:
                if not self._lines:
                    atexit.unregister(self.flush)
                    self._is_watched = False
                    return


_remote_files: weakref.WeakValueDictionary[str, RemoteFile] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_remote_files.clear)


def remote_file(url: str) -> RemoteFile:
    """Return this process's one writer for a URL. Two that each replaced the object would lose lines."""
    return _remote_files.setdefault(url, RemoteFile(url))
