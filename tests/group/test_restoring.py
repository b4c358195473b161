"""Snapshots under default settings, and restores into objects, runs and groups that are already there."""

import time

import pytest
import torch
from torch import nn

import nbkit
from nbkit.errors import GroupError, RankError
from tests.group.conftest import eventually
from tests.group.test_snapshots import kill

OPTIONS = {"devices": "cpu", "start_method": "forkserver"}
SET_UP = """
import os, time, torch, nbkit
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 8))

def one_step(model, optimizer):
    model(torch.randn(4, 8) + rank).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()

def numbers(model, optimizer):
    moments = [own["exp_avg"] for own in optimizer.state.values()]
    return [nbkit.tensors.dtypes.to_full(each).tolist() for each in (*model.parameters(), *moments)]
"""
SCRIPT = """
import pathlib, sys, time, torch, nbkit
def main(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule, ema = torch.optim.lr_scheduler.StepLR(optimizer, 10**9), nbkit.EMA(model, 0.0)
    for step in range(10**9):
        optimizer.zero_grad(); (-model(torch.ones(1))).sum().backward(); optimizer.step()
        schedule.step(); ema.update(); time.sleep(0.005)
        if step == 3: pathlib.Path(folder, "going").touch()
main(sys.argv[1])
"""
PLACE = "model.module.weight.item(), schedule.last_epoch, ema.updates"


@pytest.fixture(scope="module")
def started():
    with nbkit.start(2, name="default settings", **OPTIONS) as group:
        yield group


@pytest.fixture
def ranks(started):
    started.interrupt()
    started.restart()
    for name in started.snapshots:
        del started.snapshots[name]
    started.execute(SET_UP)
    return started


def make_due(group):
    """On a busy machine a snapshot is slow, and the next would be minutes away."""
    group._owner.state().health.snapshot_index.due_at = 0


def put_off(group):
    group._owner.state().health.snapshot_index.due_at = time.monotonic() + 600


def run_script(group, folder):
    (folder / "train.py").write_text(SCRIPT)
    (folder / "going").unlink(missing_ok=True)
    code = f"get_ipython().run_line_magic('run', '{folder}/train.py {folder}')"
    future = group._execute(code, None, "the script", background=True)
    eventually((folder / "going").exists, 120)
    return future


def test_a_script_is_saved_unasked_rewound_while_it_runs_and_recovered_by_name(ranks, tmp_path, capsys):
    ranks.execute("earlier = 5")
    run = run_script(ranks, tmp_path)
    first = eventually(lambda: ranks.snapshots.get("timed"))
    assert not capsys.readouterr().err
    with ranks.paused():
        counter = ranks.pull("scope.step", rank=0)
        ranks.execute("model.module.weight.data.fill_(torch.nan);")
        ranks.restore(step=first.step)
        assert ranks.pull(f"{PLACE}, scope.step") == [(*[first.step] * 3, counter)] * 2
    assert "own counters" in capsys.readouterr().out
    eventually(lambda: make_due(ranks) or ranks.snapshots._latest().step > first.step, 120)
    with ranks.paused():
        later = ranks.snapshot()
    ranks.restore(later)  # not paused
    kill(ranks)
    run.exception(60)
    ranks.recover()
    step = ranks.snapshots._latest().step
    assert step >= later.step
    assert ranks.pull(f"{PLACE}, earlier") == [(step, step, step, 5)] * 2

    kept = ranks.snapshot()
    run_script(ranks, tmp_path)
    with ranks.paused():
        ranks.restore(kept)
        assert ranks.pull(PLACE) == [(step,) * 3] * 2


def test_a_paused_run_that_does_not_fit_is_left_as_it_is(ranks, tmp_path):
    ranks.execute("model = DDP(mlp())")
    other = ranks.snapshot()
    ranks.execute("net = model; del model")
    nameless = ranks.snapshot()
    run_script(ranks, tmp_path)
    with ranks.paused():
        before = ranks.pull(PLACE)
        for snapshot, words in (
            (other, "does not fit the paused run"),
            (nameless, "no model called `model`"),
        ):
            with pytest.raises(RankError, match=words):
                ranks.restore(snapshot)
        assert ranks.pull(PLACE) == before


