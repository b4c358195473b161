import ctypes
import queue
import threading
import time
import traceback
from unittest import mock

import pytest
import torch.distributed as dist

import nbkit
from nbkit.distributed import Watchdog
from nbkit.distributed.thread_stacks import thread_stacks
from tests.group.conftest import eventually


def time_passing_only_at(line):
    """The watchdog's clock stands still until this thread has come to that line, however late that is."""
    ident = threading.get_ident()

    def clock():
        stack = traceback.StackSummary.extract((each, each.f_lineno) for each in thread_stacks(ident)[ident])
        return 1000 * any(each.line == line for each in stack)

    return mock.patch("nbkit.distributed.watchdog.monotonic", clock)


def test_it_raises_out_of_a_blocked_call_with_the_stack(capsys):
    with (
        pytest.raises(TimeoutError, match=r"(?s)no step for 0.5 s.*time.sleep\(200\)"),
        time_passing_only_at("time.sleep(200)"),
        Watchdog(0.5),
    ):
        time.sleep(200)
    assert "time.sleep(200)" in capsys.readouterr().err


def test_a_loop_that_reports_is_left_alone_and_no_thread_remains(monkeypatch):
    before, now, looks, reports = threading.enumerate(), [0.0], queue.Queue(), queue.Queue()

    def clock():
        if threading.current_thread().name == "nbkit-watchdog":
            looks.put(now[0])
        return now[0]

    monkeypatch.setattr("nbkit.distributed.watchdog.monotonic", clock)
    with Watchdog(0.1, reports.put) as watchdog:
        for _ in range(5):  # Together these steps take three times the limit.
            now[0] += 0.06
            watchdog.step()
            while reports.empty() and (looks.empty() or looks.get() < now[0]):
                time.sleep(0.001)
    assert reports.empty()
    assert set(threading.enumerate()) <= set(before)


def test_the_callback_runs_once_for_each_stall():
    reports = queue.Queue()
    with Watchdog(0.02, reports.put) as watchdog:
        assert "MainThread" in reports.get(timeout=60)
        time.sleep(0.1)
        assert reports.empty()
        watchdog.step()
        assert "no step" in reports.get(timeout=60)


def test_stacks_are_written_even_when_c_code_holds_the_gil(capfd):
    def written_while_held():
        ctypes.PyDLL(None).sleep(2)
        return "written_while_held" in capfd.readouterr().err

    with Watchdog(0.5, lambda report: None):
        time.sleep(0.2)
        eventually(written_while_held)  # the watchdog's thread may be late to set its timer


def wait_in_a_collective(flag):
    if nbkit.get_rank() == 0:
        with time_passing_only_at("dist.barrier()"), Watchdog(0.3, flag.write_text):
            dist.barrier()
    else:
        while not flag.exists():
            time.sleep(0.01)
        dist.barrier()


def test_it_fires_inside_a_collective(group, tmp_path):
    group.run(wait_in_a_collective, tmp_path / "report")
    assert "dist.barrier()" in (tmp_path / "report").read_text()


def test_a_bad_timeout_is_refused():
    with pytest.raises(ValueError, match="timeout_s=0"):
        Watchdog(0)
