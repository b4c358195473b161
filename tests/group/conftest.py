import concurrent.futures
import contextlib
import os
import time
from pathlib import Path

import psutil
import pytest

from nbkit.group import named
from nbkit.group.controller import hold, machine
from nbkit.group.output import merge
from tests.conftest import shared_group
from tests.kernel import LONG_S, Kernel

# Inherited by all that these tests start, so that orphans are found too.
os.environ["NBKIT_TEST_RUN"] = str(os.getpid())
HELPERS = ("multiprocessing.resource_tracker", "nbkit-cleanup")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def stop(group):
    """Interrupt a background call and wait for its end. `interrupt` alone soon gives up on a slow rank."""
    group.interrupt()
    assert not concurrent.futures.wait(group.futures, 120).not_done


def sealed_files():
    """The inodes of the sealed files that this process has mapped or open."""
    mapped = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    inodes = {int(words[4]) for words in mapped if "/memfd:nbkit" in words}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # a thread has just closed it
            inodes |= {path.stat().st_ino} if "memfd:nbkit" in str(path.resolve()) else set()
    return inodes


def leaked_processes():
    """Processes of this test run that no open group or running kernel accounts for."""
    expected = {os.getpid()}
    expected |= {pid for group in named.groups.values() if not group.closed for pid in group.pids}
    leaked = []
    for process in psutil.process_iter():
        try:
            if process.pid in expected or process.environ().get("NBKIT_TEST_RUN") != str(os.getpid()):
                continue
            command = " ".join(process.cmdline())
            family = [process, *process.parents()]
            ours = process.ppid() == os.getpid()
            if ours and any(name in command for name in (*HELPERS, "multiprocessing.forkserver")):
                continue
            if not any("ipykernel" in " ".join(member.cmdline()) for member in family):
                leaked.append((process.pid, command))
        except psutil.Error:
            continue
    return leaked


@pytest.fixture(autouse=True)
def nothing_left_behind():
    yield
    deadline = time.monotonic() + 30
    while (leaked := leaked_processes()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not leaked


@pytest.fixture(scope="session")
def mortal2():
    yield from shared_group(2, "mortal")


@pytest.fixture(scope="session")
def mortal4():
    yield from shared_group(4, "mortal")


@pytest.fixture
def victim(request):
    """A group that the test may kill: two ranks, or as many as the test is parametrized with."""
    group = request.getfixturevalue(f"mortal{getattr(request, 'param', 2)}")
    if not group.alive:
        group.restart()
    for name in [name for name in group.snapshots if "attempt" in name]:  # of other tests' failed functions
        del group.snapshots[name]
    return group


@pytest.fixture
def long_grace(monkeypatch):
    """When a rank fails, the others come to their end or to a collective, however late they are."""
    monkeypatch.setattr(machine, "GRACE_S", LONG_S)


@pytest.fixture
def long_alignment(monkeypatch):
    """In a stop, the ranks come to the same optimizer step, however slow they are."""
    monkeypatch.setattr(hold, "ALIGN_S", LONG_S)


@pytest.fixture
def long_hold(kernel):
    """What the ranks say alike is shown once, however late one says it. The rest comes as the call ends."""
    with kernel.patched(merge, HOLD_S=LONG_S):
        yield


@pytest.fixture
def fresh_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        yield kernel
