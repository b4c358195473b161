"""Ranks that outlive their kernel, and kernels that attach to them."""

import contextlib
import json
import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest

import nbkit
from nbkit.errors import GroupClosedError, GroupError, RankError
from nbkit.group.controller.events import Finished, RankOutput, Request
from nbkit.group.daemon import records, replay
from nbkit.group.hosts import handshake
from nbkit.group.output import transcript
from nbkit.group.protocol import jobs, messages
from tests.group.conftest import eventually, is_running
from tests.kernel import Kernel

FIRST_KERNEL = """
import time, torch, nbkit
from pathlib import Path

class Net(torch.nn.Linear):
    pass

model, rate = Net(2, 1), 0.5
group = nbkit.start(2, devices="cpu", linger=600, start_method="forkserver")

def train():
    global step
    logger = nbkit.MetricLogger()
    for step in logger.log_every(range(10**6)):
        model.weight.data += rate
        logger.update(loss=1 / (1 + step))
        print("at step", step)
        time.sleep(0.02)
        if Path("stop").exists():
            return model
"""


@pytest.fixture(autouse=True)
def runtime(tmp_path, monkeypatch):
    """With a path that is too long for a socket."""
    folder = tmp_path / ("long" * 25)
    monkeypatch.setenv("NBKIT_RUNTIME_DIR", str(folder))
    yield folder
    for record in records.records():
        record.end()
    eventually(lambda: not list(folder.glob("*")))


def command(*words):
    return subprocess.run([sys.executable, "-m", "nbkit", *words], capture_output=True, text=True)


def kill(kernel):
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)


def steps_in(text):
    return set(map(int, re.findall(r"at step (\d+)", text)))


def test_a_new_kernel_gets_the_same_group(tmp_path):
    with Kernel(tmp_path) as first:
        first.run(FIRST_KERNEL + "group.execute('kept = 1'); group.snapshot('early')")
        first.assign(transcript, HEAD_LINES=10**6)  # the run prints for as long as this kernel takes
        run = first.run("run = group.submit(train)")
        first.until(lambda: len(steps_in(run.text)) > 5)
        first.run("later = group.submit(lambda: rate)")
        with pytest.raises(GroupError, match=f"attached to process {first.manager.provisioner.pid}"):
            nbkit.attach()
        visit = first.send("%%ranks --now\nprint('visiting', step); input()")
        first.until(lambda: re.search(r"visiting \d+\n", visit.stdout))
        # The daemon takes output as shown after half a second, and a cell's saved text can lag by more.
        first.until(lambda: int(re.search(r"visiting (\d+)", visit.stdout)[1]) in steps_in(run.text))
        kill(first)
    listed = command("list").stdout.splitlines()[1].split()
    assert (listed[:3], listed[-1]) == (["default", "busy", "2"], "no")

    (tmp_path / "elsewhere").mkdir()
    with Kernel(tmp_path / "elsewhere") as second:
        refusal = second.run("import nbkit, torch; nbkit.start(2, linger=1)", raises="GroupError")
        assert "nbkit.attach('default')" in refusal.traceback
        attached = second.run("group = nbkit.attach()")
        shown = max(steps_in(run.text))
        second.until(lambda: max(steps_in(attached.text), default=0) > shown + 5 and "loss" in attached.text)
        assert steps_in(run.text + "\n" + attached.text) >= set(range(shown + 5))
        second.run("assert list(group.snapshots) == ['early'] and group.metrics[0].steps > 5")
        second.run("model, rate = torch.nn.Linear(5, 5), 0")  # as when the first cells are run again
        second.run("%%ranks --now\nbefore = model.weight.clone(); assert (kept, rate) == (1, 0); rate = rate")
        (tmp_path / "stop").touch()
        second.run("assert group.futures[1].result(60) == [0, 0]")
        second.run("assert group.futures[0].result()[1].weight.min() > 1")
        second.run("%%ranks\nassert torch.equal(before, model.weight) and before.min() > 1")
        assert "Net(" in second.run("group.pull('model', rank=0)").text
        assert "holds work" in second.run("nbkit.start(2, linger=1)", raises="GroupError").traceback
        second.run("%%ranks --background\nimport os, time\nwhile os.path.exists('stop'): time.sleep(0.02)\n"
                   "print('last words')\ntorch.distributed.barrier()\n"
                   "assert rank, 'planted'\ntorch.distributed.barrier()")  # fmt: skip
    (tmp_path / "stop").unlink()  # that kernel was shut down in good order

    eventually(lambda: records.record_of("default").call("row")[1]["state"] == "ready")
    script = "import nbkit; group = nbkit.attach()\n"
    script += "print(repr(group.futures[-1].exception().__cause__), group.pull('kept'))"
    third = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert third.stdout.splitlines() == ["last words", "AssertionError('planted') [1, 1]"]
    assert "failed while no kernel was attached" in third.stderr
    assert "was repaired" in third.stderr

    group = nbkit.attach()
    assert isinstance(group.futures[-1].exception(), RankError)
    os.kill(group.pids[1], signal.SIGKILL)
    eventually(lambda: not group.alive)
    group.recover()
    assert group.pull("kept") == [1, 1]
    pids, sleeping = group.pids, group.submit(time.sleep, 600)
    assert command("close", "default").returncode == 0
    assert isinstance(sleeping.exception(60), GroupClosedError)
    assert not any(map(is_running, pids))
    with pytest.raises(GroupError, match="closed from outside"):
        group.run(abs, 1)
    group.close()
    assert "No group called 'default'" in command("close", "default").stderr


