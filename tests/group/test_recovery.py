import ctypes
import os
import signal
import sys
import time
import weakref
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from nbkit._torch import c10d
from nbkit.errors import DeadlockError, GroupClosedError, GroupError, RankDiedError, RankError
from nbkit.group.controller.machine import Controller
from tests.group import training
from tests.group.conftest import eventually

PRELUDE = "import time, torch, torch.distributed as dist\n"


def total(value):
    tensor = torch.tensor(value * (dist.get_rank() + 1))
    dist.all_reduce(tensor)
    return tensor.item()


def failure(group, code, kind, **options):
    """The error that a cell gives, after checking that the next collective is right."""
    group.execute(PRELUDE)
    with pytest.raises(kind) as caught:
        group.execute(code, **options)
    assert group.run(total, 100) == [50 * group.size * (group.size + 1)] * group.size
    return caught.value


def test_only_the_root_cause_is_reported(group):
    error = failure(group, "x = torch.ones(1)\nif rank == 1: {}['typo']\ndist.all_reduce(x)", RankError)
    assert (error.rank, error.ranks) == (1, (1,))
    assert isinstance(error.__cause__, KeyError)
    assert str(error).splitlines()[:3] == [
        "rank 1 raised KeyError: 'typo'",
        "  the executed code, line 2",
        "    if rank == 1: {}['typo']",
    ]
    assert "rank 0" not in str(error)
    assert "nbkit/" not in str(error)


@pytest.mark.usefixtures("long_grace")
def test_identical_errors_merge_and_different_ones_do_not(group4):
    error = failure(group4, "int('a' if rank < 3 else 'b')", RankError)
    assert error.ranks == (0, 1, 2, 3)
    assert "ranks 0-2 raised ValueError" in str(error)
    assert "rank 3 raised ValueError" in str(error)


def test_an_exception_that_cannot_be_rebuilt_keeps_its_words(group):
    code = "class Odd(Exception):\n    def __init__(self, a, b): super().__init__(a + b)\nraise Odd('x', 'y')"
    assert "Odd: xy" in str(failure(group, code, RankError).__cause__)


def test_a_rank_that_still_computes_is_interrupted(group):
    error = failure(group, "kept = 5\ndist.barrier()\nassert rank == 0\nwhile True: pass", RankError)
    assert error.ranks == (1,)
    assert group.pull("kept") == [5, 5]


def test_a_typo_outside_training_keeps_gradients(group):
    group.run(training.set_up, "ddp")
    group.execute(PRELUDE + "model(torch.ones(2, 6)).sum().backward()")
    failure(group, "modle", RankError)
    group.execute("assert model.module[0].weight.grad is not None")


@pytest.mark.parametrize(
    ("kind", "words"), [("ddp", "replicas of `model` now differ"), ("fsdp", "differ in age")]
)
def test_a_step_taken_by_some_ranks_only_is_reported(group, kind, words):
    group.run(training.set_up, kind)
    code = """from tests.group.training import run
model(torch.ones(2, 6)).sum().backward()
if rank == 0: run.optimizer.step()
torch.distributed.barrier()
assert rank == 0"""
    message = str(failure(group, code, RankError))
    assert words in message
    assert {"ddp": "run group.align(0).", "fsdp": "load a checkpoint."}[kind] in message