def test_the_last_steps_of_a_call_are_saved_while_the_ranks_are_idle(ranks):
    ranks.execute("model = DDP(mlp()); adam = torch.optim.Adam(model.parameters())")
    assert not ranks.snapshots
    for _ in range(3):
        ranks.execute("one_step(model, adam)")
    expected = ranks.pull("numbers(model, adam)")
    eventually(lambda: make_due(ranks) or ranks.snapshots._latest().step == 3, 120)
    kill(ranks)
    ranks.recover()
    assert ranks.pull("numbers(model, adam)") == expected


def test_a_bare_restore_goes_to_the_users_snapshot_or_else_to_finite_weights(capsys):
    with nbkit.start(2, name="every step", snapshot_every=0, **OPTIONS) as group:
        group.execute(SET_UP + "model = DDP(mlp()); adam = torch.optim.Adam(model.parameters())")
        spike = "adam.param_groups[0]['lr'] = float('nan')\nfor _ in range(30): one_step(model, adam)"
        group.execute("for _ in range(4): one_step(model, adam)")
        expected = group.pull("numbers(model, adam)")
        group.execute(spike)
        assert len(group.snapshots) <= 12
        group.restore()
        assert "back at step 4" in capsys.readouterr().out
        assert group.pull("numbers(model, adam)") == expected
        group.snapshot("mine")
        group.execute("one_step(model, adam)")
        group.restore(step=30)  # the branch that went to NaN was left behind
        assert "back at step 5" in capsys.readouterr().out
        group.restore()
        assert "step 4, from the snapshot 'mine'" in capsys.readouterr().out


def test_a_restore_writes_into_what_is_alive_so_nothing_is_cut_off(ranks):
    ranks.execute("""
import ipywidgets, sys
def forever(loader):
    while True: yield from loader
model = DDP(mlp()); adam = torch.optim.Adam(model.parameters()); one_step(model, adam)
loader, knob, ema = nbkit.distributed.data_loader(range(40), 2), ipywidgets.IntSlider(3), nbkit.EMA(model)
batches = forever(loader); next(batches)
import itertools; again = itertools.cycle(each for each in range(2))
sys.outside = model, adam, loader, knob, ema, model.module[0].weight
addresses = lambda: [each.data_ptr() for p in model.parameters() for each in (p, adam.state[p]["exp_avg"])]
sys.addresses = addresses()""")
    snapshot = ranks.snapshot()
    assert set(snapshot.skipped) == {"batches", "again"}
    going_on = "[next(batches).tolist() for _ in range(12)], loader.state_dict(), "
    going_on += "one_step(model, adam), numbers(model, adam)"
    expected = ranks.pull(going_on)
    ranks.execute("knob.value = 7; [next(again) for _ in range(3)];")
    ranks.restore(snapshot)
    ranks.execute("""
assert all(a is b for a, b in zip(sys.outside, (model, adam, loader, knob, ema, model.module[0].weight)))
assert (addresses(), knob.value, next(again)) == (sys.addresses, 7, 1)""")
    put_off(ranks)  # a snapshot of the next step would be the one to recover
    assert ranks.pull(going_on) == expected
    ranks.recover()
    assert ranks.pull("knob.value") == [3, 3]


@pytest.mark.parametrize("spread", ["DDP", "nbkit.wrap_fsdp"])
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_state_is_carried_into_a_model_whose_class_was_edited(ranks, spread, with_optimizer):
    build = f"""
class Net(nn.Module):
    def __init__(self): super().__init__(); self.body = mlp(SEED)
    def forward(self, x): return self.body(x)
    def edition(self): return SEED
model = {spread}(Net())
"""
    optimizer = "adam = torch.optim.Adam(model.parameters(), 0.1)\n"
    ranks.execute(build.replace("SEED", "0") + optimizer + "one_step(model, adam); step = 1")
    snapshot = ranks.snapshot()
    expected = ranks.pull("one_step(model, adam), numbers(model, adam)")
    ranks.execute(build.replace("SEED", "1") + optimizer * with_optimizer + "step = 0; later = 1")
    ranks.restore(snapshot)
    assert ranks.pull("one_step(model, adam), numbers(model, adam)") == expected
    assert (
        ranks.pull("nbkit.parallel.unwrap(model).edition(), Net().edition(), step, later")
        == [(1, 1, 1, 1)] * 2
    )


