"""Whatever a save has done when a rank dies, a complete checkpoint is there."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import nbkit
from nbkit.errors import RankDiedError

# Audit events that come just before each change to the disk.
CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def save(path, step, before_change=None, **options):
    model = nn.Linear(4, 4, bias=False)
    nn.init.constant_(model.weight, step)
    nbkit.wrap_fsdp(model)
    armed = [before_change] if before_change else []
    busy = threading.Lock()

    def audit(event, args):
        if armed and event in CHANGES and not str(args[0]).endswith((".py", ".pyc")):
            is_ours = str(path) in str(args[0]) or event in ("os.remove", "os.rmdir")
            if is_ours and busy.acquire(blocking=False):
                armed[0](event, str(args[0]))
                busy.release()

    if armed:
        sys.addaudithook(audit)
    if future := nbkit.save_checkpoint(path, model=model, step=step, **options):
        future.result()
    armed.clear()


def saved_step(path):
    model = nn.Linear(4, 4, bias=False)
    step = nbkit.load_checkpoint(path, model=model, restore_rng=False)["step"]
    assert torch.equal(model.weight, torch.full((4, 4), float(step)))
    return step


@pytest.fixture(scope="module")
def doomed():
    with nbkit.start(2, devices="cpu", name="doomed", start_method="forkserver") as group:
        yield group


@pytest.mark.parametrize("background", [False, True])
def test_the_disk_holds_a_complete_checkpoint_before_every_change(doomed, tmp_path, background):
    path, copies = tmp_path / "checkpoint", tmp_path / "copies"
    copies.mkdir()

    def copy_the_disk(event, name):
        # The other rank goes on writing its own files meanwhile, and some are renamed.
        try:
            shutil.copytree(path, copies / f"{len(os.listdir(copies)):03}-{nbkit.get_rank()}")
        except shutil.Error:
            assert nbkit.get_rank() == 1 or event != "os.rmdir"

    doomed.run(save, path, 1)
    doomed.run(save, path, 2, copy_the_disk, background=background)
    steps = [saved_step(copy) for copy in sorted(copies.iterdir())]
    assert len(steps) > 20
    assert steps == sorted(steps)
    assert set(steps) == {1, 2}


@pytest.mark.parametrize(
    ("rank", "event", "name", "step"),
    [(1, "open", ".distcp", 1), (0, "os.rename", "nbkit-checkpoint", 1), (0, "os.rmdir", "data-", 2)],
)
def test_a_killed_rank_leaves_a_complete_checkpoint(doomed, tmp_path, rank, event, name, step):
    def die(now, file):
        if nbkit.get_rank() == rank and now == event and name in file:
            os.kill(os.getpid(), signal.SIGKILL)

    doomed.run(save, tmp_path, 1)
    with pytest.raises(RankDiedError):
        doomed.run(save, tmp_path, 2, die)
    assert saved_step(tmp_path) == step
    doomed.restart()
    doomed.run(save, tmp_path, 3)
    assert saved_step(tmp_path) == 3
    assert len(os.listdir(tmp_path)) == 2


SCRIPT = """
import pytest, torch, nbkit
if nbkit.init_distributed(timeout=120).rank == 0:
    with pytest.raises(nbkit.errors.CheckpointError, match="not all 2 ranks"):
        nbkit.save_checkpoint("checkpoint", step=1, timeout=0.1)
nbkit.distributed.barrier()
model = torch.nn.Linear(4, 4, bias=False)
torch.nn.init.constant_(model.weight, 2)
nbkit.save_checkpoint("checkpoint", model=model, step=2, background=True)
"""


@pytest.fixture
def port():
    """It stays bound, so that no other process is given it. Nothing listens, so rank 0 can bind it too."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_a_script_that_ends_during_a_background_save_completes_it(tmp_path, port):
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env | {"RANK": r}) for r in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert saved_step(tmp_path / "checkpoint") == 2
