"""What an exported script needs to run the notebook's own code in the ranks' processes.

In a notebook that code has a process of its own. Here each rank switches between two sides, which have their
own random states and their own values of shadowed names, and of which only the ranks' sees the process group.
"""

import contextlib
import ctypes
import importlib
import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from nbkit._torch.default_group import keep_default_group
from nbkit.distributed import get_device, is_initialized
from nbkit.export.agreement import agree, gathered
from nbkit.group.codec.pickler import ValuePickler, set_arrival_device
from nbkit.group.protocol.payload import Payload, room
from nbkit.group.selection import Ranks, select_ranks
from nbkit.parallel.gathering import Gatherer, NeedsPeers, Role
from nbkit.runtime.seeds import get_random_state, set_random_state

_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_PATIENCE = timedelta(days=7)  # rank 0 may be downloading, and the launcher ends all ranks if it fails
_ABSENT = object()


class Notebook:
    """The notebook's side of a script that ``python -m nbkit export`` wrote.

    ``with notebook:`` runs code as the kernel did: with no process group, and with random states that are
    apart from the ranks' and alike on all of them. Rank 0 goes first, and only it prints.

    Args:
        namespace: The script's ``globals()``.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        if not is_initialized():
            raise RuntimeError(f"This script needs ranks. Start it with torchrun, as {sys.argv[0]} says.")
        self.rank = dist.get_rank()
        self.group = ScriptGroup(self, namespace)
        self._namespace, self._world = namespace, dist.group.WORLD
        self._link = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._other_values: dict[str, Any] = {}  # of each shadowed name, on the side that is not running
        self._other_random = get_random_state()
        self._undo: contextlib.ExitStack | None = None
        self._before: dict[str, Any] = {}
        self._scripts: Any = None
        keep_default_group(dist.get_backend())

    def __enter__(self) -> None:
        self._other_random = gathered(self._other_random, self._link)[0]
        if self.rank != 0:
            dist.barrier(self._link)
        importlib.invalidate_caches()  # rank 0 may have written a module
        self._undo = undo = contextlib.ExitStack()
        self._switch()
        self._before = dict(self._namespace)
        hidden = {name: os.environ.pop(name) for name in _LAUNCHER_VARIABLES if name in os.environ}
        undo.callback(os.environ.update, hidden)
        undo.callback(setattr, dist.GroupMember, "WORLD", self._world)
        dist.GroupMember.WORLD = None
        if self.rank != 0:
            undo.enter_context(contextlib.redirect_stdout(io.StringIO()))

    def __exit__(self, kind: object = None, *_: object) -> None:
        if self._undo is None:  # the error came from the ranks' side
            return
        self._undo.close()
        self._undo, before, self._before = None, self._before, {}
        if kind is None:
            if self.rank == 0:
                dist.barrier(self._link)
            assigned = [
                name for name, each in self._namespace.items() if before.get(name, _ABSENT) is not each
            ]
            agree(self._namespace, assigned, self._link)
        self._switch()

    def set_aside(self, *names: str) -> None:
        """Keep the notebook's values of variables that the ranks are about to assign.

        Args:
            names: The variables. From now on each side has its own.
        """
        for name in names:
            self._other_values.setdefault(name, self._namespace.get(name, _ABSENT))

    def shell(self, command: str, *, capture: bool = False) -> list[str] | None:
        """Run a shell command as ``!command`` does, with ``$name`` and ``{expression}`` filled in.

        Args:
            command: The text after the ``!``.
            capture: Return the lines that the command prints, as ``lines = !command`` does.
        """
        output = subprocess.PIPE if capture else None
        done = subprocess.run(self._expanded(command), shell=True, stdout=output, text=True)
        return done.stdout.splitlines() if capture else None

    def write_file(self, path: str, text: str, *, append: bool = False) -> None:
        """Write a file as ``%%writefile`` does.

        Args:
            path: The file's name, in which ``$name`` and ``{expression}`` are filled in.
            text: What to write.
            append: Add to the file, and do not replace it.
        """
        with Path(self._expanded(path)).expanduser().open("a" if append else "w", encoding="utf-8") as file:
            file.write(text)

    def run_script(self, line: str) -> None:
        """Run a script as ``%run`` does on a rank, and keep its variables.

        Args:
            line: The text after ``%run``: ``[-i] [-m] TARGET [ARGUMENTS]``.
        """
        from nbkit.export.script_runner import ScriptRunner

        self._scripts = self._scripts or ScriptRunner(self._namespace)
        self._scripts.run(self._expanded(line), is_job=self._undo is None)

    def _expanded(self, text: str) -> str:
        """Fill in variables as IPython does, which leaves a text alone if one of them is unknown."""
        from IPython.utils.text import DollarFormatter

        with contextlib.suppress(Exception):
            return str(DollarFormatter().vformat(text, [], self._namespace | dict(sys._getframe(2).f_locals)))
        return text

    def _switch(self) -> None:
        """Exchange the random states and the shadowed names for those of the other side."""
        state, self._other_random = self._other_random, get_random_state()
        set_random_state(state)
        for name, value in self._other_values.items():
            self._other_values[name] = self._namespace.pop(name, _ABSENT)
            if value is not _ABSENT:
                self._namespace[name] = value

    @contextlib.contextmanager
    def _on_ranks(self) -> Iterator[None]:
        if self._undo is None:
            yield
            return
        self.__exit__()
        yield
        self.__enter__()


class _CopyPickler(ValuePickler):
    """Pickles a value as it would travel between notebook and rank. The script's definitions go by name."""

    def __init__(self, role: Role = "alone", file: Any = None) -> None:
        super().__init__(file)
        self._gatherer = Gatherer(role, _CopyPickler)

    def reducer_override(self, value: Any) -> Any:
        is_defined_here = callable(value) and getattr(value, "__module__", None) == "__main__"
        if (
            is_defined_here
            and getattr(sys.modules["__main__"], getattr(value, "__qualname__", ""), 0) is value
        ):
            return NotImplemented
        return self._gatherer.reduce(value) or super().reducer_override(value)