def test_a_model_that_no_variable_holds_is_saved_all_the_same(ranks, capsys):
    ranks.execute(
        "os.net = mlp(); os.adam = torch.optim.Adam(os.net.parameters()); one_step(os.net, os.adam)"
    )
    expected, snapshot = ranks.pull("numbers(os.net, os.adam)"), ranks.snapshot()
    ranks.execute("one_step(os.net, os.adam)")
    ranks.restore(snapshot)
    assert ranks.pull("numbers(os.net, os.adam)") == expected
    ranks.recover()
    assert "`unnamed_model`" in capsys.readouterr().out
    assert ranks.pull("numbers(unnamed_model, unnamed_optimizer)") == expected


def test_a_model_that_cannot_be_pickled_is_named_and_its_state_is_kept(ranks, capsys):
    build = """
class Stubborn(nn.Linear):
    def __reduce__(self): raise TypeError("no")
model = Stubborn(8, 8); adam = torch.optim.Adam(model.parameters())
"""
    ranks.execute(build + "one_step(model, adam)")
    assert "only the state of `model`" in capsys.readouterr().err
    expected, snapshot = ranks.pull("numbers(model, adam)"), ranks.snapshot()
    ranks.execute("one_step(model, adam)")
    ranks.restore(snapshot)
    assert ranks.pull("numbers(model, adam)") == expected
    ranks.restart()
    ranks.execute(SET_UP + build)
    ranks.restore()
    assert ranks.pull("numbers(model, adam)") == expected


def test_recover_says_what_each_open_loader_does_and_a_stateful_one_keeps_its_place(ranks, capsys):
    ranks.execute("""
from torchdata.stateful_dataloader import StatefulDataLoader
plain, own = torch.utils.data.DataLoader(range(9)), nbkit.distributed.data_loader(range(40), 2)
stateful, unused = (StatefulDataLoader(range(40), batch_size=2, shuffle=True) for _ in "12")
passes = [iter(each) for each in (plain, own, stateful)]
for each in passes * 3: next(each)""")
    ranks.snapshot()
    expected = ranks.pull("[[batch.tolist() for batch in each] for each in passes[1:]]")
    ranks.recover()
    said = capsys.readouterr().out
    assert "`plain` had given 3 batches of a pass, and starts that again." in said
    assert "`own` goes on after batch 3. `stateful` goes on after batch 3." in said
    assert "unused" not in said
    assert ranks.pull("[[batch.tolist() for batch in each] for each in (own, stateful)]") == expected


@pytest.mark.linux("memory files")
def test_replicas_and_frozen_weights_are_stored_once_and_memory_is_used_again(ranks):
    ranks.execute("""
model = DDP(nn.Sequential(nn.Linear(2048, 2048).requires_grad_(False), nn.Linear(2048, 512, bias=False)))
adam = torch.optim.Adam(model.module[1].parameters())
def train(): model(torch.randn(2048)).sum().backward(); adam.step(); adam.zero_grad()""")
    weights = []
    for name in "abc":
        ranks.execute("train()")
        weights.append(ranks.pull("model", rank=1).state_dict())
        assert 28 < ranks.snapshot(name).nbytes / 2**20 < 29
    files = {key: size for name in "abc" for key, size in ranks.snapshots[name]._facts.files.items()}
    assert sum(files.values()) / 2**20 < 16 + 3 * 12 + 1
    used = [set(ranks.snapshot("d")._facts.files) for _ in range(3)]
    assert used[0] == used[2] != used[1]
    ranks.restart()
    for name, expected in zip("abc", weights, strict=True):
        ranks.restore(name)
        for model in ranks.pull("model"):
            torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_when_memory_is_short_data_is_left_out_and_then_one_line_says_that_nothing_fits(ranks, capsys):
    ranks.execute("""
import nbkit.group.snapshot.draft as draft
draft.host_headroom = lambda: 1 << 22
data, model = torch.rand(1 << 22), mlp(); adam = torch.optim.Adam(model.parameters())
one_step(model, adam)""")
    assert ranks.snapshots["timed"].skipped == {"data": "too large"}
    assert not capsys.readouterr().err
    ranks.restart()
    del ranks.snapshots["timed"]
    ranks.execute(
        SET_UP
        + """
import nbkit.group.snapshot.draft as draft
draft.host_headroom = lambda: 0
model = mlp(); adam = torch.optim.Adam(model.parameters()); one_step(model, adam)"""
    )
    ranks.execute("one_step(model, adam)")
    assert capsys.readouterr().err.count("the run is unprotected") == 1


