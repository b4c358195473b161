"""Real launchers, across hosts made of network namespaces."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.group.conftest import eventually, is_running
from tests.group.hosts.network import ADDRESSES, Network
from tests.group.test_batch_jobs import write_notebook
from tests.kernel import Kernel
from tests.programs import require

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
SRUN = ["srun", "--nodes=2", "--ntasks-per-node=1"]
TRAIN = """
import nbkit, torch

def train():
    nbkit.init_distributed()
    torch.manual_seed(0)
    x, y = torch.randn(2, 8, 4)[:, nbkit.get_rank() :: nbkit.get_world_size()]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    losses = []
    for _ in range(4):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
        losses.append(nbkit.all_reduce_mean(loss.item()))
    return losses
"""
CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    require("ip", "nsenter", "unshare", root=True)
    with Network(tmp_path_factory.mktemp("network")).up() as network:
        yield network


@pytest.fixture(scope="module")
def slurm(network):
    require("munged", "slurmctld", "slurmd", "srun")
    with network.slurm() as env:
        yield env


@pytest.fixture(scope="module")
def login(network):
    """A notebook on the login host."""
    env = CPU | {
        "NBKIT_JOIN_DIR": str(network.folder),
        "SLURM_CONF": str(network.folder / "slurm/slurm.conf"),
    }
    with Kernel(network.folder, env, prefix=network.on("login")) as kernel:
        kernel.run(TRAIN)
        yield kernel


@pytest.fixture(scope="module")
def single_host(group):
    group.execute(TRAIN + "losses = train()")
    return pytest.approx(group.pull("losses", rank=0), abs=1e-6)


@pytest.fixture
def notebook(login):
    yield login
    login.run("if 'group' in globals(): group.close()")


def value(kernel, expression):
    return ast.literal_eval(kernel.run(expression).displays[-1]["text/plain"])


def test_two_torchrun_agents_with_an_error_and_a_cut_link(network, notebook, single_host):
    notebook.run(f"group = nbkit.start(2, launcher={network.two_agents('--no-python')!r}, address='eth0')")
    assert value(notebook, "group.hosts") == ["node1", "node2"]
    assert "node2" in notebook.run("group").text
    assert not list(network.folder.glob(".nbkit-join*"))
    assert value(notebook, "group.run(train)[1]") == single_host

    failed = notebook.run("%%ranks\nassert rank == 0\ntrain()", raises="RankError")
    assert "rank 1 raised AssertionError" in failed.traceback
    cell = notebook.send("%%ranks\nprint('running')\nwhile True: train()")
    notebook.until(lambda: "running" in cell.text)
    notebook.manager.interrupt_kernel()
    assert notebook.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert value(notebook, "group.run(train)[0]") == single_host
    cell = notebook.run(
        "%%ranks\nlog = nbkit.MetricLogger()\nfor _ in log.log_every(range(3)): log.update(score=rank)\n"
        "nbkit.show_video(torch.zeros(1, 3, 2, 8, 8), format='gif')"
    )
    assert "score" in cell.text
    assert len(cell.displays) == 2

    pids = value(notebook, "group.pids")
    cell = notebook.send("%%ranks\nkept = 7\nprint('running')\nwhile True: torch.distributed.barrier()")
    notebook.until(lambda: "running" in cell.text)
    network.ip("login", "link set node2 down")
    try:
        assert "rank 1 on node2 was lost" in notebook.finish(cell).traceback
        assert value(notebook, "group.pull('kept', rank=0)") == 7
        eventually(lambda: not is_running(pids[1]), timeout=60)
    finally:
        network.ip("login", "link set node2 up")


def test_srun_with_a_crash(network, slurm, notebook, single_host):
    notebook.run(f"group = nbkit.start(2, launcher={SRUN!r})")
    assert value(notebook, "group.hosts") == ["node1", "node2"]
    assert value(notebook, "group.run(train)[1]") == single_host
    notebook.run("group.execute('model = nbkit.wrap_fsdp(torch.nn.Linear(4, 4))'); group.snapshot()")
    weights = value(notebook, "group.pull('model', rank=0).weight.tolist()")
    crash = notebook.run(
        "%%ranks\nimport ctypes\nkept = 7\ntorch.distributed.barrier()\nif rank: ctypes.string_at(0)",
        raises="RankDiedError",
    )
    assert "rank 1 was killed by SIGSEGV (cell" in crash.traceback
    assert value(notebook, "group.pull('kept', rank=0)") == 7
    notebook.run("group.recover()")
    assert value(notebook, "group.pull('model', rank=1).weight.tolist()") == weights
    assert value(notebook, "group.run(train)[1]") == single_host
    notebook.run("group.close()")
    squeue = [*network.on("login"), "squeue", "--noheader"]
    eventually(lambda: not subprocess.run(squeue, env=slurm, capture_output=True, check=True).stdout)


def test_the_manuals_sbatch_line_runs_a_notebook(network, slurm, tmp_path):
    manual = Path(__file__).parents[3].joinpath("docs/guides/hand-it-on.md").read_text()
    line = re.search(r"^sbatch .*?$(?=\n```)", manual, re.MULTILINE | re.DOTALL)[0]
    run = """%%ranks --background