class ScriptGroup:
    """Stands in for the notebook's ``Group``. All ranks make each call, and all get its results."""

    def __init__(self, notebook: Notebook, namespace: dict[str, Any]) -> None:
        self._notebook, self._namespace = notebook, namespace
        self.size = dist.get_world_size()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call ``fn`` with copies of the arguments, and return the results by rank."""
        with self._notebook._on_ranks():
            args, kwargs = self._from_notebook((args, kwargs))
            return self._results(fn(*args, **kwargs), range(self.size))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[list[Any]]":
        """Do as ``run`` does, and return a future that is done."""
        future: Future[list[Any]] = Future()
        future.set_result(self.run(fn, *args, **kwargs))
        return future

    def launch(self, fn: Callable[..., Any], args: Sequence[Any] = (), *_: Any, **__: Any) -> list[Any]:
        """Do as ``nbkit.launch`` does, on the script's ranks."""
        return self.run(fn, *args)

    def execute(self, code: str, *, ranks: Ranks = None) -> None:
        """Run source code on all ranks or some."""
        with self._notebook._on_ranks():
            if self._notebook.rank in select_ranks(ranks, self.size):
                exec(code, self._namespace)

    def push(self, **values: Any) -> None:
        """Assign copies of values on the ranks' side."""
        with self._notebook._on_ranks():
            self._notebook.set_aside(*values)
            self._namespace.update(self._from_notebook(values))

    def pull(self, name: str, *, rank: int | None = None) -> Any:
        """Return a copy of an expression's value on one rank, or a list of them by rank."""
        senders = select_ranks(rank, self.size)
        with self._notebook._on_ranks():
            is_sender = self._notebook.rank in senders
            value = eval(name.strip(), self._namespace) if is_sender else None
            if any(gathered(_is_sharded(value), self._notebook._link)) and not is_sender:
                value = eval(name.strip(), self._namespace)
            values = self._results(value, senders)
        return values if rank is None else values[0]

    def close(self) -> None:
        """Do nothing, since the ranks end with the script."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _from_notebook(self, value: Any) -> Any:
        """Return a copy of rank 0's value. A tensor that is on a GPU arrives on this rank's."""
        set_arrival_device(get_device())
        try:
            return self._results(value, [0])[0]
        finally:
            set_arrival_device(torch.device("cpu"))

    def _results(self, value: Any, senders: Sequence[int]) -> list[Any]:
        """Return copies of the senders' values, with models whole and unwrapped."""
        is_sender = self._notebook.rank in senders
        own = _CopyPickler("sender" if is_sender else "helper").pack(value)
        parts = (own.data, list(map(bytes, own.regions)), own.views) if is_sender else None
        by_rank = gathered(parts, self._notebook._link)
        chosen = [by_rank[sender] for sender in senders]
        return [
            Payload(data, list(map(_as_region, regions)), views).load() for data, regions, views in chosen
        ]


def _as_region(data: bytes) -> Any:
    ctypes.memmove(region := room(len(data)), data, len(data))
    return region


def _is_sharded(value: Any) -> bool:
    try:
        _CopyPickler().pack(value)
    except NeedsPeers:
        return True
    return False