@pytest.mark.parametrize("zero", [False, True])
def test_the_command_in_the_message_mends_ranks_that_are_apart(victim, zero, capsys):
    victim.restart()
    victim.push(zero=zero)
    victim.execute("""
import torch, nbkit
from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
from tests.group import training
model = torch.nn.parallel.DistributedDataParallel(training.make_model())
optimizer = Zero(model.parameters(), torch.optim.Adam) if zero else torch.optim.Adam(model.parameters())
schedule, ema = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), nbkit.EMA(model)
def step(share=True):
    model(torch.ones(2, 6) * rank).sum().backward()
    if share:
        optimizer.step(); schedule.step(); ema.update()
    elif rank:
        (optimizer.optim if zero else optimizer).step(); schedule.step(); ema.update()
    optimizer.zero_grad()
step()
state = lambda: str([schedule.state_dict(), ema.state_dict(), *(p.tolist() for p in model.parameters())])
""")
    message = str(failure(victim, "step(False); torch.distributed.barrier(); assert rank", RankError))
    assert message.endswith("run group.align(1).")
    apart = victim.pull("state()")
    victim.align(1)
    assert victim.pull("state()") == [apart[1]] * 2 != apart
    victim.execute("step()")
    assert len(set(victim.pull("state()"))) == 1
    assert "left as it was" not in capsys.readouterr().err
    victim.restart()


@pytest.mark.parametrize(
    ("code", "ranks", "words"),
    [
        (
            "x = 1\nif rank == 0: dist.all_reduce(torch.ones(1))",
            None,
            "rank 0 waits in all_reduce (the executed code, line 2), but rank 1 finished the cell",
        ),
        ("dist.barrier()", 1, "rank 1 waits in barrier (the executed code, line 1), but rank 0 did not run"),
        (
            "if rank: w = dist.all_reduce(torch.ones(1), async_op=True)",
            None,
            "rank 1 started all_reduce, but",
        ),
        (
            "if rank: dist.recv(torch.ones(1), 0)",
            None,
            "rank 1 waits in recv (the executed code, line 1), but",
        ),
        ("if rank: dist.recv(torch.ones(1))", None, "rank 1 waits in recv"),
        ("if rank: w = dist.isend(torch.ones(1), 0)", None, "rank 1 started send, but rank 0 finished"),
        ("dist.recv(torch.ones(1), 1 - rank)", None, "wait for each other: ranks 0, 1 wait in recv"),
        ("if rank: dist.new_group()", None, "rank 1 waits in new_group (the executed code, line 1), but"),
        (
            "pair = [dist.new_group(), dist.new_group()]\ndist.barrier(pair[rank])",
            None,
            "wait for each other: ranks 0, 1 wait in barrier (the executed code, line 2)",
        ),
    ],
)
def test_deadlocks(victim, code, ranks, words):
    assert words in str(failure(victim, code, DeadlockError, ranks=ranks))


@pytest.mark.parametrize(
    ("code", "first", "second"),
    [
        ("dist.barrier() if rank else dist.all_reduce(torch.ones(2))", "all_reduce of 2 float32", "barrier"),
        (
            "dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))",
            "all_reduce of 2 float32",
            "all_reduce of 2 int32",
        ),
        (
            "dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])",
            "all_reduce of 2 float32",
            "all_reduce of 2 float32 with MAX",
        ),
        (
            "dist.broadcast(torch.ones(2), 1 - rank)",
            "broadcast of 2 float32 rooted at 1",
            "broadcast of 2 float32 rooted at 0",
        ),
        ("dist.barrier() if rank else model(torch.ones(6)).sum().backward()", "all_reduce of", "barrier"),
    ],
)
def test_mismatched_collectives(group, code, first, second):
    group.run(training.set_up, "ddp")
    message = str(failure(group, code, DeadlockError))
    assert f"rank 0 called {first}" in message
    assert f"rank 1 called {second}" in message


def test_a_silent_mismatch_early_in_a_long_call_is_caught(group):
    code = """dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))
for _ in range(50): dist.barrier()"""
    assert "do not match" in str(failure(group, code, DeadlockError))


def test_a_mismatch_that_gloo_answers_by_aborting_names_both_sides(victim):
    with pytest.raises(RankDiedError) as caught:
        victim.execute(PRELUDE + "dist.all_reduce(torch.ones(2 + 1000 * rank))")
    assert "rank 0 was killed by SIGABRT in all_reduce (the executed code, line 2)" in str(caught.value)
    assert "rank 1 called all_reduce of 1002 float32" in str(caught.value)


