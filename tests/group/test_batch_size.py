import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.display.muting import is_muted
from nbkit.errors import RankDiedError, RankError
from nbkit.monitor.memory.batch_sizes import trial
from nbkit.monitor.memory.batch_sizes.search import Search
from tests.display.capture import Capture, using

MIB = 2**20
SET_UP = """
import random, numpy as np, nbkit, torch
from torch import nn

class Greedy(nn.Module):
    def forward(self, x):
        def allocate(_=None):
            torch.empty(2**50 if rank == 1 and len(x) > 5 else 1)
        x.register_hook(allocate) if PHASE == "backward" else allocate()
        return x

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), Greedy(), nn.Dropout(), nn.Linear(4, 4))
model = nn.parallel.DistributedDataParallel(model) if KIND == "ddp" else nbkit.wrap_fsdp(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)

def train(size):
    optimizer.zero_grad()
    model(torch.randn(size, 4) * random.random() * np.random.rand()).square().mean().backward()
    optimizer.step()

train(2)
"""


@pytest.fixture(scope="module")
def searcher():
    """Its own, since a snapshot takes all that other tests have left, and one of its ranks is killed."""
    with nbkit.start(
        2, devices="cpu", name="searcher", start_method="forkserver", snapshot_every=0.01
    ) as group:
        yield group


@pytest.fixture(autouse=True)
def shown():
    with using(Capture()) as sink:
        yield lambda: sink.frames[-1][1]


def set_up(group, kind="ddp", phase="forward"):
    group.execute(f"KIND, PHASE = {kind!r}, {phase!r}\n{SET_UP}")


def step(size):
    import __main__

    __main__.train(size)


def weights_after_training_on(group):
    group.execute("train(3); train(4)")
    return torch.cat([each.flatten() for each in group.pull("model", rank=0).parameters()])


@pytest.mark.parametrize(("kind", "phase"), [("ddp", "backward"), ("fsdp", "forward"), ("fsdp", "backward")])
def test_one_rank_runs_out_in_mid_step_and_training_goes_on_bit_for_bit(searcher, shown, kind, phase):
    set_up(searcher, kind, phase)
    expected = weights_after_training_on(searcher)
    set_up(searcher, kind, phase)
    searcher.snapshot("mine")
    before = dict(searcher.snapshots)
    assert searcher.find_batch_size(step, start=2) == 5
    assert list(searcher.snapshots.items()) == list(before.items())  # nor has a timed one kept a trial
    assert torch.equal(weights_after_training_on(searcher), expected)
    assert (
        shown().finding == "The largest batch that fits on every rank is 5: 6 runs out of memory on rank 1."
    )
    assert (list(shown().measured), list(shown().failed)) == ([2, 4, 5], [8, 6])
    assert "samples/s" in shown().text()


@pytest.mark.parametrize("start", [1, 3, 40, 100])
def test_the_search_finds_every_answer(start):
    for answer in range(110):
        search = Search(start, 100)
        while size := search.next_size():
            search.note_run(size, []) if size <= answer else search.note_failure(size, [0])
        assert search.best == min(answer, 100)
        assert len(search.measured) + len(search.failed) <= 14


def test_another_error_is_raised_as_it_is_and_the_state_is_put_back(searcher, shown):
    def wrong(size):
        step(size)
        if size == 2 and dist.get_rank():
            raise ValueError("out of memory, so to speak")

    set_up(searcher)
    expected = weights_after_training_on(searcher)
    set_up(searcher)
    with pytest.raises(RankError, match="rank 1 raised ValueError: out of memory, so to speak"):
        searcher.find_batch_size(wrong)
    assert shown().finding == "The search ended early, at a batch of 2, and 1 fits."
    assert torch.equal(weights_after_training_on(searcher), expected)


def test_when_nothing_fits_the_error_is_raised(searcher):
    with pytest.raises(RankError, match=r"(?s)a batch of 1 does not fit.*allocate.*largest holders"):
        searcher.find_batch_size(lambda size: torch.empty(2**50), start=2)


