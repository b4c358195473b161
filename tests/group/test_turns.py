"""Calls that wait their turn, are cancelled or left, and what happens between calls."""

import concurrent.futures
import logging
import math
import os
import signal
import threading
import time

import psutil
import pytest
import torch

import nbkit
from nbkit._torch import connections
from nbkit.errors import RankDiedError, RankError
from nbkit.group.controller.machine import STUCK_S
from nbkit.group.protocol import wire
from tests.group.conftest import eventually
from tests.group.test_recovery import nap, total


def wait_for(flag):
    eventually(flag.exists)


def test_a_submitted_call_waits_its_turn_with_the_values_of_that_moment(group, tmp_path):
    group.submit(wait_for, tmp_path / "go")
    tensor, futures = torch.zeros(1), []
    for _ in range(3):
        futures.append(group.submit(float, tensor.add_(1)))
    assert not any(future.running() for future in futures)
    assert futures[1].cancel()
    (tmp_path / "go").touch()
    assert not concurrent.futures.wait(futures, 60).not_done
    assert [futures[0].result(), futures[1].cancelled(), futures[2].result()] == [[1, 1], True, [3, 3]]


def test_cancelling_a_running_call_interrupts_it_and_spares_the_next(group):
    running, following = group.submit(nap), group.submit(total, 1)
    assert running.running()
    assert not running.cancel()
    assert isinstance(running.exception(60), KeyboardInterrupt)
    assert following.result(60) == [3, 3]
    assert not following.cancel()


@pytest.fixture
def gate(kernel, tmp_path):
    """Gives the kernel a `gate`, and a function `wait_at` that returns once that has been touched."""
    kernel.run(f"""import pathlib, time
gate = pathlib.Path({str(tmp_path / "gate")!r})
def wait_at(gate):
    while not gate.exists(): time.sleep(0.02)""")
    yield
    (tmp_path / "gate").touch()


def test_queued_calls_each_see_the_notebook_as_it_was(kernel, gate):
    cell = kernel.run("""def read_setting(): return setting.item(), constant
setting, constant, futures = torch.zeros(1), "same", [group.submit(wait_at, gate)]
for _ in range(3):
    setting += 1
    futures.append(group.submit(read_setting))
assert futures[1].cancel()
gate.touch()
print([future.result()[1] for future in futures[2:]])""")
    assert cell.stdout == "[(2.0, 'same'), (3.0, 'same')]\n"


def test_a_queued_call_never_runs_on_values_that_failed_to_arrive(kernel, gate):
    kernel.run("""class Unloadable:
    def __reduce__(self): return int, ("not a number",)
stale = 1
group.run(lambda: stale)
stale, poison = 2, Unloadable()
futures = [group.submit(wait_at, gate), group.submit(lambda: (stale, poison)), group.submit(lambda: stale)]
gate.touch()
assert "not a number" in str(futures[1].exception())
assert "Run it again" in str(futures[2].exception())
assert group.run(lambda: stale) == [2, 2]
del poison  # a function that reads it has been sent, so later cells could be sent it too""")


@pytest.mark.usefixtures("long_hold")
def test_a_call_for_one_rank_sends_nothing_to_the_others(kernel):
    kernel.run("for_one = torch.zeros(1); tied_to_it = [for_one]")
    kernel.run("%ranks --ranks 0 for_one.add_(1);")
    assert kernel.run("%ranks 'for_' + 'one' in vars(__import__('__main__'))").text == (
        "[rank 0] True\n[rank 1] False\n"
    )
    assert kernel.run("%ranks tied_to_it[0].item(), tied_to_it[0] is for_one").text == (
        "[rank 0] (1.0, True)\n[rank 1] (0.0, True)\n"
    )


@pytest.mark.usefixtures("long_hold")
def test_a_name_that_one_rank_gives_up_is_not_sent_over_the_others_copy(kernel):
    kernel.run("counted = torch.zeros(1)")
    kernel.run("%ranks counted.add_(5);")
    kernel.run("%ranks --ranks 0 del counted")
    assert kernel.run("%ranks counted.item()").text == "[rank 0] 0.0\n[rank 1] 5.0\n"


def test_a_threads_print_between_calls_goes_to_the_last_cell_at_once(kernel):
    for rank in range(2):
        os.mkfifo(kernel.cwd / f"gate-{rank}")
    cell = kernel.run(f"""%%ranks
import threading
threading.Thread(target=lambda: [open(f"{kernel.cwd}/gate-{{rank}}").close(), print("later")]).start()""")
    kernel.run("pass")
    for rank in range(2):
        (kernel.cwd / f"gate-{rank}").open("w").close()
    kernel.until(lambda: "later" in cell.stdout)


def test_a_death_between_calls_is_said_at_once(victim, capsys):
    os.kill(victim.pids[1], signal.SIGKILL)
    eventually(lambda: "rank 1 was killed by SIGKILL" in capsys.readouterr().err)


def interrupt_a_push_twice(group):
    """Rank 0 is suspended, so the push is blocked."""

    def press_twice():
        execution = eventually(lambda: group._owner.driver.controller.execution)
        os.kill(os.getpid(), signal.SIGINT)
        eventually(lambda: time.monotonic() > execution.interrupted_at + STUCK_S)
        eventually(lambda: 1 in execution.outcomes)
        os.kill(os.getpid(), signal.SIGINT)

    group.push(precious=7)
    psutil.Process(group.pids[0]).suspend()
    threading.Thread(target=press_twice).start()
    group.push(large=bytes(1 << 24))  # unlike a tensor, it goes through the socket


def test_a_second_interrupt_of_a_blocked_push_ends_only_the_rank_that_blocks_it(victim):
    with pytest.raises(RankDiedError, match="ended rank 0 on your second interrupt"):
        interrupt_a_push_twice(victim)
    assert victim.pull("precious", rank=1) == 7


def test_a_second_interrupt_of_a_push_that_is_only_slow_ends_no_rank(victim, monkeypatch):
    monkeypatch.setattr(wire, "_STALL_S", math.inf)
    slow = psutil.Process(victim.pids[0])
    victim.push(earlier=bytes(1 << 24))  # the link has been seen to move
    try:
        with pytest.raises(KeyboardInterrupt, match="still in transit for rank 0"):
            interrupt_a_push_twice(victim)
    finally:
        slow.resume()
    assert victim.pull("precious") == [7, 7]
    assert victim.run(total, 1) == [3, 3]


def repair_slowly(folder):
    check = connections.check_all
    connections.check_all = lambda device: [
        (folder / "repairing").touch(),
        wait_for(folder / "go"),
        check(device),
    ]
    assert nbkit.get_rank()
    torch.distributed.barrier()


def test_an_interrupt_does_not_wait_for_a_repair_nor_spoil_it(victim, tmp_path):
    future = victim.submit(repair_slowly, tmp_path)
    wait_for(tmp_path / "repairing")
    victim.interrupt()
    assert "The repair waits for" in str(future.exception(20))
    (tmp_path / "go").touch()
    assert victim.run(total, 1) == [3, 3]
    victim.restart()


def test_the_log_has_the_controllers_events_and_transitions_but_no_values(group, caplog):
    with caplog.at_level(logging.DEBUG, "nbkit"), pytest.raises(RankError):
        group.run(int, "private")
    for words in ("[IDLE -> RUNNING] Submitted(", "Received(rank=1, message=Done(", "[REPAIRING -> IDLE]"):
        assert words in caplog.text
    assert "private" not in caplog.text
