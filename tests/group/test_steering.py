"""Pausing a background run, looking at it and changing it."""

import contextlib
import time

import pytest

import nbkit
from nbkit.errors import DeadlockError, GroupError, RankError
from nbkit.group.controller import hangs
from tests.group.conftest import eventually, stop
from tests.kernel import LONG_S

SET_UP = """
import itertools, os, random, time, torch, torch.distributed as dist, nbkit
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

def set_up(kind):
    global model, optimizer, ema, loader, step, last
    torch.manual_seed(0); random.seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    model = nbkit.wrap_fsdp(model, blocks=nn.Linear) if kind == "fsdp" else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = nbkit.distributed.data_loader(torch.randn(56, 6), 4)
    ema, step, last = nbkit.EMA(model), 0, 10**9

def batches(loop):
    while True:
        if loop == "bare":
            yield torch.randn(4, 6)
        else:
            yield from loader if loop == "loader" else nbkit.MetricLogger().log_every(torch.randn(5, 4, 6))

def train(loop):
    global step
    for x in batches(loop):
        model(x + random.random()).square().mean().backward()
        time.sleep(0.004 * rank)
        if step % 2:  # so that some boundaries have gradients
            optimizer.step()
            optimizer.zero_grad()
        step += 1
        if step >= last:
            break
"""
LOOKS = [
    "model.eval(); sample = model(torch.randn(4, 6)); random.random()",
    "model(torch.randn(4, 6)).sum().backward()",
    "getattr(model, 'module', model).forward(torch.randn(4, 6)); torch.manual_seed(1)",
    "with ema.applied(): model(torch.randn(4, 6))",
    "checkpoint(nn.Dropout(), nn.Parameter(torch.randn(4)), use_reentrant=True).sum().backward()",
    "torch.manual_seed(5); [model(x) for x in loader]",
    "optimizer.zero_grad(); model(torch.ones(4, 6)); assert rank; dist.barrier()",
    "model(torch.randn(4, 6)).sum().backward() if rank else None",
]


@pytest.fixture
def ranks(victim):
    victim.execute(SET_UP)
    yield victim
    stop(victim)


def begin(group, kind="ddp", loop="log"):
    group.execute(f"set_up({kind!r})")
    run = group.submit(lambda: __import__("__main__").train(loop))
    group.pause()
    return run


def steps(group):
    return group.probe(eval, "__import__('__main__').step", timeout=60)


def weights(group):
    return [{k: v.tolist() for k, v in each.state_dict().items()} for each in group.pull("model")]


@pytest.mark.parametrize(("kind", "loop"), [("ddp", "loader"), ("fsdp", "log"), ("ddp", "bare")])
def test_a_run_that_was_looked_at_ends_as_one_that_was_not(ranks, kind, loop, tmp_path):
    run = begin(ranks, kind, loop)
    for look, error in zip(LOOKS, [*[None] * 6, RankError, DeadlockError], strict=True):
        ranks.resume()
        ranks.pause()
        assert len(set(ranks.pull("step"))) == 1
        if error:
            with pytest.raises(error):
                ranks.execute(look)
        else:
            ranks.execute(look)
    ranks.execute(f"nbkit.save_checkpoint({str(tmp_path)!r}, model=model, optimizer=optimizer)")
    ranks.pull("model")
    ranks.push(last=(last := ranks.pull("step", rank=0) + 9))
    assert not run.done()
    ranks.resume()
    run.result(60)
    looked_at = weights(ranks)
    ranks.execute(f"set_up({kind!r}); last = {last}; train({loop!r})")
    assert weights(ranks) == looked_at


def test_a_look_at_a_batch_does_not_move_persistent_workers(ranks):
    workers = "loader = nbkit.distributed.data_loader(loader.dataset, 2, **options)"
    ranks.execute(f"options = dict(num_workers=1, persistent_workers=True); set_up('ddp'); {workers}")
    run = ranks.submit(lambda: __import__("__main__").train("loader"))
    ranks.pause()
    ranks.execute("samples = list(loader); last = step + 4")
    ranks.resume()
    run.result(60)
    looked_at, last = weights(ranks), ranks.pull("last", rank=0)
    ranks.execute(f"set_up('ddp'); {workers}; last = {last}; train('loader'); del loader")
    assert weights(ranks) == looked_at


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_checkpoint_after_a_look_has_the_runs_gradients_and_random_state(ranks, kind, tmp_path):
    begin(ranks, kind)
    ranks.execute(f"""
def held():
    gradients = [p.grad is not None and nbkit.tensors.to_local(p.grad).tolist() for p in model.parameters()]
    return gradients, random.getstate()
runs = held()
model(torch.randn(4, 6) + random.random()).sum().backward()
looks = held()
nbkit.save_checkpoint({str(tmp_path)!r}, model=model, optimizer=optimizer)
assert held() == looks != runs
nbkit.load_checkpoint({str(tmp_path)!r}, model=model, optimizer=optimizer)
assert held() == runs
""")