@pytest.mark.parametrize(
    ("crash", "said"),
    [
        ("read()", "(the executed code, line 2).\n"),
        (
            "threading.Thread(target=read).start()",
            "line 3). The signal came in another thread, in read (the executed code, line 2).\n",
        ),
        (
            "libc.pthread_create(ctypes.byref(ctypes.c_size_t()), None, libc.strlen, None)",
            "line 3). The signal came in another thread, which was running no Python code.\n",
        ),
    ],
    ids=["main", "python", "native"],
)
def test_a_crash_in_another_thread_is_not_laid_to_the_line_that_was_running(victim, crash, said):
    code = f"""import ctypes, threading, time; libc = ctypes.PyDLL(None)
def read(): libc.strlen(None)
if rank == 0: {crash}; time.sleep(120)"""
    with pytest.raises(RankDiedError, match="rank 0 was killed by SIGSEGV") as caught:
        victim.execute(code)
    assert said in str(caught.value)


def test_uneven_but_correct_communication_is_not_failed(group4):
    group4.execute(
        PRELUDE
        + """
pair = dist.new_group([0, 1])
if rank < 2: dist.all_reduce(torch.ones(1), group=pair)
if rank == 0: dist.send(torch.ones(1), 3)
if rank == 3: time.sleep(1.5); dist.recv(torch.ones(1))
dist.monitored_barrier()
joined = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
with joined.join():
    for _ in range(rank + 1): joined(torch.ones(2)).sum().backward()
if rank == 2: time.sleep(1.5)
dist.barrier()
del joined"""
    )
    assert group4.run(total, 1) == [10] * 4


def test_subgroups_keep_working_and_keep_their_names(victim):
    victim.execute(PRELUDE + "part = dist.new_group(group_desc='mine'); before = part.group_name")
    failure(victim, "assert rank\ndist.barrier(part)", RankError)
    victim.execute(
        "x = torch.ones(1); dist.all_reduce(x, group=part)\n"
        "assert (x, part.group_name, part.group_desc) == (2, before, 'mine')\n"
        "assert part.get_group_store() is not None\n"
        "dist.barrier(dist.new_group())"
    )
    victim.restart()


@pytest.mark.linux("closing the old connections")
def test_repairs_leak_no_descriptor_or_thread(victim):
    def usage():
        return [(psutil.Process(pid).num_fds(), psutil.Process(pid).num_threads()) for pid in victim.pids]

    failure(victim, "dist.barrier()", DeadlockError, ranks=0)
    before = usage()
    for _ in range(3):
        failure(victim, "dist.barrier()", DeadlockError, ranks=0)
    eventually(
        lambda: all(
            a <= b for now, then in zip(usage(), before, strict=True) for a, b in zip(now, then, strict=True)
        )
    )


def without_release_resources():
    c10d._backend_dropper = lambda: None


def test_repair_on_a_torch_that_cannot_drop_backends(victim):
    victim.run(without_release_resources)
    for _ in range(2):
        assert "rank 0 waits in barrier" in str(failure(victim, "dist.barrier()", DeadlockError, ranks=0))
    victim.restart()


def unable_to_reconnect():
    def refuse(*_):
        raise RuntimeError("no such call on this torch")

    c10d.reconnect = refuse


def test_a_group_that_cannot_be_repaired_says_so_and_refuses_work(victim):
    victim.run(unable_to_reconnect)
    with pytest.raises(
        DeadlockError, match=r"could not be repaired: rank \d raised RuntimeError: no such call"
    ):
        victim.execute(PRELUDE + "precious = rank\nif rank: dist.barrier()")
    assert not victim.alive
    with pytest.raises(GroupError, match="restart"):
        victim.run(total, 1)
    assert victim.pull("precious", rank=1) == 1


def test_destroying_the_process_group_at_the_end_of_a_function_is_harmless(victim):
    victim.run(dist.destroy_process_group)
    assert victim.run(total, 1) == [3, 3]
    victim.restart()


