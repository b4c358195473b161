"""Paths and URLs, treated alike: ``~`` is expanded, and anything with ``://`` goes through fsspec."""

import errno
import getpass
import io
import os
import posixpath
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

__all__ = [
    "Roots",
    "atomic_write",
    "exists",
    "is_dir",
    "join",
    "listdir",
    "makedirs",
    "open_file",
    "remove",
]

PathLike = str | os.PathLike[str]

# An upload to an object store appears whole or not at all, and a rename there would be a second copy.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}
# These filesystems append in place. Others overwrite the file (gcsfs, FTP), or may do so after a failed
# request (s3fs).
_APPENDING = {"abfs", "az", "oss", "sftp", "smb", "hdfs", "webhdfs", "file"}
# These stores can concatenate objects, if the first has at least this many bytes.
_JOINS_FROM_BYTES = {"gs": 0, "gcs": 0, "s3": 5 * 2**20}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def resolve(path: PathLike) -> tuple[Any, str]:
    """The fsspec filesystem of ``path`` (None for the local disk) and the path within it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {path!r}.")
    text = os.fspath(path)
    if not text:
        raise ValueError("The path is empty. Use '.' for the current folder.")
    text = text.removeprefix("file://")
    if "://" not in text:
        return None, os.path.expanduser(text)
    from fsspec.core import url_to_fs

    filesystem, inner = url_to_fs(text)
    # Another rank may have written since this process last looked.
    filesystem.invalidate_cache()
    return filesystem, inner


def join(path: PathLike, *names: str) -> str:
    """Return a path or URL with names added to it. ``pathlib`` would fold the ``//`` of a URL.

    Args:
        path: A local path or an fsspec URL.
        *names: The folders and the file to add.

    Examples:
        >>> join("s3://bucket/runs/", "first", "log.txt")
        's3://bucket/runs/first/log.txt'
    """
    return posixpath.join(os.fspath(path), *names)


def exists(path: PathLike) -> bool:
    """Return whether a file or folder is there.

    Args:
        path: A local path or an fsspec URL.

    Examples:
        >>> exists("memory://docs/nothing")
        False
    """
    filesystem, inner = resolve(path)
    return os.path.exists(inner) if filesystem is None else bool(filesystem.exists(inner))


def is_dir(path: PathLike) -> bool:
    """Return whether a folder is there.

    Args:
        path: A local path or an fsspec URL.

    Examples:
        >>> is_dir(".")
        True
    """
    filesystem, inner = resolve(path)
    return os.path.isdir(inner) if filesystem is None else bool(filesystem.isdir(inner))


def modified_at(path: PathLike) -> float:
    """When a file was last written, in seconds since 1970, or 0 on a filesystem that keeps no times."""
    filesystem, inner = resolve(path)
    try:
        return (
            os.path.getmtime(inner) if filesystem is None else float(filesystem.modified(inner).timestamp())
        )
    except NotImplementedError:
        return 0.0


def listdir(path: PathLike) -> list[str]:
    """Return the sorted names in a folder, without the folder's own path.

    Args:
        path: A local path or an fsspec URL.

    Raises:
        NotADirectoryError: ``path`` is a file.

    Examples:
        >>> makedirs("memory://docs/listed/inner")
        >>> listdir("memory://docs/listed")
        ['inner']
    """
    filesystem, inner = resolve(path)
    if filesystem is None:
        return sorted(os.listdir(inner))
    if filesystem.isfile(inner):
        raise NotADirectoryError(f"{os.fspath(path)} is a file, not a folder.")
    entries = {entry.rstrip("/") for entry in filesystem.ls(inner, detail=False)}
    return sorted(posixpath.basename(entry) for entry in entries - {inner.rstrip("/")})


def makedirs(path: PathLike) -> None:
    """Make a folder and its parents, unless they are there.

    Args:
        path: A local path or an fsspec URL.

    Examples:
        >>> makedirs("memory://docs/a/b")
        >>> exists("memory://docs/a")
        True
    """
    filesystem, inner = resolve(path)
    (os if filesystem is None else filesystem).makedirs(inner, exist_ok=True)


def remove(path: PathLike) -> None:
    """Delete a file, or a folder with all in it. A missing path is not an error, and links are not followed.

    Args:
        path: A local path or an fsspec URL.

    Examples:
        >>> makedirs("memory://docs/old")
        >>> remove("memory://docs/old")
        >>> exists("memory://docs/old")
        False
    """
    filesystem, inner = resolve(path)
    with suppress(FileNotFoundError):
        if filesystem is not None:
            filesystem.rm(inner, recursive=True)
        elif os.path.isdir(inner) and not os.path.islink(inner):
            shutil.rmtree(inner)
        else:
            os.unlink(inner)


def open_file(path: PathLike, mode: str = "rb", **options: Any) -> IO[Any]:
    """Open a file as ``open`` does. Writing makes missing folders, and text is UTF-8 by default.

    Args:
        path: A local path or an fsspec URL. Appending to a URL keeps what is there, also in a store that
            cannot append, and happens on closing.
        mode: As for ``open``.
        **options: Further options of ``open``.

    Returns:
        The open file.

    Examples:
        >>> with open_file("memory://docs/new/note.txt", "w") as file:
        ...     _ = file.write("hello")
        >>> open_file("memory://docs/new/note.txt").read()
        b'hello'
    """
    filesystem, inner = resolve(path)
    if "b" not in mode:
        options.setdefault("encoding", "utf-8")
    if set(mode) & set("wax") and (parent := posixpath.dirname(inner)):
        (os if filesystem is None else filesystem).makedirs(parent, exist_ok=True)
    if "a" in mode and filesystem is not None and not _protocols(filesystem) & _APPENDING:
        tail = _Tail(filesystem, inner)
        return tail if "b" in mode else io.TextIOWrapper(tail, **options)
    file: IO[Any] = (open if filesystem is None else filesystem.open)(inner, mode, **options)
    return file


def _protocols(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


class _Tail(io.BytesIO):
    """A buffer that appends to a remote file on closing, by replacing it. A failure leaves the file as is."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path = filesystem, path

    def close(self) -> None:
        if self.closed:
            return
        data, filesystem, path = self.getvalue(), self._filesystem, self._path
        super().close()
        try:  # many stores' exists() takes any failed request for a missing file
            size = filesystem.info(path)["size"]
        except FileNotFoundError:
            size = 0
        least = [_JOINS_FROM_BYTES[name] for name in _protocols(filesystem) & _JOINS_FROM_BYTES.keys()]
        if size and least and size >= least[0] and hasattr(filesystem, "merge"):
            draft = _draft_name(path)
            try:
                filesystem.pipe_file(draft, data)
                filesystem.merge(path, [path, draft])
            finally:
                with suppress(Exception):  # a draft that stays behind does not undo the append
                    filesystem.rm_file(draft)
        else:
            with _upload(filesystem, path, "wb") as file:
                file.write(b"" if size == 0 else filesystem.cat_file(path))
                file.write(data)