STATEFUL = """
from torchdata.stateful_dataloader import StatefulDataLoader
def make():
    return nbkit.distributed.data_loader(range(10**5)), StatefulDataLoader(range(10**5))
loaders, seen = make(), []
def read():
    with torch.autocast("cpu", torch.bfloat16):
        for pair in zip(*loaders):
            seen.append((*map(int, pair), layer(torch.ones(1)).item()))
            time.sleep(0.002)
            if len(seen) >= last:
                break
layer, last = nn.Linear(1, 1, bias=False), 10**9
"""


def test_a_pause_shows_a_loaders_true_place_and_leaves_no_stale_casts(ranks):
    ranks.execute(STATEFUL)
    run = ranks.submit(lambda: __import__("__main__").read())
    ranks.pause()
    ranks.execute("""
fresh, last = make(), len(seen) + 1
for old, new in zip(loaders, fresh):
    next(iter(old))
    new.load_state_dict(old.state_dict())
expected = (*(int(next(iter(new))) for new in fresh), 3)
nn.init.constant_(layer.weight, 3)
""")
    ranks.resume()
    run.result(60)
    ranks.execute("assert seen[-1] == expected, (seen[-1], expected); del loaders, fresh, old, new")


@pytest.mark.parametrize("keep", [False, True])
def test_weights_and_rates_stay_and_modes_and_seeds_only_with_keep(ranks, keep):
    run = begin(ranks)
    ranks.execute("optimizer.param_groups[0]['lr'] = 0; model.eval(); random.seed(3); last = step + 4")
    before = weights(ranks)
    ranks.resume(keep=keep)
    run.result(60)
    assert weights(ranks)[0]["0.weight"] == before[0]["0.weight"]
    assert (weights(ranks) == before) == keep  # in eval mode, batch norm's statistics stand still too
    ranks.execute("drawn = random.random(); random.seed(3); [random.random() for _ in range(4)]")
    assert ranks.pull("drawn == random.random()") == [keep, keep]


def test_loaded_weights_keep_the_buffers_that_came_with_them(ranks):
    run = begin(ranks)
    ranks.execute("""state = {name: torch.full_like(each, 2) for name, each in model.state_dict().items()}
model.load_state_dict(state); model.module.forward(torch.randn(4, 6)); last = step + 1""")
    ranks.resume()
    run.result(60)
    assert ranks.pull("model.module[1].num_batches_tracked.item()") == [3, 3]


def test_a_block_resumes_whatever_happens_and_a_snapshot_is_of_the_run(ranks):
    run = begin(ranks)
    ranks.resume()
    with pytest.raises(GroupError, match="busy"):
        ranks.pull("step")
    with contextlib.suppress(KeyError), ranks.paused():
        ranks.execute("model.eval(); model(torch.randn(4, 6))")
        at, snapshot = ranks.pull("step", rank=0), ranks.snapshot()
        assert "paused" in repr(ranks)
        ranks.execute("model(torch.randn(4, 6))", ranks=0)
        ranks.restore(snapshot)
        raise KeyError
    eventually(lambda: steps(ranks)[0] > at)
    ranks.pause()
    ranks.interrupt()
    assert isinstance(run.exception(60), KeyboardInterrupt)
    ranks.restore(snapshot)
    assert ranks.pull("step, model.training") == [(at, True)] * 2
    del ranks.snapshots[snapshot.name]
    ranks.pause()  # nothing runs
    assert ranks.run(abs, -1) == [1, 1]


def test_a_visit_overtakes_the_calls_that_wait_and_they_keep_their_values(ranks, monkeypatch):
    import __main__

    run = begin(ranks)
    monkeypatch.setattr(__main__, "setting", [1], raising=False)
    waiting = ranks.submit(eval("lambda: setting", vars(__main__)))
    __main__.setting = [2]
    assert ranks.pull("setting") == [[2], [2]]
    ranks.execute("last = 0")
    ranks.resume()
    run.result(60)
    assert waiting.result(60) == [[1], [1]]
    assert ranks.pull("setting") == [[2], [2]]


def test_a_death_in_a_visit_ends_the_run(ranks):
    run = begin(ranks)
    with pytest.raises(nbkit.errors.RankDiedError):
        ranks.execute("rank and os._exit(3)")
    assert isinstance(run.exception(60), nbkit.errors.RankDiedError)


def test_ranks_that_never_communicate_stop_at_the_same_item(ranks):
    ranks.execute("step = 0; last = 10**9")
    code = "for step in nbkit.MetricLogger().log_every(range(10**6)):\n time.sleep(0.002 + 0.004 * rank)\n"
    run = ranks.submit(lambda: exec(code + " if step > last: break", vars(__import__("__main__"))))
    eventually(lambda: steps(ranks)[0] > steps(ranks)[1] + 10)
    with ranks.paused():
        assert len(set(ranks.pull("step"))) == 1
        ranks.push(last=0)
    run.result(60)


