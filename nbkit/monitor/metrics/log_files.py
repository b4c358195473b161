"""Where a log's lines go: a file that ranks can share, or a URL."""

import atexit
import logging
import os
import threading
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

from nbkit import storage

UPLOAD_INTERVAL_S = 10.0
IDLE_S = 2.0


class LocalFile:
    """Appends each line with one system call, so lines outlive the process and ranks cannot mix theirs."""

    def __init__(self, path: str) -> None:
        self._path, file = path, Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        self._may_be_cut = True  # by a crash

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
        #: How many of the lines were in a request of unknown outcome. None: the file's end is as we left it.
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
        """Drop lines that arrived although their request failed. Returns what ends a line that was cut."""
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
    """The one writer of a URL in this process. Two that each replaced the object would lose lines."""
    return _remote_files.setdefault(url, RemoteFile(url))
