"""A look at a paused run leaves it exact, however its model is spread, and also between two micro-batches."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import nbkit
from nbkit.errors import DeadlockError
from nbkit.parallel import named_parameters
from nbkit.tensors.dtypes import to_local
from tests.group.conftest import eventually, mortal2, mortal4  # noqa: F401
from tests.parallel import runs
from tests.parallel.test_snapshots import FOUR, Compiled, Hooked, Wrapped, differing

TWO = [
    *(runs.DDP, runs.ZeRO, runs.FSDP2, runs.FSDP1, runs.FSDP1Original, runs.TensorParallel),
    *(runs.GPipe, runs.Interleaved, Wrapped, Compiled, Hooked),
]


@contextlib.contextmanager
def unsynchronized(run):
    with contextlib.ExitStack() as stack:
        if hasattr(run.model, "set_requires_gradient_sync"):
            run.model.set_requires_gradient_sync(False)
            stack.callback(run.model.set_requires_gradient_sync, True)
        elif hasattr(run.model, "no_sync") and not isinstance(run, Hooked):
            stack.enter_context(run.model.no_sync())
        yield


def train(kinds, folder=None):
    """With a folder, it waits twice to be looked at: in the middle of a step, and after it."""
    made = sys.modules["__main__"].made = [kind() for kind in kinds]
    for number in range(6):
        for run in made:
            with contextlib.nullcontext() if number % 2 else unsynchronized(run):
                run.backward(*runs.batch(number))
            if number % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
        for _ in nbkit.MetricLogger().log_every(range(10**9)) if folder and number in (2, 3) else ():
            Path(folder, f"at {number}").touch()
            if nbkit.all_reduce_mean(float(Path(folder, f"past {number}").exists())):
                break
    return {
        type(run).__name__: [
            to_local(each.detach()).clone() for each in named_parameters(run.module).values()
        ]
        for run in made
    }


def look(how, index=None):
    made = sys.modules["__main__"].made
    for run in made if index is None else [made[index]]:
        x, y = runs.batch(99)
        run.module.eval()
        if how == "no_grad" and isinstance(run, runs.GPipe):
            with torch.no_grad():
                run.model.eval(*[run.share(x)][: run.group.rank() == 0], target=run.share(y))
        elif how == "backward" or isinstance(run, runs.GPipe):
            run.backward(x, y)
        else:
            with torch.set_grad_enabled(how == "forward"):
                run.model(run.share(x))


@pytest.mark.parametrize(("size", "kinds"), [(2, TWO), (4, FOUR)])
def test_looks_with_and_without_gradients_on_all_ranks_or_one_change_nothing(size, kinds, request, tmp_path):
    group = request.getfixturevalue(f"mortal{size}")
    group.restart()
    expected = group.run(train, kinds)
    group.execute("from tests.parallel.test_looks import look")
    future = group.submit(train, kinds, tmp_path)
    for number in (2, 3):
        eventually((tmp_path / f"at {number}").exists, 120)
        for how in ("forward", "backward", "no_grad"):
            with group.paused():
                group.run(look, how)
        for index in range(len(kinds)):
            with group.paused(), contextlib.suppress(DeadlockError):  # a sharded model needs its peers
                group.execute(f"look('forward', {index})", ranks=0)
        (tmp_path / f"past {number}").touch()
    assert not differing(future.result(120), expected)
    group.restart()
