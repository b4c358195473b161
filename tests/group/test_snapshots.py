"""Rule 8: what a snapshot keeps, what it says of the rest, and that it is whole or not there."""

import os
import signal
import sys

import psutil
import pytest
import torch

import nbkit
from nbkit.errors import GroupError, RankDiedError
from tests.group.conftest import eventually

SET_UP = """
import random, numpy as np, torch, nbkit
from tests.group import training
model = torch.nn.parallel.DistributedDataParallel(training.make_model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
ema, logger = nbkit.EMA(model), nbkit.MetricLogger()
loader = nbkit.distributed.data_loader(torch.randn(40, 6), 2)
seen = 0

def train(steps, die_at=None):
    global seen
    while seen < steps:
        for x in logger.log_every(loader):
            if seen == die_at:
                training.fail("hard exit")
            loss = model(x + torch.randn(6) + random.random() + np.random.rand()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad(); schedule.step(); ema.update()
            logger.update(loss=loss)
            seen += 1
            if seen == steps:
                return

def state():
    tensors = [*model.parameters(), *ema.state_dict()["averages"].popitem()[1].values()]
    numbers = [scaler.get_scale(), schedule.get_last_lr(), loader.state_dict(), logger.loss.global_avg]
    return [each.tolist() for each in tensors], numbers
"""


@pytest.fixture
def ranks(victim):
    yield victim
    for name in victim.snapshots:
        del victim.snapshots[name]


@pytest.fixture
def notebook(monkeypatch):
    return lambda **values: [monkeypatch.setitem(vars(sys.modules["__main__"]), *v) for v in values.items()]


def kill(group, rank=1):
    os.kill(group.pids[rank], signal.SIGKILL)
    eventually(lambda: not group.alive)


def test_all_that_trains_together_goes_back_together_and_the_curves_branch(ranks):
    ranks.restart()
    ranks.metrics.clear()
    ranks.execute(SET_UP + "train(3)")
    good = ranks.snapshot()
    ranks.execute("train(14); later = 1")
    expected = ranks.pull("state()")
    ranks.restore(good)
    ranks.execute("optimizer.param_groups[0]['lr'] = 1.0; train(14)")
    assert ranks.pull("state()") != expected
    ranks.restore(good.name)
    assert ranks.pull("'later' in globals()") == [False, False]
    ranks.execute("train(14)")
    assert ranks.pull("state()") == expected
    assert [run.steps for run in ranks.metrics] == [14, 14, 14]
    assert (good.name, good.step, good.skipped) == (next(iter(ranks.snapshots)), 3, {})
    assert good.name in repr(ranks.snapshots)


def test_what_cannot_be_kept_is_listed_said_once_and_left_alone(ranks, capsys, tmp_path):
    ranks.restart()
    ranks.execute(
        f"log = open({str(tmp_path / 'log')!r}, 'w'); stream = (n for n in range(9))\n"
        "box = {'weights': [1], 'file': open(log.name)}"
    )
    snapshot = ranks.snapshot()
    assert set(snapshot.skipped) == {"log", "stream", "box['file']"}
    assert "`stream`" in capsys.readouterr().err
    ranks.snapshot()
    assert not capsys.readouterr().err
    ranks.execute("box['weights'].append(next(stream)); box['file'].close()")
    ranks.restore(snapshot)
    assert ranks.pull("box['weights'], box['file'].closed, next(stream)", rank=0) == ([1], True, 1)
    kill(ranks)
    ranks.recover()
    assert ranks.pull("box['weights'], 'log' in globals()", rank=1) == ([1], False)
    with pytest.raises(nbkit.errors.RankError, match="snapshot"):
        ranks.execute("box['file'].write('lost')")


@pytest.mark.linux("memory files")
def test_the_notebooks_data_is_not_copied_and_its_edits_still_arrive(ranks, notebook):
    ranks.restart()
    notebook(data=torch.ones(1 << 22), rate=1, net=torch.nn.Linear(2, 1, bias=False))
    start = sys.modules["__main__"].net.weight.detach().clone()
    ranks.execute("view = data[:3]; net.weight.data += rate")
    snapshot = ranks.snapshot()
    assert snapshot.nbytes < 1 << 20
    ranks.execute("net.weight.data += 100; data[0] = 7")
    assert ranks.snapshot().nbytes > 1 << 24
    notebook(rate=2)
    for go_back in (lambda: ranks.restore(snapshot), lambda: (ranks.restart(), ranks.restore(snapshot))):
        go_back()
        for rate, first, weight in ranks.pull("rate, view[0].item(), net.weight.detach()"):
            assert (rate, first) == (2, 1)
            assert torch.equal(weight, start + 1)


def test_a_lazy_layer_goes_back_to_having_no_weights(ranks):
    ranks.restart()
    ranks.execute("import torch; nn = torch.nn; lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())")
    assert not ranks.snapshot().skipped
    first = ranks.pull("lazy(torch.rand(4, 3)).tolist(), list(lazy.state_dict())")
    ranks.restore()
    assert ranks.pull("lazy(torch.rand(4, 3)).tolist(), list(lazy.state_dict())") == first


def test_one_that_would_not_fit_is_refused_and_the_last_stays(ranks):
    ranks.execute("n = 1")
    ranks.snapshot("small")
    ranks.push(n=2, pieces=psutil.virtual_memory().total >> 30)
    ranks.execute("import torch; huge = [torch.empty(1 << 28) for _ in range(pieces)]  # never touched")
    with pytest.raises(GroupError, match=r"No snapshot was taken. It needs .* is free.* still 'small'"):
        ranks.snapshot("small")
    ranks.restore()
    assert ranks.pull("n, 'huge' in globals()") == [(1, False)] * 2