def no_room(error: BaseException, path: PathLike, outcome: str) -> OSError | None:
    """Return an ``OSError`` that names the path and a remedy if ``error`` means a full disk, else None."""
    for code in _NO_ROOM:
        if getattr(error, "errno", None) == code or f"(os error {code})" in str(error):
            advice = "Raise the limit on a file's size" if code == errno.EFBIG else "Free some space"
            message = f"could not write {os.fspath(path)}. {outcome} {advice}, or write elsewhere."
            explained = OSError(code, f"{os.strerror(code)}: {message}")
            vars(explained)["_names_its_path"] = True
            return explained
    return None


@contextmanager
def explaining_no_room(path: PathLike) -> Iterator[None]:
    """Turn a full disk into ``no_room``'s error, even where torch or safetensors hide it behind their own."""
    earlier = sys.exception()
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not earlier and not hasattr(cause, "_names_its_path"):
            if explained := no_room(cause, path, "What was there before is unchanged."):
                raise explained from error
            cause = cause.__context__
        raise


@contextmanager
def atomic_write(path: PathLike, mode: str = "wb") -> Iterator[IO[Any]]:
    """Write a file so that a reader sees the old content or the new, even if this process is killed.

    Args:
        path: A local path or an fsspec URL. Missing folders are made.
        mode: "wb" or "w".

    Returns:
        A context manager that gives a seekable file. That replaces ``path`` only if the block ends well.

    Raises:
        ValueError: The mode is another.
        IsADirectoryError: ``path`` is a folder.

    Examples:
        >>> with atomic_write("memory://docs/result.txt", "w") as file:
        ...     _ = file.write("whole")
        >>> open_file("memory://docs/result.txt", "r").read()
        'whole'
    """
    if mode not in ("w", "wt", "wb"):
        raise ValueError(f"mode={mode!r} cannot replace a whole file. Use 'wb' or 'w'.")
    if is_dir(path):
        raise IsADirectoryError(f"{os.fspath(path)} is a folder. Give the name of a file.")
    filesystem, inner = resolve(path)
    writing = _replace_local(inner, mode) if filesystem is None else _upload(filesystem, inner, mode)
    with explaining_no_room(path), writing as file:
        yield file