def pretend_free(nbytes):
    from nbkit.runtime.headroom import host_headroom

    trial.host_headroom = (lambda: nbytes) if nbytes else host_headroom


@pytest.mark.linux("limits on memory")
def test_on_the_cpu_it_stays_within_the_free_memory(searcher, shown):
    """The host would grant each of these. A rank's share is 400 MiB, of which three quarters may be used."""
    searcher.run(pretend_free, 800 * MIB)
    try:
        size = searcher.find_batch_size(lambda size: torch.ones(size, 110 * MIB, dtype=torch.uint8).max())
    finally:
        searcher.run(pretend_free, None)
    assert size == 2
    assert shown().failed[3].startswith("nearly fills the memory")
    assert shown().failed[4].startswith("runs out of memory")
    peaks = [shown().measured[size][0].peak_bytes for size in (1, 2)]
    assert peaks[1] - peaks[0] == pytest.approx(110 * MIB, rel=0.2)
    assert (
        searcher.run(resource.getrlimit, resource.RLIMIT_DATA)
        == [resource.getrlimit(resource.RLIMIT_DATA)] * 2
    )
    assert searcher.run(is_muted) == [False, False]


def test_a_model_from_the_notebook_is_put_back_too(searcher, shown):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(size):
        before = model.weight.detach().clone()
        model(torch.ones(size, 2)).sum().backward()
        optimizer.step()
        return before

    assert searcher.find_batch_size(train, limit=3) == 3
    assert shown().finding == "A batch of 3, the limit, fits on every rank."
    assert torch.equal(searcher.run(train, 1)[0], model.weight)


def test_trials_leave_no_mark_on_the_metrics(searcher, tmp_path):
    searcher.execute(f"""
import nbkit
log = nbkit.MetricLogger(name="searched", log_file={str(tmp_path / "log.jsonl")!r})
def train(size):
    for _ in log.log_every(range(2)):
        log.update(size=float(size))
train(7)
""")
    searcher.find_batch_size(step, limit=2)
    searcher.execute("train(9); del log")
    for history in (searcher.metrics, nbkit.monitor.MetricHistory.read(tmp_path / "log.jsonl")):
        assert len(history) == 1
        assert history["searched"]["size"].values.tolist() == [7, 7, 9, 9]


ELSEWHERE = torch.zeros(1, requires_grad=True)


def train_elsewhere(size):
    ELSEWHERE.sum().backward()
    torch.optim.SGD([ELSEWHERE], lr=1).step()


def read_elsewhere():
    return ELSEWHERE.item()


def test_weights_that_could_not_be_put_back_are_not_trained(searcher):
    with pytest.raises(RankError, match="This SGD trains weights that no snapshot can put back"):
        searcher.find_batch_size(train_elsewhere)
    assert searcher.run(read_elsewhere) == [0, 0]


def test_bad_arguments_are_named(searcher):
    with pytest.raises(TypeError, match="step='train'"):
        searcher.find_batch_size("train")
    with pytest.raises(ValueError, match="start=0"):
        searcher.find_batch_size(step, start=0)
    with pytest.raises(ValueError, match="limit=2"):
        searcher.find_batch_size(step, start=4, limit=2)
    with pytest.raises(ValueError, match=r"limit=len\(dataset\)"):
        searcher.find_batch_size(lambda size: torch.ones(9)[:size], start=2**30)


def test_after_a_death_recover_finds_the_state_from_before(searcher):
    def deadly(size):
        step(size)
        if size == 2 and dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)

    set_up(searcher)
    expected = weights_after_training_on(searcher)
    set_up(searcher)
    with pytest.raises(RankDiedError):
        searcher.find_batch_size(deadly)
    searcher.recover()
    assert torch.equal(weights_after_training_on(searcher), expected)
