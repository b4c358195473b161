"""Named branches, marks on the curves, and sweeps."""

import math
import pickle
import threading

import pytest
import torch

from nbkit.errors import GroupError, RankDiedError, RankError
from nbkit.group.snapshot import draft
from nbkit.monitor import MetricHistory
from tests.docs import example
from tests.group.conftest import eventually, stop

SET_UP = """
import os, random, time, types, torch, torch.distributed as dist, nbkit
from torch import nn
from torch.nn.parallel import DistributedDataParallel

def set_up(kind, log_file=None):
    global model, optimizer, schedule, loader, log, config, done
    torch.manual_seed(0); random.seed(rank)
    model = nn.Sequential(nn.Linear(6, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 1))
    model = nbkit.wrap_fsdp(model, blocks=nn.Linear) if kind == "fsdp" else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loader = nbkit.distributed.data_loader(torch.randn(48, 6), 4)
    log, config, done = nbkit.MetricLogger(log_file=log_file), types.SimpleNamespace(noise=1.0), False
    config.temperature = torch.tensor(1.0)

def step(x):
    loss = (model(x + config.noise * random.random()) - 1).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step(); schedule.step()
    log.update(loss=loss)
    return loss

def epoch(lr=None, fault=None):
    if lr is not None:
        nbkit.training.set_lr(optimizer, lr)
    for number, x in enumerate(log.log_every(loader, header="train")):
        loss = step(x)
        if fault and number == 1 and rank == 1:
            exec(fault)
    return float("nan") if fault == "pass" and rank else loss

def endless(scale=1.0):
    for _ in log.log_every(iter(lambda: done, True), header="train"):
        step(scale * torch.ones(4, 6)); time.sleep(0.005)
"""


def epoch(**setting):
    return __import__("__main__").epoch(**setting)


def warmed_up(group, kind="ddp", log_file=None):
    group.metrics.clear()
    group.execute(f"{SET_UP}\nset_up({kind!r}, {log_file and str(log_file)!r}); epoch();")
    return group


@pytest.fixture
def ranks(victim):
    before = set(victim.snapshots)
    yield victim
    stop(victim)
    for name in set(victim.snapshots) - before:
        del victim.snapshots[name]


def weights(group):
    return {name: each.tolist() for name, each in group.pull("model", rank=0).state_dict().items()}


def marks(run):
    return [(mark.kind, mark.text) for mark in run.marks]


def test_a_restore_begins_a_named_branch_with_a_mark(ranks, tmp_path):
    warm = warmed_up(ranks, log_file=tmp_path / "log").snapshot("warm")
    ranks.restore(warm, name="fast")
    ranks.run(epoch, lr=30.0)
    ranks.restore(warm)
    ranks.execute("log.name = 'slow'; epoch(0.001);")
    for history in (ranks.metrics, MetricHistory.read(tmp_path / "log")):
        assert [(run.name, run.ranks, run.steps) for run in history] == [
            ("train", [0, 1], 6),
            ("fast", [0, 1], 12),
            ("slow", [0, 1], 12),
        ]
        assert history["fast"].marks == [
            (6, "restore", "group.restore('warm', name='fast')  # back to step 6")
        ]
        assert history["slow"]["loss"].values[:6].tolist() == history["train"]["loss"].values.tolist()
    ranks.execute("log.name = 'renamed'")
    assert ranks.metrics[-1].name == "renamed"
    with pytest.raises(TypeError, match=r"name=0\.1 is not a name"):
        ranks.restore(warm, name=0.1)


def test_a_logger_that_is_made_after_the_restore_gets_the_branchs_name(ranks):
    ranks.restore(warmed_up(ranks).snapshot(), name="fresh")
    for _ in range(2):
        ranks.execute("log = nbkit.MetricLogger(); epoch();")
    assert [run.name for run in ranks.metrics] == ["train", "fresh", "train (2)"]


CHANGES = [
    "nbkit.training.set_lr(optimizer, 1e-4)",
    "config.noise = 0.5",
    "scope.scale = 2.0",
    "model.module[1].p = 0.5",
    "model.module[2] = nn.ReLU()",
    "config.temperature.fill_(2);",
    "for state in optimizer.state.values(): state['exp_avg'].fill_(1e-3)",
    "model.module[0].weight.data.mul_(0.5);",
    "optimizer.param_groups[0]['betas'] = (0.8, 0.9); 1 / 0",
]
LOOKS = [
    "model.eval(); sample = model(torch.randn(4, 6))",
    "sample = 3; model(torch.randn(4, 6)).sum().backward()",
    "with torch.no_grad(): total = sum(model(x).sum() for x in loader)",
]