def test_in_a_notebook(kernel):
    kernel.run("%%ranks\n" + SET_UP + "set_up('ddp')")
    background = kernel.run("%%ranks --background\ntrain('log')")
    assert "lr 0.01" in kernel.run("%%ranks --now\nprint('lr', optimizer.param_groups[0]['lr'])").stdout
    kernel.run("%%ranks --now\n1 / 0", raises="RankError")

    visit = kernel.send("%%ranks --now\nprint('here', flush=True); time.sleep(600)")
    kernel.until(lambda: "here" in visit.stdout and "Paused" in background.text)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(visit).error["ename"] == "KeyboardInterrupt"
    kernel.until(lambda: "Running" in background.text)

    behind = kernel.send("%%ranks\nprint('never')")
    kernel.until(lambda: "--now" in behind.stderr)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(behind).error["ename"] == "KeyboardInterrupt"

    kernel.run("%ranks --now optimizer = None")
    kernel.until(lambda: "Failed" in background.text and "AttributeError" in background.text)
    assert "Running" not in background.text
    done = kernel.run("%%ranks --background\npass")
    kernel.until(lambda: "Done" in done.text)


def test_a_state_that_comes_back_between_two_drawings_reaches_the_saved_text(kernel):
    cell = kernel.run("""from nbkit.display import outputs
from nbkit.group.output.console import PlainText
with outputs._lock:
    output = outputs.LiveOutput(get_ipython(), widgets=True)
    output.put(None, PlainText("Running"))
    output._drawn_at = 0; output.put(None, PlainText("Paused"))  # it is drawn, and no still is due
    output._still_due = 0; output.put(None, PlainText("Running"))  # a still is due, and no drawing
    output.put(None, PlainText("Paused"))""")
    kernel.until(lambda: "Paused" in cell.text, timeout=30)
    kernel.run("output.settle(); del output, outputs, PlainText")


def test_a_run_without_boundaries_says_where_it_is(kernel):
    background = kernel.run("%%ranks --background\nimport time\nprint('begun'); time.sleep(600)")
    kernel.until(lambda: "begun" in background.text)
    with kernel.patched(hangs, ANSWER_S=LONG_S):  # the note is given once, with the answers to one poll
        pausing = kernel.send("group.pause()")
        kernel.until(lambda: "no step boundary" in pausing.stderr)
        kernel.manager.interrupt_kernel()
    assert "line 3" in pausing.stderr
    assert "was not paused" in kernel.finish(pausing).error["evalue"]
    time.sleep(0.2)
    assert "busy" in kernel.run("group").text
    kernel.run("group.interrupt()")
    kernel.until(lambda: "Stopped" in background.text)


def test_a_paused_run_ends_with_its_ranks(ranks):
    run = begin(ranks)
    waiting = ranks.submit(abs, 1)
    ranks.restart()
    assert {type(each.exception(60)) for each in (run, waiting)} == {nbkit.errors.GroupClosedError}
    assert "ready" in repr(ranks)


SCHEDULED = """
def scheduled():
    global used
    schedule, used = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.999**step), []
    while len(used) < last:
        used.append(optimizer.param_groups[0]["lr"])
        model(torch.randn(4, 6)).sum().backward(); optimizer.step(); schedule.step()
"""


@pytest.mark.parametrize(
    ("change", "holds"),
    [("nbkit.training.set_lr(optimizer, 1e-6)", True), ("optimizer.param_groups[0]['lr'] = 1e-6", False)],
)
def test_a_rate_holds_under_a_scheduler_or_one_line_says_that_it_did_not(ranks, capsys, change, holds):
    ranks.execute(f"set_up('ddp')\n{SCHEDULED}")
    run = ranks.submit(lambda: __import__("__main__").scheduled())
    with ranks.paused():
        ranks.execute(f"{change}; last = len(used) + 3")
    run.result(60)
    assert (ranks.pull("used[-3:]", rank=1) == pytest.approx([1e-6, 0.999e-6, 0.998001e-6])) == holds
    assert capsys.readouterr().err.count("the run has changed the rate") == (not holds)


def test_a_rate_that_a_restore_takes_back_is_not_blamed_on_the_run(ranks, capsys):
    ranks.execute(f"set_up('ddp')\n{SCHEDULED}")
    run = ranks.submit(lambda: __import__("__main__").scheduled())
    with ranks.paused():
        before = ranks.snapshot()
        ranks.execute("nbkit.training.set_lr(optimizer, 1e-6)")
        ranks.restore(before)
        ranks.execute("last = len(used) + 3")
    run.result(60)
    assert "the run has changed the rate" not in capsys.readouterr().err


def test_a_pause_can_wait_for_a_step(ranks, capsys):
    run = begin(ranks)
    for step in (10, 25):
        ranks.pause(step=step)
        assert ranks.snapshot("there").step >= step
    ranks.push(last=steps(ranks)[0] + 3)
    ranks.pause(step=10**6)  # the run ends first
    assert "nothing is paused at step 1,000,000" in capsys.readouterr().err
    assert run.done()
    del ranks.snapshots["there"]