@pytest.mark.parametrize("linger", [None, 5])
def test_starting_again_keeps_all_training_and_refuses_during_a_run(linger, tmp_path, capsys):
    group = nbkit.start(2, name="again", snapshot_every=None, linger=linger, **OPTIONS)
    try:
        group.execute(SET_UP + "model = DDP(mlp()); adam = torch.optim.Adam(model.parameters())")
        early, first = (
            group.pull("one_step(model, adam), numbers(model, adam)")[0][1],
            group.snapshot("early"),
        )
        late = group.pull("one_step(model, adam), numbers(model, adam)")[0][1]
        for _ in range(2):
            group = nbkit.start(2, name="again", linger=linger, **OPTIONS)
            assert "To go on from step 2" in capsys.readouterr().out
        group.recover()
        assert group.pull("numbers(model, adam)") == [late] * 2
        group.restore(first)
        assert group.pull("numbers(model, adam)") == [early] * 2
        run = group.submit(time.sleep, 600)
        with pytest.raises(GroupError, match="starting again would end"):
            nbkit.start(2, name="again", **OPTIONS)
        assert not run.done()
        group.interrupt()
    finally:
        group.close()


def test_a_snapshot_goes_to_four_ranks_and_into_a_checkpoint(ranks, mortal4, tmp_path, capsys):
    mortal4.restart()
    build = "model = {}(mlp(SEED)); adam = torch.optim.Adam(model.parameters(), 0.1)\n"
    for spread in ("nbkit.wrap_fsdp", "DDP"):
        ranks.execute(
            build.format(spread).replace("SEED", "0") + "one_step(model, adam); step = 1; mine = [rank]"
        )
        ranks.execute("kept = numbers(model, adam)")
        expected, snapshot = ranks.pull("kept", rank=0), ranks.snapshot()
        if spread == "DDP":
            mortal4.restart()
            mortal4.restore(snapshot)
            assert "make these again: `kept`, `mine`" in capsys.readouterr().out
        else:
            with pytest.raises(RankError, match="Build `model` here first"):
                mortal4.restore(snapshot)
            mortal4.execute(SET_UP + build.format(spread).replace("SEED", "1"))
            mortal4.restore(snapshot)
        assert mortal4.pull("numbers(model, adam)") == [expected] * 4
        mortal4.execute("one_step(model, adam)")
        assert len(set(map(repr, mortal4.pull("numbers(model, adam)")))) == 1

        snapshot.save(tmp_path / spread)
        model = nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 8))
        adam = torch.optim.Adam(model.parameters())
        with pytest.warns(UserWarning, match="world size 2"):
            assert nbkit.load_checkpoint(tmp_path / spread, model=model, adam=adam)["step"] == 1
        moments = [own["exp_avg"] for own in adam.state.values()]
        assert [each.tolist() for each in (*model.parameters(), *moments)] == expected
        ranks.execute("del model, adam")
    mortal4.restart()


def test_four_ranks_go_on_bit_for_bit_from_ddps_first_step(mortal4):
    mortal4.execute(
        SET_UP + "model = DDP(mlp()); adam = torch.optim.Adam(model.parameters()); one_step(model, adam)"
    )
    snapshot, going_on = (
        mortal4.snapshot("first"),
        "[one_step(model, adam) for _ in range(4)], numbers(model, adam)",
    )
    expected = mortal4.pull(going_on)
    mortal4.restore(snapshot)
    assert mortal4.pull(going_on) == expected
    del mortal4.snapshots["first"]
    mortal4.restart()