def test_each_visit_that_changes_the_run_is_a_mark_and_no_other(ranks, tmp_path):
    warm = warmed_up(ranks, log_file=tmp_path / "log").snapshot("warm")
    run = ranks.submit(lambda: __import__("__main__").endless())
    for code in (*LOOKS, *CHANGES):
        with ranks.paused():
            try:
                ranks.execute(code)
            except RankError:
                assert "1 / 0" in code
    with ranks.paused():
        ranks.restore(warm)
        at = ranks.pull("log._step", rank=0)
        assert ranks.metrics["train"].marks[-1].step == at  # at once, while the run is paused
        ranks.push(done=True)
    run.result(60)
    expected = [("visit", code) for code in CHANGES]
    expected += [("restore", "group.restore('warm')  # back to step 6"), ("visit", "group.push(done=True)")]
    stored = pickle.loads(pickle.dumps(ranks.metrics))
    for history in (ranks.metrics, stored, MetricHistory.read(tmp_path / "log")):
        assert (len(history), marks(history["train"])) == (1, expected)


def test_a_look_that_borrows_a_name_of_the_loop_is_no_mark(ranks):
    warmed_up(ranks)
    code = (
        "for _ in log.log_every(iter(lambda: done, True)): loss = step(torch.ones(4, 6)); time.sleep(0.005)"
    )
    run = ranks._execute(code, None, "the run", background=True)
    ranks.pause(step=10)
    ranks.execute("loss = model(torch.zeros(4, 6)).sum()")
    ranks.push(done=True)
    ranks.resume()
    run.result(60)
    assert marks(ranks.metrics["train"]) == [("visit", "group.push(done=True)")]


def test_a_rewind_with_a_name_branches_the_running_loop(ranks, tmp_path):
    warm = warmed_up(ranks, log_file=tmp_path / "log").snapshot("warm")
    run = ranks.submit(lambda: __import__("__main__").endless())
    ranks.restore(warm, name="second try")
    with ranks.paused():
        ranks.push(done=True)
    run.result(60)
    for history in (ranks.metrics, MetricHistory.read(tmp_path / "log")):
        assert [(each.name, each.ranks) for each in history] == [("train", [0, 1]), ("second try", [0, 1])]
        assert history[1].steps > history[0].steps


@pytest.mark.parametrize(("victim", "kind"), [(2, "fsdp"), (4, "ddp")], indirect=["victim"])
def test_each_trial_equals_the_same_run_made_alone(ranks, kind, tmp_path):
    rates = [0.3, 0.001, 0.03, 0.01]
    sweep = warmed_up(ranks, kind, tmp_path / "log").sweep(epoch, {"lr": rates}, rounds=3)
    held, ranking = weights(ranks), sorted(sweep.trials, key=lambda each: (-each.rounds, each.score))
    assert ([each.rounds for each in ranking], sweep.best) == ([3, 2, 1, 1], ranking[0])
    for history in (ranks.metrics, MetricHistory.read(tmp_path / "log")):
        per_epoch = history["train"].steps
        steps = {each.name: per_epoch * (1 + each.rounds) for each in sweep.trials}
        assert {run.name: run.steps for run in history} == {"train": per_epoch} | steps
    for trial in sweep.trials:
        ranks.restore(trial.snapshot)
        swept = weights(ranks)
        warmed_up(ranks, kind)
        losses = [ranks.run(epoch, **trial.settings) for _ in range(trial.rounds)][-1]
        assert swept == weights(ranks)
        assert trial.score == pytest.approx(sum(map(float, losses)) / ranks.size, abs=1e-12)
        assert (swept == held) == (trial is sweep.best)


def on_ranks(name):
    return lambda **setting: getattr(__import__("__main__"), name)(**setting)