def test_a_static_graph_survives_a_fault_in_its_first_iteration(victim):
    code = """torch.manual_seed(0)
static = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), static_graph=True)
output = static(torch.ones(2))
assert rank == 0
output.backward()"""
    failure(victim, code, RankError)
    victim.execute(
        """for _ in range(3):
    static.zero_grad()
    static(torch.ones(2) * rank).backward()
    assert static.module.weight.grad.tolist() == [[0.5, 0.5]]"""
    )


def test_a_worker_that_dies_between_calls_does_not_take_its_rank(victim, capsys):
    victim.execute(
        PRELUDE + "loader = torch.utils.data.DataLoader([0], num_workers=1, persistent_workers=True)\n"
        "worker = iter(loader)._workers[0].pid"
    )
    os.kill(victim.pull("worker", rank=1), signal.SIGKILL)
    eventually(lambda: "Between calls: RuntimeError('DataLoader worker" in capsys.readouterr().err)
    assert victim.run(total, 1) == [3, 3]
    victim.restart()


def test_a_cell_that_ignores_sigint_does_not_disable_later_interrupts(group):
    group.execute("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);")
    future = group.submit(nap)
    eventually(lambda: all("sleep" in stack for stack in group.stacks().values()))
    group.interrupt()
    assert isinstance(future.exception(30), KeyboardInterrupt)


def test_death_between_calls(victim):
    victim.run(training.set_up, "fsdp")
    victim.push(note="safe")
    os.kill(victim.pids[1], signal.SIGKILL)
    eventually(lambda: not victim.alive)
    with pytest.raises(RankDiedError, match=r"rank 1 was killed by SIGKILL\.\n.*out-of-memory") as caught:
        victim.run(total, 1)
    assert caught.value.signal == "SIGKILL"
    assert "dead" in repr(victim)
    assert victim.pull("note", rank=0) == "safe"
    with pytest.raises(GroupError, match="`model` is sharded"):
        victim.pull("model", rank=0)
    victim.restart()
    assert victim.run(total, 1) == [3, 3]


@pytest.mark.usefixtures("long_grace")
def test_frames_are_kept_for_the_debugger_until_the_next_call(group):
    def hog():
        memory = torch.ones(10)
        training.run.watched = weakref.ref(memory)
        raise MemoryError

    def held():
        from tests.group import training

        return training.run.watched() is not None

    with pytest.raises(RankError):
        group.run(hog)
    assert group.probe(held, timeout=60) == [True, True]
    assert group.run(held) == [False, False]


def train_forever(flag):
    schedule = torch.optim.lr_scheduler.ExponentialLR(training.run.optimizer, 1.0)
    try:
        while True:
            training.step(schedule.last_epoch)
            schedule.step()
            if schedule.last_epoch == 3:
                flag.touch()
    finally:
        training.run.steps = schedule.last_epoch


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.usefixtures("long_alignment")
def test_an_interrupt_stops_all_ranks_on_the_same_step(group, kind, tmp_path):
    for attempt in range(3):
        group.run(training.set_up, kind)
        future = group.submit(train_forever, flag := tmp_path / str(attempt))
        eventually(flag.exists)
        group.interrupt()
        assert "differ" not in str(future.exception(60))
        first, second = group.run(lambda: training.run.steps)
        assert first == second
        weights = group.pull("model", rank=1).state_dict()
        torch.testing.assert_close(weights, training.reference(first), atol=1e-4, rtol=0)


def slow_import(folder):
    import sys

    sys.path.append(str(folder))
    import slow_module  # noqa: F401

    time.sleep(60)