LOOSE = """
def main(steps):
    global going
    heat, model = torch.zeros(1, requires_grad=True), nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*model.parameters(), heat], 1.0)
    for _ in range(steps):
        (model(torch.ones(1)) - heat).sum().backward(); optimizer.step(); optimizer.zero_grad()
        going = nbkit.all_reduce_mean(1)
"""


def test_a_trained_tensor_outside_any_model_is_rewound_saved_and_carried_over(ranks, tmp_path):
    ranks.execute(LOOSE)
    run = ranks._execute("main(10**9)", None, "the run", background=True)
    eventually(lambda: ranks.snapshots)
    with ranks.paused():
        snapshot = ranks.snapshot()
        ranks.execute("scope.heat.data.fill_(-1);")
        ranks.restore(snapshot)
        assert ranks.pull("scope.heat.item()") == [snapshot.step] * 2
    ranks.interrupt()
    run.exception(60)
    build = "heat = torch.zeros(1, requires_grad=True); sgd = torch.optim.SGD([heat], 1.0, 0.5); lr = {}\n"
    step = "(-heat).sum().backward(); sgd.step(); sgd.zero_grad()"
    ranks.execute("del scope\n" + build.format(1) + step)
    (snapshot := ranks.snapshot()).save(tmp_path / "saved")
    assert nbkit.load_checkpoint(tmp_path / "saved", restore_rng=False)["heat"].item() == 1
    ranks.execute(build.format(2))
    ranks.restore(snapshot)
    ranks.execute(step)
    assert ranks.pull("heat.item(), lr") == [(2.5, 1)] * 2


def test_running_the_models_cell_again_or_restarting_costs_no_step(ranks, capsys):
    build = """
class Learner:
    def __init__(self): self.model, self.count = DDP(mlp()), 0
learner = Learner(); adam = torch.optim.Adam(learner.model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)"""
    train = "one_step(learner.model, adam); schedule.step(); learner.count += 1"
    state = (
        "numbers(learner.model, adam), learner.count, adam.param_groups[0]['lr'], schedule.optimizer is adam"
    )
    ranks.execute(build)
    for again in (build, build.replace("Adam", "RMSprop"), None):
        ranks.execute(train)
        put_off(ranks)
        ranks.execute(train)
        expected = ranks.pull(state)
        ranks.execute(again) if again else ranks.restart()
        ranks.restore()
        assert ranks.pull(state) == expected
    assert "went back too: `learner.count`" in capsys.readouterr().out


def test_an_optimizer_behind_lightnings_is_rewound():
    from lightning.pytorch.core.optimizer import LightningOptimizer

    inner = torch.optim.SGD([torch.zeros(1)], 0.5)
    state = nbkit.parallel.state_of(LightningOptimizer(inner))
    saved = state.read()
    inner.param_groups[0]["lr"] = 9
    state.write(saved)
    assert inner.param_groups[0]["lr"] == 0.5


def test_the_notebooks_model_goes_on_learning_after_starting_again_and_rebuilding(fresh_kernel):
    start = "import nbkit, torch; group = nbkit.start(2, devices='cpu', start_method='forkserver')"
    build = """model = torch.nn.Linear(1, 1, bias=False); torch.nn.init.zeros_(model.weight)
sgd = torch.optim.SGD(model.parameters(), 1.0); schedule = torch.optim.lr_scheduler.StepLR(sgd, 99)"""
    train = "%ranks (-model(torch.ones(1))).sum().backward(); sgd.step(); sgd.zero_grad(); schedule.step()"

    def check(weight):
        fresh_kernel.run(f"assert (got := group.pull('model.weight.item()')) == [{weight}] * 2, got")

    for cell in (start, build, train, train, start, "group.restore()", train, "good = group.snapshot()"):
        fresh_kernel.run(cell)
    check(3)
    for _ in range(2):
        for cell in (build, train):
            fresh_kernel.run(cell)
        check(1)
        for cell in ("group.restore(good)", "group.restore(good)", train):
            fresh_kernel.run(cell)
        check(4)