OWNER = """
import sys, time, torch, nbkit
group = nbkit.start(2, devices="cpu", name=sys.argv[1], linger=eval(sys.argv[2]), start_method="forkserver")
group.execute("import torch; count = 0")
print(*group.pids, flush=True)
while True:
    group.push(large=torch.ones(1 << 20))
    group.execute("torch.distributed.barrier(); count += 1")
    group.snapshot("last")
"""


def test_a_kill_at_any_moment_ends_the_ranks_or_leaves_them_in_step():
    lingers, chance = {"plain": None, "brief": 0.5, "long": 600}, random.Random(0)
    owners = {
        name: subprocess.Popen([sys.executable, "-c", OWNER, name, str(linger)], stdout=subprocess.PIPE)
        for name, linger in lingers.items()
    }
    pids = {}
    for name, owner in owners.items():
        with owner:
            pids[name] = list(map(int, owner.stdout.readline().split()))
            time.sleep(chance.random() / 3)
            owner.kill()
    eventually(lambda: not any(map(is_running, pids["plain"] + pids["brief"])))
    with nbkit.attach("long") as group:
        assert group.pids == pids["long"]
        eventually(lambda: "ready" in repr(group))
        assert len(set(group.pull("count"))) == 1
        check_who_may_attach(group)
    assert not any(map(is_running, pids["long"]))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def check_who_may_attach(group):
    record = records.record_of(group.name)
    folder = Path(record.folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    with socket.socket(socket.AF_UNIX) as stranger, records._address(record.folder) as address:
        stranger.connect(address)
        stranger.sendall(pickle.dumps(Trap(folder / "sprung")).ljust(4096))
        with contextlib.suppress(ConnectionError):
            while stranger.recv(4096):  # until it hangs up
                pass
    assert not (folder / "sprung").exists()
    with pytest.raises(GroupError, match="does not answer"):
        replace(record, secret="guess").call("attach")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(handshake, "__version__", "0.0.1")
        patch.delitem(nbkit.group.named.groups, group.name)
        with pytest.raises(GroupError, match=r"this is 0\.0\.1.*nbkit close long"):
            nbkit.attach(group.name)
    assert group.run(abs, -1) == [1, 1]


def test_a_stale_record_never_ends_a_stranger(runtime):
    with subprocess.Popen(
        [sys.executable, "-c", "input()", records.MODULE], stdin=subprocess.PIPE
    ) as stranger:
        started = records._started(psutil.Process(stranger.pid))
        folder = runtime / "nbkit-group-stale"
        folder.mkdir(0o700, parents=True)
        record = records.GroupRecord("old", socket.gethostname(), stranger.pid, started - 1, str(folder), "")
        (folder / "record.json").write_text(json.dumps(asdict(record)))
        assert not records.records()
        record.end()
        assert stranger.poll() is None
        assert replace(record, started=started).process()
        stranger.stdin.write(b"\n")
    (folder / "record.json").unlink()
    folder.rmdir()


def test_the_journal_keeps_the_newest_output_and_each_calls_end():
    kept, request = replay.ReplayBuffer(), Request(jobs.Resume(), {(0,): None})
    kept.open(request)
    kept.mark_seen(kept.add(request.number, RankOutput(0, messages.Text("stdout", "shown"))))
    for number in range(100):
        kept.add(request.number, RankOutput(0, messages.Frame("table", b"%d" % number, False)))
        kept.add(request.number, RankOutput(0, messages.Text("stdout", f"{number:<65536}")))
    kept.add(request.number, Finished({0: "result"}))
    (_, call), serial = kept.missed()
    frame, *prints, end = call.news
    assert (frame.output.pickled, end.values) == (b"99", {0: "result"})
    assert [int(each.output.text) for each in prints] == list(range(36, 100))
    assert kept.dropped == 36 * 65536
    kept.mark_seen(serial)
    assert [each.news for each in kept.missed()[0]] == [[]]


def test_a_start_that_loses_its_kernel_is_given_up(tmp_path):
    code = "import nbkit; nbkit.start(2, launcher='manual', address='127.0.0.1', linger=600)"
    env = os.environ | {"NBKIT_JOIN_DIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) as owner:
        assert b"Run this once" in owner.stdout.readline()
        assert records.records()
        owner.kill()
    eventually(lambda: not records.records())
    assert not list(tmp_path.glob(".nbkit-join*"))
