"""Telling the user's code from that of libraries, and naming its lines."""

import os
import site
import sysconfig
from pathlib import Path

from nbkit.display import notebook_shell

labels: dict[str, str] = {}
"""File name -> "cell 7", for code from the notebook."""

_NBKIT = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), _NBKIT, "<frozen", "<string")


def is_ours(filename: str) -> bool:
    return filename.startswith(_NBKIT)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def name_line(filename: str, line: int) -> str:
    """A line of a cell, on a rank or in the kernel, or of a file.

    >>> name_line("/home/me/train.py", 12)
    'train.py, line 12'
    """
    # Where IPython knows a file, it answers ("Cell", "In[7]").
    known = getattr(getattr(notebook_shell(), "compile", None), "format_code_name", lambda _: None)(filename)
    cell = known and f"cell {known[1].removeprefix('In[').removesuffix(']')}"
    return f"{labels.get(filename) or cell or os.path.basename(filename)}, line {line}"