def test_a_determinism_check_does_not_record_the_snapshots_taken_during_it():
    seen = []
    for every in (0, None):
        with nbkit.start(2, name="checked", snapshot_every=every, **OPTIONS) as group:
            group.execute(f"""{SET_UP}
def train():
    model = DDP(mlp())
    adam = torch.optim.Adam(model.parameters())
    for _ in range(6): one_step(model, adam)
report = nbkit.check_determinism(train)
""")
            assert group.pull("report.ok") == [True, True]
            assert bool(group.snapshots) == (every == 0)
            seen.append(group.pull("report.operations"))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("earlier", ["pass", "unused = torch.optim.SGD(mlp().parameters(), 0.1)"])
def test_weights_that_are_updated_by_hand_survive_a_death(ranks, earlier):
    ranks.execute(earlier)
    ranks.execute("""
weight = torch.zeros(3, requires_grad=True)
(weight - 1).square().sum().backward()
with torch.no_grad(): weight -= 0.25 * weight.grad""")
    eventually(lambda: ranks.snapshots)
    kill(ranks, 1)
    ranks.recover()
    assert ranks.pull("weight.tolist()") == [[0.5] * 3] * 2


@pytest.mark.parametrize("items", ["range(7)", "nbkit.distributed.data_loader(range(14))"])
def test_updates_by_hand_are_numbered_by_their_backward_passes(ranks, items):
    ranks.restart()  # so that no other test's optimizer is left
    ranks.execute(f"""
import nbkit, time, torch
weight, items = torch.zeros(1, requires_grad=True), {items}
def train():
    while True:
        for _ in items:
            (-weight).sum().backward()
            weight.data -= weight.grad; weight.grad = None; time.sleep(0.002)""")
    ranks.submit(lambda: __import__("__main__").train())
    ranks.pause(step=20)
    step = ranks.snapshot().step
    assert step >= 20
    assert ranks.pull("weight.item()") == [step] * 2
    ranks.resume()
    ranks.pause(step=step + 10)
    assert ranks.snapshot().step > step
    ranks.interrupt()
    ranks.restore(step=step)
    assert ranks.pull("weight.item()") == [step] * 2
    assert ranks.snapshot().step == step


def test_a_rewind_chooses_its_snapshot_once_the_run_has_paused(ranks, monkeypatch, capsys):
    ranks.execute("""
model = DDP(mlp()); optimizer = torch.optim.Adam(model.parameters())
def train():
    while True: one_step(model, optimizer)
one_step(model, optimizer)""")
    ranks.snapshot("early")
    ranks.snapshot("late")
    ranks.submit(lambda: __import__("__main__").train())
    pause = ranks._pause

    def lose_one_meanwhile(**options):
        del ranks.snapshots["late"]
        pause(**options)

    monkeypatch.setattr(ranks, "_pause", lose_one_meanwhile)
    ranks.restore(step=1)
    assert "back at step 1, from the snapshot 'early'" in capsys.readouterr().out
    ranks.interrupt()


def test_a_rewind_puts_back_buffers_that_are_not_persistent(ranks):
    ranks.execute("""
model = DDP(mlp()); optimizer = torch.optim.Adam(model.parameters())
model.module.register_buffer("running", torch.ones(2), persistent=False)
def train():
    while True: one_step(model, optimizer)""")
    ranks.submit(lambda: __import__("__main__").train())
    with ranks.paused():
        good = ranks.snapshot()
    with ranks.paused(keep=True):
        ranks.execute("model.module.running.fill_(float('nan'));")
    with ranks.paused():
        ranks.restore(good)
        assert ranks.pull("model.module.running.tolist()") == [[1, 1]] * 2


def test_ranks_that_had_different_names_from_the_notebook_each_get_the_rest_after_a_restore(
    ranks, monkeypatch
):
    monkeypatch.setattr(__import__("__main__"), "seen_by_one", 7, raising=False)
    ranks.execute("seen_by_one;", ranks=0)
    ranks.restore(ranks.snapshot())
    assert ranks.pull("seen_by_one") == [7, 7]