def test_a_death_in_the_middle_leaves_the_one_before(ranks):
    ranks.execute("n = 1")
    ranks.snapshot("only")
    ranks.execute("from tests.group import training; n = 2; mine = training.FailsWhenPickled('segfault')")
    with pytest.raises(RankDiedError, match=r"group\.recover\(\) .* 'only'"):
        ranks.snapshot("only")
    ranks.recover()
    assert ranks.pull("n") == [1, 1]


def test_an_object_that_cannot_be_rebuilt_is_named_and_costs_no_other(ranks, capsys):
    ranks.execute("from tests.group import training; n = 1; mine = training.FailsWhenLoaded('raise')")
    ranks.snapshot()
    ranks.execute("n = 2")
    ranks.restore()
    assert "make them again: a FailsWhenLoaded (ValueError('planted'))" in capsys.readouterr().out
    assert ranks.pull("n") == [1, 1]
    ranks.execute("del mine")


def test_a_restore_that_one_rank_does_not_finish_happens_on_none(ranks):
    ranks.execute("from tests.group import training; n = 1; mine = training.FailsWhenLoaded('hard exit')")
    ranks.snapshot()
    ranks.execute("n = 2")
    with pytest.raises(RankDiedError):
        ranks.restore()
    assert ranks.pull("n", rank=0) == 2


def test_bad_requests_change_nothing(ranks):
    for call in (ranks.restore, ranks.recover):
        with pytest.raises(GroupError, match="There is no snapshot"):
            call()
    pids, old = ranks.pids, ranks.snapshot("a")
    ranks.snapshot("a")
    for wrong, error in [(old, GroupError), ("b", KeyError), (3, TypeError)]:
        with pytest.raises(error, match=r"'a'|3 is not"):
            ranks.restore(wrong)
    with pytest.raises(GroupError, match=r"no snapshot at or before step -1"):
        ranks.restore(step=-1)
    with pytest.raises(ValueError, match="snapshot_every=-1"):
        nbkit.start(2, name="never", snapshot_every=-1)
    assert ranks.pids == pids


def test_timed_snapshots_lose_no_step_and_outlast_a_restart(capsys):
    with nbkit.start(2, devices="cpu", name="timed", start_method="forkserver", snapshot_every=0) as ranks:
        ranks.execute(SET_UP)
        ranks.snapshot("start")
        ranks.execute("train(14)")
        expected = ranks.pull("state()")
        ranks.restore("start")
        with pytest.raises(RankDiedError, match="'timed', of step 12"):
            ranks.execute("train(14, die_at=12)")
        ranks.recover()
        assert "back at step 12" in capsys.readouterr().out
        ranks.execute("train(14)")
        assert ranks.pull("state()") == expected
        assert [name for name in ranks.snapshots if "at step" not in name] == ["start", "timed"]
        assert not capsys.readouterr().err

        ranks.snapshot("end")
        ranks.restore("start")
        kill(ranks)
        ranks.recover()
        assert ranks.pull("seen") == [0, 0]  # and not the future that was given up

        ranks.restore("end")
        ranks.execute("pass")
        ranks.restart()
        ranks.execute("pass")
        ranks.restore("timed at step 14")
        assert ranks.pull("state()") == expected


VALIDATED = """
import os, torch, nbkit
torch.manual_seed(0)
model = nbkit.wrap_fsdp(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)))
optimizer, ema, epoch = torch.optim.SGD(model.parameters(), lr=0.1), nbkit.EMA(model), 0
loader, held_out = (nbkit.distributed.data_loader(torch.randn(12, 2), 2, shuffle=s) for s in (True, False))

def validate(die):
    with ema.applied(), torch.no_grad():
        for number, x in enumerate(held_out):
            model(x)
            if die and number == 2:
                os._exit(1)

def train(die):
    global epoch
    while epoch < 2:
        for x in loader:
            model(x).square().mean().backward()
            optimizer.step(); optimizer.zero_grad(); ema.update()
        validate(die)
        epoch += 1
"""


def test_deaths_in_validation_cost_no_weights_and_add_no_epoch():
    state = "model(torch.ones(2)).tolist(), ema.updates"
    options = {"devices": "cpu", "start_method": "forkserver", "snapshot_every": 0}
    with nbkit.start(2, name="validated", **options) as group:

        def die_in(code):
            with pytest.raises(RankDiedError):
                group.execute(code)
            group.recover()

        group.execute(VALIDATED + "train(False)")
        expected = group.pull(state)
        die_in("validate(True)")
        assert group.pull(state) == expected
        group.execute(VALIDATED)
        die_in("train(True)")
        die_in("train(True)")
        group.execute("train(False)")
        assert group.pull(state) == expected


def test_no_timed_snapshot_splits_the_batches_of_a_first_step():
    options = {"devices": "cpu", "start_method": "forkserver", "snapshot_every": 0}
    with nbkit.start(2, name="accumulating", **options) as group:
        group.execute(SET_UP)
        with pytest.raises(RankDiedError):
            group.execute(
                "for i, x in enumerate(loader):\n"
                "    model(x).sum().backward()\n"
                "    if i == 2: training.fail('hard exit')"
            )
        group.recover()
        assert group.pull("loader.state_dict()['samples']") == [0, 0]


def test_a_writable_memory_map_is_named_as_not_rewound(ranks, tmp_path):
    ranks.execute(f"import numpy; scores = numpy.memmap('{tmp_path}/%d' % rank, mode='w+', shape=4)")
    assert "not rewound" in ranks.snapshot().skipped["scores"]
    ranks.execute("del scores")