def test_a_logger_for_each_epoch_draws_one_curve_over_a_trials_rounds(ranks, tmp_path):
    warmed_up(ranks).metrics.clear()
    ranks.execute(f"""
def detr(lr):
    own, held_out = (nbkit.MetricLogger(log_file={str(tmp_path / "log")!r}) for _ in range(2))
    for _ in own.log_every(range(3), header="Epoch: [0]"):
        own.update(loss=lr)
    for _ in held_out.log_every(range(2), header="Test:"):
        held_out.update(loss=lr)
    return lr
""")
    ranks.sweep(on_ranks("detr"), {"lr": [1, 2, 3]}, rounds=3)
    for history in (ranks.metrics, MetricHistory.read(tmp_path / "log")):
        trials = {run.name: run.steps for run in history if run.name.startswith("lr")}
        assert trials == {"lr=1": 9, "lr=2": 6, "lr=3": 3}
    assert ranks.metrics["Test"]["loss"][0].tolist() == [3, 6, 9]


def test_a_sweep_says_what_its_snapshots_cannot_hold(ranks):
    warmed_up(ranks).execute("""
import copy
def train(lr, own=False):
    net = copy.deepcopy(model.module) if own else model
    sgd = torch.optim.SGD(net.parameters(), lr)
    net(torch.ones(6)).sum().backward(); sgd.step()
    return lr
""")
    usual = str(ranks.sweep(on_ranks("train"), {"lr": [1, 2]}))
    assert "ranks hold the best" in usual
    assert "No variable" not in usual
    assert "`batches`" not in usual
    ranks.execute("batches = (x for x in range(9))")
    odd = str(ranks.sweep(on_ranks("train"), {"lr": [1, 2], "own": [True]}, rounds=2))
    ranks.execute("del batches")
    assert "its model was not kept" in odd
    assert "each round begins it again" in odd
    assert "Not put back between trials: `batches`" in odd


def test_a_trial_that_fails_costs_only_itself(ranks):
    faults = ["{}['<typo>']", "pass", "torch.empty(1 << 46)", "os.kill(os.getpid(), 9)", "dist.barrier()"]
    settings = [{"lr": 0.02}, *({"lr": 0.02, "fault": each} for each in faults), {"lr": 0.02}, {"lr": 9.0}]
    sweep = warmed_up(ranks).sweep(epoch, settings)
    first, *failed, again, worst = sweep.trials
    assert first.score == again.score < worst.score
    assert [(each.score, each.snapshot, bool(each.error)) for each in failed] == [(None, None, True)] * 5
    assert isinstance(failed[3].error, RankDiedError)
    assert "nan" in str(failed[1].error)
    assert "&lt;typo&gt;" in sweep.html()
    assert "<typo>" not in sweep.html()
    held = weights(ranks)
    for go_back in (lambda: ranks.restore(first.snapshot), ranks.restore, ranks.recover):
        ranks.run(epoch)
        go_back()
        assert weights(ranks) == held
    assert ranks.run(lambda sweep: sweep.best.settings, sweep) == [{"lr": 0.02}] * 2


def test_without_any_score_the_ranks_are_back_at_the_start(ranks):
    before = weights(warmed_up(ranks))
    sweep = ranks.sweep(lambda lr: [epoch(lr=lr), "text"], {"lr": [0.1, 0.2]}, mode="max")
    assert (sweep.best, weights(ranks)) == (None, before)
    assert "a score is one finite number" in sweep.text()


def test_a_grid_has_every_combination_and_rank_0_alone_may_score(ranks):
    def score(a, b):
        return a * b if torch.distributed.get_rank() == 0 else None

    sweep = ranks.sweep(score, {"a": range(1, 3), "b": torch.tensor([0.5, -3.0])}, mode="max")
    assert [(each.name, each.score) for each in sweep.trials] == [
        ("a=1, b=0.5", 0.5),
        ("a=1, b=-3", -3),
        ("a=2, b=0.5", 1),
        ("a=2, b=-3", -6),
    ]
    assert sweep.best is sweep.trials[2]