log = nbkit.MetricLogger()
for step in log.log_every(range(steps)):
    log.update(loss=nbkit.all_reduce_mean(float(rank)))
print("ended on", socket.gethostname())"""
    start = "import socket, nbkit\ngroup = nbkit.start(2, launcher=['srun'], linger=0)"
    write_notebook(tmp_path / "train.ipynb", start, run)
    env = slurm | CPU | {"NBKIT_JOIN_DIR": str(tmp_path)}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = f"cd {shlex.quote(str(tmp_path))} && {line} --wait"
    job = subprocess.run([*network.on("login"), "sh", "-c", command], env=env, timeout=200)
    log = (tmp_path / "train.log").read_text()
    assert job.returncode == 0, log
    assert all(words in log for words in ("[1,000/1,000]  loss: 0.5", "on node1", "on node2")), log


def test_a_node_that_never_joins_is_named(slurm, notebook):
    stalling = [*SRUN, "sh", "-c", '[ "$SLURM_PROCID" = 1 ] && exec sleep 600; exec "$@"', "sh"]
    notebook.run(
        "import nbkit.group.hosts.launch as launch; patience = launch.STRAGGLER_S; launch.STRAGGLER_S = 1"
    )
    cell = notebook.run(f"nbkit.start(2, launcher={stalling!r})", raises="GroupError")
    notebook.run("launch.STRAGGLER_S = patience")
    assert "1 of 2 ranks have joined: 1 from node1. Missing tasks: 1. Never joined: node2." in cell.traceback


def test_mpirun_and_ranks_that_lose_the_kernel(network, single_host, tmp_path):
    require("mpirun")
    with Kernel(tmp_path, CPU | {"NBKIT_JOIN_DIR": str(tmp_path)}, prefix=network.on("login")) as kernel:
        kernel.run(TRAIN + f"group = nbkit.start(2, launcher={MPIRUN!r})")
        assert value(kernel, "group.run(train)[1]") == single_host
        pids = value(kernel, "group.pids")
        kernel.manager.provisioner.process.kill()
        eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "mpirun"])
def test_the_notebooks_function_runs_as_a_script(network, slurm, single_host, launcher, tmp_path):
    require("mpirun")
    script = tmp_path / "train.py"
    script.write_text(TRAIN + "nbkit.rank_zero_only(print)('losses', train())")
    command = {"torchrun": network.two_agents("--no-python"), "srun": SRUN, "mpirun": MPIRUN}[launcher]
    result = subprocess.run(
        [*network.on("login"), *command, sys.executable, script],
        env=slurm | CPU,
        capture_output=True,
        text=True,
        timeout=200,
    )
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("losses")] or [result.stderr]
    assert line.startswith("losses"), line
    assert ast.literal_eval(line.removeprefix("losses ")) == single_host


def test_gloo_is_given_an_interface_where_a_hosts_name_resolves_to_loopback(network, tmp_path):
    """As on Debian. wrap_fsdp needs gloo beside NCCL, in a job that may never have used it."""
    debian = Network(tmp_path)
    debian.hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 node1 node2\n")
    code = (
        "import nbkit; from nbkit.distributed.addresses import let_gloo_cross_hosts\n"
        "let_gloo_cross_hosts(); nbkit.init_distributed(timeout=60); print(nbkit.distributed.all_gather(1))"
    )
    job = os.environ | CPU | {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES["node1"]}
    ranks = [
        subprocess.Popen(
            [*debian.on(host), sys.executable, "-c", code], env=job | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank, host in (("0", "node1"), ("1", "node2"))
    ]
    assert [rank.communicate()[0] for rank in ranks] == [b"[1, 1]\n"] * 2
