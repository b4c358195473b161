"""Background calls under papermill and ``nbconvert --execute``, which end the kernel after the last cell.

Neither tells a kernel which cell is the last, and by the time it is shut down, the job has succeeded. So the
notebook is looked for: one that the runner's command names, or else one in its folder, that begins with the
cells that have been run.
"""

import contextlib
import functools
import json
from collections.abc import Iterable
from concurrent.futures import Future, wait
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from nbkit.display import notebook_shell
from nbkit.errors import GroupClosedError, GroupError
from nbkit.group.future import BackgroundCall
from nbkit.group.output.job_log import is_batch_job

_MOST_PARENTS, _MOST_NOTEBOOKS = 3, 100
_calls: list[BackgroundCall] = []


def watch(call: BackgroundCall) -> None:
    """Make sure that the job does not succeed without this call."""
    shell = notebook_shell()
    if shell and is_batch_job(shell):
        _calls[:] = [*(each for each in _calls if each.state not in ("done", "cancelled")), call]
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def forgive(calls: Iterable[Future[Any]]) -> None:
    """Stop watching these calls. After a restore or a restart, the notebook has dealt with how they ended."""
    over = set(calls)
    _calls[:] = [each for each in _calls if each not in over]


def _after_cell(result: Any) -> None:
    shell = notebook_shell()
    if not (shell and _calls and result and result.success and _may_be_last(shell, result.info.raw_cell)):
        return
    try:
        _finish()
    except BaseException as error:
        shell.showtraceback()
        result.error_in_exec = error


def _finish() -> None:
    while _calls:
        call = _calls[0]
        while not wait([call], timeout=0.2).done and not call.cancelled():
            if call.state == "paused":
                raise GroupError("The notebook ends with its run paused. Resume it, or group.interrupt() it.")
        del _calls[0]
        if call.state == "failed" and not call.was_asked:
            if isinstance(call.exception(), GroupClosedError):
                raise GroupError(
                    "The group was closed while its background run went on. Leave close() out, or wait for "
                    "the run first, with group.futures[-1].result()."
                )
            call.result()


def _may_be_last(shell: Any, source: str) -> bool:
    """Whether this cell may be the notebook's last.

    If the notebook cannot be found, as when it is only in memory, any background cell may be.
    """
    history = _comparable(shell.history_manager.input_hist_raw)
    for notebooks in _notebooks():
        if alike := [cells for cells in notebooks if cells[: len(history)] == history]:
            return history in alike
    return "--background" in source.lstrip().partition("\n")[0]


@functools.cache
def _notebooks() -> tuple[list[list[str]], list[list[str]]]:
    """The code cells of the notebooks that the runner's command names, and of those in its folders."""
    named: set[Path] = set()
    folders = {Path.cwd()}
    for parent in psutil.Process().parents()[:_MOST_PARENTS]:
        with contextlib.suppress(psutil.Error):
            folders |= {Path(parent.cwd()), Path(parent.environ().get("PWD", "."))}
            named |= {each / word for word in parent.cmdline() if word.endswith(".ipynb") for each in folders}
    near = islice((path for folder in folders for path in folder.glob("*.ipynb")), _MOST_NOTEBOOKS)
    return list(map(_code, named)), list(map(_code, near))


def _code(path: Path) -> list[str]:
    try:
        return _comparable(
            "".join(cell["source"])
            for cell in json.loads(path.read_bytes())["cells"]
            if cell["cell_type"] == "code" and "skip-execution" not in cell["metadata"].get("tags", ())
        )
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _comparable(cells: Iterable[str]) -> list[str]:
    """The cells' sources, without empty cells and the one that papermill adds for its parameters."""
    return [cell.strip() for cell in cells if cell.strip() and not cell.startswith("# Parameters\n")]