def test_an_interrupt_lets_an_import_finish(group, tmp_path):
    flag = tmp_path / "flag"
    (tmp_path / "slow_module.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.01)\n"
    )
    future = group.submit(slow_import, tmp_path)
    eventually(lambda: all("slow_module.py" in stack for stack in group.stacks().values()))
    group.interrupt()  # it returns when the ranks seem stuck
    flag.touch()
    assert isinstance(future.exception(60), KeyboardInterrupt)
    group.execute("import sys; assert 'slow_module' in sys.modules")


def nap():
    time.sleep(60)


def test_a_background_call_can_be_inspected_and_refuses_a_second(group):
    future = group.submit(nap)
    eventually(lambda: all("time.sleep(60)" in stack for stack in group.stacks().values()))
    eventually(lambda: repr(group.stacks()).startswith("ranks 0, 1:\n"))
    assert "busy" in repr(group)
    assert group.probe(os.getpid, timeout=60) == group.pids
    with pytest.raises(GroupError, match="busy with an earlier call"):
        group.run(total, 1)
    group.interrupt()
    assert isinstance(future.exception(60), KeyboardInterrupt)
    group.interrupt()
    assert group.submit(total, 1).result(60) == [3, 3]
    eventually(lambda: dict(group.stacks()) == {0: "  idle", 1: "  idle"})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.usefixtures("long_alignment")
def test_an_interrupted_grad_scaler_does_not_inflate_the_next_step(group, fused, tmp_path):
    group.execute(f"""import torch
scaled = torch.zeros(1, requires_grad=True)
scaled_optimizer, scaler = torch.optim.SGD([scaled], lr=1, fused={fused}), torch.amp.GradScaler("cpu")
def scaled_step():
    scaled_optimizer.zero_grad()
    scaler.scale(scaled.sum()).backward()
    scaler.step(scaled_optimizer)
    scaler.update()""")
    loop = f"while True: scaled_step(); torch.distributed.barrier(); open({str(tmp_path / 'on')!r}, 'w')"
    future = group.submit(lambda: exec(loop, vars(sys.modules["__main__"])))
    eventually((tmp_path / "on").exists)
    group.interrupt()
    assert "variables are intact" in str(future.exception(60))
    before = group.pull("scaled")
    group.execute("scaled_step()")
    assert [(then - now).item() for then, now in zip(before, group.pull("scaled"), strict=True)] == [1, 1]


@pytest.mark.usefixtures("long_grace")
def test_a_scaler_that_fails_after_unscaling_starts_its_step_again(group):
    code = """w = torch.zeros(1, requires_grad=True)
sgd, scaler = torch.optim.SGD([w], lr=1), torch.amp.GradScaler("cpu")
if rank: scaler.scale(w).backward(); scaler.step(sgd); scaler.update()
scaler.scale(w).backward(); scaler.unscale_(sgd); 1 / 0"""
    message = str(failure(group, code, RankError))
    assert "GradScaler's unfinished step was dropped" in message
    assert "`scaler` differs between ranks" in message
    group.execute("assert w.grad is None; scaler.unscale_(sgd); del scaler")


def hold_the_gil(flag):
    if dist.get_rank():
        flag.touch()
        ctypes.PyDLL(None).sleep(600)


def test_a_rank_that_holds_the_gil_cannot_block_the_kernel(victim, tmp_path):
    future = victim.submit(hold_the_gil, tmp_path / "holding")
    eventually(lambda: (tmp_path / "holding").exists() and "no answer" in victim.stacks()[1])
    for _ in range(50):  # each is more than its socket has room for
        assert victim.probe(len, bytes(1 << 20), timeout=0)[1] is None
    victim.restart()
    assert isinstance(future.exception(60), GroupClosedError)


def test_a_call_that_the_kernel_loses_track_of_cannot_meet_the_next(victim):
    with mock.patch.object(Controller, "_poll_status", side_effect=MemoryError), pytest.raises(MemoryError):
        victim.run(time.sleep, 60)
    with pytest.raises(GroupError, match="lost track"):
        victim.run(total, 1)
    victim.restart()