def _draft_name(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name[:40]}.{uuid.uuid4().hex[:12]}.partial")


@contextmanager
def _replace_local(path: str, mode: str) -> Iterator[IO[Any]]:
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device such as /dev/null must be written to, never replaced.
        with open_file(path, mode) as file:
            yield file
        return
    path = os.path.realpath(path)
    draft = _draft_name(path)
    try:
        with open_file(draft, mode + "+") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        _sync(draft)
        os.replace(draft, path)
        with suppress(OSError):  # Some network filesystems cannot sync a folder.
            _sync(os.path.dirname(path))
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(draft)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _upload(filesystem: Any, path: str, mode: str) -> Iterator[IO[Any]]:
    # Remote files cannot seek while being written, so the content is gathered on the local disk.
    with tempfile.TemporaryDirectory(prefix="nbkit-") as folder:
        local = os.path.join(folder, "upload")
        staged = f"{filesystem.unstrip_protocol(path)} by way of {tempfile.gettempdir()}"
        with explaining_no_room(staged), open_file(local, mode + "+") as file:
            yield file
        if _protocols(filesystem) & _OBJECT_STORES:
            filesystem.put_file(local, path)
            return
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        draft = _draft_name(path)
        try:
            filesystem.put_file(local, draft)
            filesystem.mv(draft, path)
        finally:
            if filesystem.exists(draft):
                filesystem.rm_file(draft)


class Roots(Mapping[str, str]):
    """Names for the places where a team keeps data, so that code need not spell them out.

    Args:
        roots: Paths or URLs by name.
        user: The folder name that ``user_path`` uses. By default it is the login name.
        **named: Further paths or URLs by name.

    Examples:
        >>> roots = Roots(scratch="/scratch", archive="s3://lab/archive", user="ada")
        >>> roots.path("archive", "run-1")
        's3://lab/archive/run-1'
        >>> roots.user_path("scratch", "run-1")
        '/scratch/ada/run-1'
    """

    def __init__(
        self, roots: Mapping[str, PathLike] | None = None, /, *, user: str | None = None, **named: PathLike
    ) -> None:
        self._roots = {name: os.path.expanduser(root) for name, root in {**(roots or {}), **named}.items()}
        self._user = user

    def __getitem__(self, name: str) -> str:
        if name not in self._roots:
            raise KeyError(f"There is no root named {name!r}. The roots are {sorted(self._roots)}.")
        return self._roots[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._roots)

    def __len__(self) -> int:
        return len(self._roots)

    def __repr__(self) -> str:
        return f"Roots({self._roots!r})"

    def path(self, root: str, *names: str) -> str:
        """Return a path under one of the roots.

        Args:
            root: The root's name.
            *names: The folders and the file below it.

        Raises:
            ValueError: A name begins with a slash, and so would leave the root.
        """
        if absolute := [name for name in names if name.startswith("/")]:
            raise ValueError(f"{absolute[0]!r} would leave the root {root!r}. Drop its leading slash.")
        return join(self[root], *names)

    def user_path(self, root: str, *names: str) -> str:
        """Return a path in this user's folder under one of the roots.

        Args:
            root: The root's name.
            *names: The folders and the file below the user's folder.
        """
        return self.path(root, self._user or getpass.getuser(), *names)
