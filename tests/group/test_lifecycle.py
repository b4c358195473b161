import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.errors import GroupClosedError, GroupError, RankError
from nbkit.group.hosts.placement import choose_backend, choose_devices
from tests.group.conftest import eventually, is_running

QUICK = {"devices": "cpu", "start_method": "forkserver"}


def python(code, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(code)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result


def test_import_has_no_side_effects(tmp_path):
    code = """import sys, nbkit, torch
for name in nbkit.__all__: getattr(nbkit, name)
heavy = {"IPython", "ipywidgets", "matplotlib", "imageio", "av"}
print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized())"""
    assert python(code, tmp_path).stdout == "[] False\n"


def test_a_plain_script_needs_no_main_guard_and_no_close(tmp_path):
    code = """import multiprocessing, os, nbkit, torch
os.environ.update(RANK="7", WORLD_SIZE="9", MASTER_PORT="1", CUDA_VISIBLE_DEVICES="")
(torch.ones(3, requires_grad=True) ** 2).sum().backward()
scale = 10
def work(x):
    print("hello")
    return nbkit.all_reduce_mean(x * scale + rank)
group = nbkit.start(2)
print(group.run(work, 2), os.environ["RANK"], multiprocessing.get_start_method(allow_none=True))
group.execute("log = open(f'{rank}.txt', 'w'); log.write('flushed');".replace("{rank}", FOLDER + "/{rank}"))
"""
    result = python(f"FOLDER = {str(tmp_path)!r}\n{code}", tmp_path)
    assert result.stdout.splitlines() == [
        "nbkit: 2 ranks run on the CPU, as there is no GPU.",
        "hello",
        "[20.5, 20.5] 7 None",
    ]
    assert result.stderr == ""
    assert (tmp_path / "1.txt").read_text() == "flushed"


def surroundings():
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "EXTRA"]
    return [os.environ[name] for name in names], torch.get_num_threads(), hash("text"), torch.rand(1).item()


def test_ranks_get_torchruns_variables_and_a_share_of_threads():
    zero, one = nbkit.launch(surroundings, nprocs=2, env={"EXTRA": 5}, **QUICK)
    assert one[0] == ["1", "1", "2", "2", "127.0.0.1", "5"]
    assert 1 <= one[1] <= max(1, os.cpu_count() // 2)
    assert zero[2] == one[2]
    assert zero[3] != one[3]


def test_starting_again_replaces_the_group_of_that_name():
    first = nbkit.start(1, name="twice", **QUICK)
    with pytest.raises(ValueError, match="nprocs=0"):
        nbkit.start(0, name="twice")
    assert first.alive
    with nbkit.start(2, name="twice", **QUICK) as second:
        assert not any(map(is_running, first.pids))
        with pytest.raises(GroupClosedError, match="replaced"):
            first.run(print)
        assert second.run(dist.get_world_size) == [2, 2]
    second.close()
    assert not second.alive
    assert "closed" in repr(second)


def test_launch_closes_its_group_after_an_error():
    with pytest.raises(RankError, match="ZeroDivisionError"):
        nbkit.launch(divmod, (1, 0), 1, **QUICK)


def test_closing_ends_a_call_that_is_blocked_in_a_collective():
    with nbkit.start(2, name="blocked", **QUICK) as group:
        future = group.submit(lambda: dist.barrier() if dist.get_rank() else signal.pause())
        eventually(lambda: "barrier" in group.stacks()[1])
    assert isinstance(future.exception(60), GroupClosedError)
    assert not any(map(is_running, group.pids))


def test_a_failed_start_gives_the_cause():
    with pytest.raises(GroupError, match=r"could not start.*no-such-card"):
        nbkit.start(2, name="failing", env={"GLOO_SOCKET_IFNAME": "no-such-card"}, **QUICK)


def use_the_store():
    store = dist.PrefixStore(f"test-{dist.get_rank()}", dist.group.WORLD.get_group_store())
    store.set("key", "a")
    store.append("key", "b")
    with pytest.raises(dist.DistStoreError):
        store.wait(["absent"], timedelta(milliseconds=10))
    return [
        store.compare_set("key", "other", "c"),
        store.compare_set("key", "ab", "d"),
        store.add("count", 2) + store.add("count", 3),
        store.multi_get(["key", "count"]),
        store.num_keys() >= 2,
        store.delete_key("key"),
        store.check(["key"]),
    ]


def test_the_store_behaves_as_torchs_own(group):
    assert group.run(use_the_store) == [[b"ab", b"d", 7, [b"d", b"5"], True, True, False]] * 2


def test_nothing_listens_beyond_loopback(group):
    listeners = [
        connection.laddr.ip
        for pid in group.pids
        for connection in psutil.Process(pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listeners) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nprocs": 2.5}, "nprocs=2.5"),
        ({"nprocs": 2, "devices": [0]}, "names 1 device for 2 ranks"),
        ({"devices": [99]}, "no GPU 99"),
        ({"devices": ["tpu"]}, "'tpu' is not a device"),
        ({"devices": "cpu", "backend": "nccl"}, "needs a separate GPU"),
        ({"backend": "mpi"}, "'mpi' is unknown"),
        ({"start_method": "fork"}, "'fork' is not supported"),
        ({"env": {"RANK": 1}}, "env sets RANK"),
        ({"address": "127.0.0.1"}, "only used with a launcher"),
        ({"launcher": ["srun"]}, "total number of ranks"),
        ({"nprocs": 2, "launcher": []}, "is not a command"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        nbkit.start(name="bad", **options)


@pytest.mark.parametrize(
    ("nprocs", "devices", "expected", "backend"),
    [
        (None, None, ["cuda:0", "cuda:1"], "nccl"),
        (1, None, ["cuda:0"], "nccl"),
        (3, None, ["cpu"] * 3, "gloo"),
        (None, [0, 0], ["cuda:0", "cuda:0"], "gloo"),
        (None, ["cuda:1", torch.device("cuda", 0)], ["cuda:1", "cuda:0"], "nccl"),
        (2, "cpu", ["cpu", "cpu"], "gloo"),
    ],
)
def test_placement_on_a_host_with_two_gpus(nprocs, devices, expected, backend):
    chosen, note = choose_devices(nprocs, devices, gpus=2)
    assert (chosen, choose_backend(None, chosen)) == (expected, backend)
    assert (note is not None) == (nprocs == 3)


@pytest.mark.parametrize(
    ("ending", "method"), [("kill", "spawn"), ("kill", "forkserver"), ("restart", "spawn")]
)
def test_nothing_outlives_the_kernel(fresh_kernel, ending, method):
    kernel = fresh_kernel
    kernel.run(f"import nbkit, torch\ngroup = nbkit.start(2, devices='cpu', start_method={method!r})")
    flood = kernel.run("%ranks for line in range(600): print(line)")
    log = Path(flood.text.partition("all output is in ")[2].split()[0])
    assert log.exists()
    kernel.run(
        "workers = iter(torch.utils.data.DataLoader(range(99), num_workers=1))"
    )  # a fork of the kernel
    cell = kernel.send(
        """%%ranks
import ctypes
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
print("ready")
torch.distributed.barrier() if rank else ctypes.PyDLL(None).sleep(600)  # holds the GIL"""
    )
    kernel.until(lambda: "ready" in cell.text)
    process = psutil.Process(kernel.manager.provisioner.pid)
    family = process.children(recursive=True)
    assert len(family) >= 5
    if ending == "kill":
        process.kill()
    else:
        kernel.manager.restart_kernel()
    eventually(lambda: not any(is_running(member.pid) for member in family))
    eventually(lambda: not log.parent.exists())