@pytest.mark.usefixtures("long_grace")
def test_whatever_has_come_further_on_one_rank_is_named(victim):
    code = """import nbkit
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
sgd, loader = torch.optim.SGD(model.parameters(), 1), nbkit.distributed.data_loader(range(8), 2)
hidden = [torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5), nbkit.EMA(model)]
if rank: only_here = nbkit.EMA(model)
sgd.step()"""
    victim.execute(PRELUDE + code)
    assert "differs" not in str(failure(victim, "assert rank", RankError))
    message = str(
        failure(victim, "assert rank; hidden[0].step(); hidden[1].update(); list(loader)", RankError)
    )
    assert "`loader` differs between ranks: rank 0 at epoch 0; rank 1 at epoch 1." in message
    assert "`sgd` differs between ranks: rank 0 at lr [1.0]; rank 1 at lr [0.5]" in message
    assert "One ExponentialLR differs between ranks: rank 0 at step 0; rank 1 at step 1" in message
    assert "One EMA differs" in message
    victim.restart()


@pytest.mark.usefixtures("long_grace")
def test_gradients_accumulated_without_a_collective_are_cleared_and_accelerate_counts_afresh(victim):
    code = """import accelerate
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
model = accelerator.prepare(torch.nn.Linear(1, 1))"""
    victim.execute(PRELUDE + code)
    victim.execute("model(torch.ones(1)).backward(); model(torch.ones(1)).backward()")
    assert "cleared" not in str(failure(victim, "typo", RankError))
    victim.execute("model(torch.ones(1)).backward(); assert model.module.bias.grad == 3")
    code = """for _ in range(1 + rank):
    with accelerator.accumulate(model): model(torch.ones(1)).backward()
1 / 0"""
    assert "cleared" in str(failure(victim, code, RankError))
    victim.execute("assert model.module.bias.grad is None and accelerator.step == 0")
    victim.restart()


def fail_in_a_batch():
    with dist.distributed_c10d._coalescing_manager():
        dist.all_reduce(torch.ones(1))
        raise KeyError("typo")


def test_an_error_in_a_batch_of_collectives_does_not_swallow_later_ones(group):
    with pytest.raises(RankError, match="typo"):
        group.run(fail_in_a_batch)
    group.execute("import torch; total = torch.ones(1); torch.distributed.all_reduce(total)")
    assert group.pull("total") == [2, 2]


def test_split_groups_work_and_survive_a_repair(group4):
    group4.execute("""
import torch, torch.distributed as dist
half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
alone = dist.split_group(half, [[1]]) if rank % 2 else None
def sums():
    totals = [torch.tensor(float(rank)) for _ in range(2)]
    for total, part in zip(totals, (half, alone)):
        dist.all_reduce(total, group=part) if part else total.fill_(-1)
    return [total.item() for total in totals]
""")
    with pytest.raises(RankError, match="AssertionError"):
        group4.execute("assert rank; sums()")
    assert group4.pull("sums()") == [[2, -1], [4, -1], [2, -1], [4, 3]]
    with pytest.raises(RankError, match=r"split_ranks=.* does not divide a group of 4"):
        group4.execute("dist.split_group(split_ranks=[[0, 1], [1, 2]])")
    group4.restart()


def test_compiled_collectives_and_optimizer_steps_go_on_after_a_repair(group):
    group.execute("""
import torch, torch.distributed as dist
weight = torch.nn.Parameter(torch.zeros(2))
sgd = torch.optim.SGD([weight], lr=1)
@torch.compile(backend="aot_eager", fullgraph=True)
def summed(x):
    dist.all_reduce(x := x + 1)
    return x
step = torch.compile(sgd.step, backend="aot_eager")
def train():
    weight.grad = summed(torch.full((2,), float(rank)))
    step()
train()
""")
    with pytest.raises(RankError, match="The group was repaired"):
        group.execute("assert rank; train()")
    group.execute("train()")
    assert group.pull("weight.tolist()") == [[-6, -6]] * 2
