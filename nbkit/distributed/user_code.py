"""Telling the user's code from that of libraries, and naming its lines.

A file is a library's if it was installed: it lies in the standard library or a ``site-packages`` folder, or
an installer's record beside its package lists it, as after ``pip install --target``. A project that was
installed in editable mode stays the user's.
"""

import functools
import os
import sysconfig
from pathlib import Path

from nbkit._torch.stacks import TORCH
from nbkit.display import notebook_shell

labels: dict[str, str] = {}
"""File name -> "cell 7", for code from the notebook."""
scripts: set[str] = set()
"""The files that ``%run`` has run. They count as the user's even if they were installed."""

_NBKIT = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


def is_ours(filename: str) -> bool:
    return filename.startswith(_NBKIT)


def is_users(filename: str) -> bool:
    """Whether this file or package folder holds the user's own code. A cell's file name counts too."""
    return filename in scripts or not _is_library(filename)


def is_foundation(filename: str) -> bool:
    """Whether this is code of Python itself, of torch or of nbkit, or code that they have generated."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and not is_install_folder(filename)
    return is_standard or filename.startswith((TORCH, _NBKIT, "<frozen", "<string", "<eval_with_key"))


def is_install_folder(path: str) -> bool:
    """Whether a path is, or lies in, a folder that installers own."""
    return any(part in _INSTALL_FOLDERS or part.endswith(".egg") for part in path.split(os.sep))


@functools.cache
def _is_library(filename: str) -> bool:
    if is_foundation(filename + os.sep) or is_install_folder(filename):
        return True
    if not os.path.isabs(filename):
        return False
    path = Path(filename)
    return any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and modules that installers have recorded as put in this folder."""
    try:
        return _recorded(folder, folder.stat().st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(maxsize=256)
def _recorded(folder: Path, _modified: int) -> frozenset[str]:
    records = [each.read_text(errors="replace") for each in folder.glob("*.dist-info/RECORD")]
    return frozenset(line.split(",")[0].split("/")[0] for text in records for line in text.splitlines())


def name_line(filename: str, line: int) -> str:
    """A line of a cell, on a rank or in the kernel, or of a file.

    >>> name_line("/home/me/train.py", 12)
    'train.py, line 12'
    """
    # Where IPython knows a file, it answers ("Cell", "In[7]").
    known = getattr(getattr(notebook_shell(), "compile", None), "format_code_name", lambda _: None)(filename)
    cell = known and f"cell {known[1].removeprefix('In[').removesuffix(']')}"
    return f"{labels.get(filename) or cell or os.path.basename(filename)}, line {line}"