def test_stop_keeps_what_has_finished(ranks, tmp_path):
    waits = f"open({str(tmp_path / 'go')!r}, 'w').close(); time.sleep(60)"
    stopper = threading.Thread(target=lambda: (eventually((tmp_path / "go").exists), ranks.interrupt()))
    stopper.start()
    sweep = warmed_up(ranks).sweep(epoch, [{"lr": 0.01}, {"lr": 9.0}, {"fault": waits}, {"lr": 0.02}])
    stopper.join()
    assert [each.rounds for each in sweep.trials] == [1, 1, 0, 0]
    held = weights(ranks)
    ranks.restore(sweep.trials[0].snapshot)
    assert weights(ranks) == held
    assert "was stopped" in sweep.text()
    assert sweep.text().count("not run") == 1
    assert any(name.endswith("(stopped)") for name in ranks.snapshots)


@pytest.mark.parametrize("free", [0, 12 << 20])
def test_when_memory_is_short_the_worst_snapshots_go_and_the_result_is_the_same(ranks, free):
    def trial(lr):
        __import__("__main__").ballast = torch.full((1 << 19,), lr + torch.distributed.get_rank())
        return epoch(lr=lr)

    rates, start = {"lr": [0.3, 0.001, 0.03, 0.01, 0.1, 1.0]}, warmed_up(ranks).snapshot()
    roomy = ranks.sweep(trial, rates, start=start, rounds=2)
    held = weights(ranks)
    ranks.run(setattr, draft, "host_headroom", lambda: free)
    try:
        short = ranks.sweep(trial, rates, start=start, rounds=2)
    finally:
        ranks.run(setattr, draft, "host_headroom", draft.host_headroom)
    assert [each.score for each in short.trials] == [each.score for each in roomy.trials]
    assert weights(ranks) == held
    dropped = [each.name for each in short.trials if each.snapshot is None]
    assert dropped
    assert (short.best.name in dropped) == (not free)
    assert all(name in " ".join(short.text().partition("were dropped")[2].split()) for name in dropped)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("train", {"lr": [1]}), {}, "not a function"),
        ((epoch, {"lr": 0.1}), {}, "'lr' is 0.1, not a list"),
        ((epoch, {"name": "adam"}), {}, "not a list"),
        ((epoch, [0.1, 0.2]), {}, "0.1 is not a dict"),
        ((epoch, {"lr": []}), {}, "no settings"),
        ((epoch, dict.fromkeys("abcdef", range(1000))), {}, "over 10,000 trials"),
        ((epoch, [{}]), {"mode": "best"}, "'best' is not known"),
        ((epoch, [{}]), {"rounds": 0}, "rounds=0"),
        ((epoch, [{}]), {"start": "none"}, "no snapshot called 'none'"),
    ],
)
def test_bad_arguments_change_nothing(ranks, arguments, options, words):
    before = list(ranks.snapshots)
    with pytest.raises((TypeError, ValueError, KeyError), match=words):
        ranks.sweep(*arguments, **options)
    assert list(ranks.snapshots) == before


def test_a_sweep_leaves_a_background_run_alone(ranks):
    run = warmed_up(ranks).submit(lambda: __import__("__main__").endless())
    with pytest.raises(GroupError, match="background run is under way"):
        ranks.sweep(epoch, [{}])
    assert not run.done()


def test_optuna_drives_named_restores(ranks):
    names = {"group": warmed_up(ranks), "train": lambda lr: epoch(lr=lr)}
    exec(example("reference/experiments.md", "import optuna"), names)
    study = names["study"]
    best = ranks.metrics[f"trial {study.best_trial.number}"]
    assert math.isclose(best["loss"].values[-1], study.best_value, rel_tol=1e-6)
    assert len(ranks.metrics) == 5


def test_a_cell_shows_one_view_and_stop_ends_it_with_the_sweep_assigned(kernel):
    kernel.run(f"%%ranks\n{SET_UP}\nset_up('ddp')")
    cell = kernel.run("sweep = group.sweep(lambda lr: epoch(lr), {'lr': [0.01, 9.0]})")
    (view,) = cell.displays
    assert "The ranks hold the best trial, lr=0.01." in view["text/plain"]
    assert "<svg" in view["text/html"]
    cell = kernel.send("sweep = group.sweep(lambda n: print('at', n) or time.sleep(n) or n, {'n': [0, 60]})")
    kernel.until(lambda: "at 60" in cell.stdout)
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    assert "the sweep was stopped" in cell.stderr
    kernel.run("assert sweep.best.score == 0\nfor name in list(group.snapshots): del group.snapshots[name]")
