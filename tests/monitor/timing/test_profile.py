"""Each cause is planted so that it takes most of the time, also on a busy machine."""

import gzip
import inspect
import json
import pickle
import re
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import nbkit
from nbkit._torch.kineto import Event, Kineto
from nbkit.distributed import rendezvous
from nbkit.monitor import Profile, profile
from nbkit.monitor.timing.profiling import recorder, sampler
from nbkit.monitor.timing.profiling.rank_timeline import build_timeline
from nbkit.monitor.timing.profiling.recorder import RankRecording
from nbkit.monitor.timing.profiling.sampler import StackSample


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_profile.py, line {first + next(i for i, line in enumerate(lines) if '# here' in line)}"


def factorise():
    matrix, until = torch.rand(300, 300), time.monotonic() + 0.25
    while time.monotonic() < until:
        torch.linalg.svd(matrix)  # here


def nap():
    time.sleep(0.25)  # here


class Slow(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(self.seconds)  # here
        return torch.ones(8)


def train(kind="ddp", slow=(), delay=None, loading=0.0):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model = DistributedDataParallel(model) if kind == "ddp" else nbkit.wrap_fsdp(model)
    optimizer, is_slow = torch.optim.SGD(model.parameters(), lr=0.1), dist.get_rank() in slow
    for _ in range(2):
        model(torch.ones(1, 8)).sum().backward()
        optimizer.step()
    with profile() as result:
        for batch in DataLoader(Slow(loading * is_slow)):
            if is_slow and delay:
                delay()
            model(batch).sum().backward()
            optimizer.step()
    return result


@pytest.mark.parametrize(
    ("kind", "slow", "delay", "name"),
    [
        ("ddp", 1, factorise, "linalg_svd"),
        ("fsdp", 0, factorise, "linalg_svd"),
        ("ddp", 0, nap, "Python code"),
    ],
)
def test_a_slow_rank_is_named_with_its_operation_and_line(group, kind, slow, delay, name):
    result, same = group.run(train, kind, [slow], delay)
    cause = re.escape(f"{name} ({line_of(delay)})")
    assert re.fullmatch(
        rf"rank {1 - slow} waits \d+% of the time for rank {slow}, which spends it in {cause}\.",
        result.finding,
    )
    assert same.text() == result.text()
    assert result.ranks[1 - slow].waiting > 0.5 > result.ranks[slow].waiting / result.seconds
    for times in result.ranks:
        assert sum(times[1:]) == pytest.approx(result.seconds)


def test_a_slow_loader_on_one_rank_is_named(group):
    result = group.run(train, "ddp", [1], loading=0.25)[0]
    assert result.finding.endswith(
        f"for rank 1, which spends it in the data loader ({line_of(Slow.__getitem__)})."
    )
    assert result.ranks[1].data > 0.95 > result.ranks[0].data


def test_a_slow_loader_on_all_ranks_accuses_no_rank(group):
    result = group.run(train, "ddp", [0, 1], loading=0.3)[0]
    place = line_of(Slow.__getitem__)
    assert re.fullmatch(rf"ranks 0, 1 wait \d+% of the time for data \({place}\)\.", result.finding)


def test_ranks_that_are_equally_slow_are_accused_of_nothing(group):
    result = group.run(train, "ddp", [0, 1], lambda: time.sleep(0.4))[0]
    assert result.finding.startswith("No rank is held up")
    assert "e5534b;font-weight" not in result.html()


def in_pairs():
    rank = dist.get_rank()
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    with profile() as result:
        for _ in range(3):
            time.sleep(0.4 * (rank == 3))
            dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()
    dist.destroy_process_group(pair)
    return result


def test_only_the_members_of_a_slow_ranks_subgroup_wait_for_it(group4):
    assert re.match(r"rank 2 waits \d+% of the time for rank 3,", group4.run(in_pairs)[0].finding)


def send_late():
    with profile() as result:
        for _ in range(3):
            if dist.get_rank():
                dist.recv(torch.ones(1), 0)
            else:
                nap()
                dist.send(torch.ones(1), 1)
    return result


def test_waiting_for_a_transfer_is_seen(group):
    assert re.match(r"rank 1 waits \d+% of the time for rank 0,", group.run(send_late)[0].finding)


def late_beyond_a_stretch(how):
    """Recording stops on the last rank while the others already wait for it."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2] if how == "in pairs" else None
    first_s = 0.6 if rank == last else 1000
    with mock.patch.multiple(recorder, FIRST_S=first_s, MOST_STRETCHES=0), profile() as result:
        for _ in range(100 * (rank == last)):
            time.sleep(0.012)
        if how != "transfer":
            dist.all_reduce(torch.ones(1), group=pair)
        elif rank:
            dist.send(torch.ones(1), 0)
        else:
            dist.recv(torch.ones(1), 1)
    dist.barrier()
    if pair:
        dist.destroy_process_group(pair)
    return result


@pytest.mark.parametrize(
    ("ranks", "how", "who", "slow"),
    [
        ("group", "together", "rank 0 waits", 1),
        ("group", "transfer", "rank 0 waits", 1),
        ("group4", "together", "ranks 0-2 wait", 3),
        ("group4", "in pairs", "rank 2 waits", 3),
    ],
)
def test_a_rank_that_joins_after_its_recording_stopped_was_waited_for(request, ranks, how, who, slow):
    result = request.getfixturevalue(ranks).run(late_beyond_a_stretch, how)[0]
    assert re.match(rf"{who} \d+% of the time for rank {slow},", result.finding)
    assert "Sampled" in result.text()


def on_rank_zero_only():
    patience, rendezvous.PATIENCE_S = rendezvous.PATIENCE_S, 0.1
    total, text = torch.ones(1), ""
    try:
        if dist.get_rank() == 0:
            with profile() as result:
                dist.all_reduce(total)
            text = result.text()
        else:
            dist.all_reduce(total)
    finally:
        rendezvous.PATIENCE_S = patience
    return total.item(), text


def test_one_rank_alone_makes_no_collective_and_says_what_is_missing(group):
    (total, text), (theirs, _) = group.run(on_rank_zero_only)
    assert total == theirs == 2
    assert "There is no timeline of rank 1" in text


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_one_trace_holds_all_ranks_on_one_clock(group, tmp_path, name):
    group.run(send_late)[0].export(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    events = json.loads(gzip.decompress(data) if name.endswith("gz") else data)["traceEvents"]
    assert {e["args"]["name"][:6] for e in events if e["name"] == "process_name"} == {"rank 0", "rank 1"}

    def named(name, rank):
        return [e for e in events if (e["name"], e["pid"]) == (name, rank)]

    sends, receives = named("gloo:send", 0), named("gloo:recv", 1)
    assert len(sends) == len(receives) == 3
    assert named("waiting for rank 0", 1)
    # A transfer begins with its c10d call. gloo's own event opens later, when the bytes may have arrived.
    for calls, peers in (named("c10d::send", 0), receives), (named("c10d::recv_", 1), sends):
        for call, peer in zip(calls, peers, strict=True):
            assert call["ts"] <= peer["ts"] + peer["dur"]


@pytest.mark.parametrize("steps", [True, False])
def test_a_long_block_is_sampled_and_says_so(sink, monkeypatch, tmp_path, steps):
    monkeypatch.setattr(recorder, "FIRST_S", 0.1)
    monkeypatch.setattr(recorder, "LATER_S", 0.02)
    weight = torch.ones(2, requires_grad=True)
    optimizer, count = torch.optim.SGD([weight], lr=0.1), 0
    with profile() as result:
        while count < 400:
            count += 1
            time.sleep(0.002)
            weight.cos()
            if steps:
                optimizer.step()
    result.export(tmp_path / "trace.json")
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert 0 < names.count("aten::cos") < count / 2
    assert names.count("recorded") > 2
    assert "Sampled" in result.text()
    assert sum(result.ranks[0][1:]) == pytest.approx(result.seconds)


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def uneven_run(fault, most_samples):
    """The profile of a run that is held up now and then after the profiler's stretch, and for how long."""
    model = DistributedDataParallel(nn.Linear(8, 8))
    optimizer, by_hand = torch.optim.SGD(model.parameters(), lr=0.1), [0.0]

    def now_and_then(step, name, delay):
        if fault == name and step % 10 == 9 and step > 10:
            began = time.monotonic()
            delay()
            by_hand[0] += time.monotonic() - began

    class Shards(Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, step):
            now_and_then(step, "data", nap)
            return torch.ones(8)

    with (
        mock.patch.multiple(recorder, FIRST_S=0.02, MOST_STRETCHES=0),
        mock.patch.object(sampler, "MOST_SAMPLES", most_samples),
        profile() as result,
    ):
        for step, batch in enumerate(DataLoader(Shards())):
            now_and_then(step, "idle", lambda: spin(0.25))
            now_and_then(step, "compute", factorise)
            if dist.get_rank() == 1:
                now_and_then(step, "waiting", nap)
            model(batch).sum().backward()
            optimizer.step()
            time.sleep(0.002)
    return result, by_hand[0]


@pytest.mark.parametrize(
    ("fault", "most_samples"),
    [
        ("data", 20_000),
        ("data", 200),
        ("idle", 20_000),
        ("compute", 20_000),
        ("waiting", 20_000),
        ("waiting", 200),
    ],
)
def test_what_happens_between_the_stretches_is_measured(group, fault, most_samples):
    result, by_hand = group.run(uneven_run, fault, most_samples)[1]
    seconds = getattr(result.ranks[0 if fault == "waiting" else 1], fault)
    rest = result.seconds - by_hand
    assert 0.75 * by_hand < seconds < 1.1 * by_hand + (0.2 if fault == "data" else 1) * rest
    assert len(result._timelines[0].samples.times) < most_samples + 1000
    if fault == "waiting":
        assert result.finding.endswith(f"for rank 1, which spends it in Python code ({line_of(nap)}).")


def test_a_stall_in_a_stretch_does_not_stand_for_the_gap_before_it(sink, monkeypatch):
    monkeypatch.setattr(recorder, "FIRST_S", 0.1)
    monkeypatch.setattr(recorder, "LATER_S", 0.01)
    optimizer, by_hand = torch.optim.SGD([torch.ones(2, requires_grad=True)], lr=0.1), 0.0
    with profile() as result:
        began, switches = time.monotonic(), result._recording.gen.gi_frame.f_locals["recorder"]._edges
        while not by_hand or time.monotonic() < began + 1.5:
            time.sleep(0.005)
            if time.monotonic() > began + 0.7 and len(switches) % 2 and not by_hand:
                stalled = time.monotonic()
                list(DataLoader(Slow(0.02)))
                by_hand = time.monotonic() - stalled
            optimizer.step()
    assert result.ranks[0].data == pytest.approx(by_hand, rel=0.25)


def test_a_flood_of_tiny_operations_is_cut_short(sink, monkeypatch):
    monkeypatch.setattr(recorder, "FIRST_S", 1000)
    monkeypatch.setattr(recorder, "FIRST_BYTES", 2**20)
    x = torch.ones(1)
    with profile() as result:
        for _ in range(200_000):
            x.cos()
    (timeline,) = result._timelines
    assert len(timeline.traced) + timeline.untraced < 100_000
    assert "Sampled" in result.text()


@pytest.mark.parametrize("workers", [0, 1])
def test_one_process_is_told_of_its_loader(script, capsys, workers):
    with profile():
        list(DataLoader(Slow(0.15), num_workers=workers))
    assert re.match(r"rank 0 waits \d+% of the time for data \(test_profile.py", capsys.readouterr().out)


def test_an_error_is_raised_as_it_is_and_nothing_is_left(sink):
    threads, handler = threading.enumerate(), signal.getsignal(signal.SIGVTALRM)
    with pytest.raises(ZeroDivisionError), profile() as result:
        _ = torch.ones(3).sum(), 1 / 0
    assert "sum" in [operation.name for operation in result.operations]
    assert len(sink.outputs) == 1
    assert set(threading.enumerate()) <= set(threads)
    assert signal.getsignal(signal.SIGVTALRM) == handler
    assert not Kineto.is_running()


def test_misuse_is_explained(sink):
    with profile() as outer:
        with pytest.raises(RuntimeError, match="running already"), profile():
            pass
        with pytest.raises(RuntimeError, match="no figures yet"):
            _ = outer.finding
    assert pickle.loads(pickle.dumps(outer)).text() == outer.text()


def gpu_timeline(rank, busy, shift=0):
    """As a GPU's recording looks: the host launches all at once, and NCCL's kernel runs while it waits."""

    def at(ms):
        return ms * 10**6 - shift

    events = [
        Event(at(1), at(3), "aten::mm", 7),
        Event(at(5), at(6), "c10d::allreduce_", 7),
        Event(at(10), at(10 + busy), "gemm<float>", 1, True, False, at(1), 7),
        Event(at(10 + busy), at(100), "ncclDevKernel_AllReduce_Sum_f32(x)", 2, True, False, at(5), 7),
        Event(at(10 + busy), at(100), "nccl:all_reduce", 2, True, True),
    ]
    samples = [StackSample(at(2), "<b>, line 4", False, ()), StackSample(at(8), "<b>, line 9", False, ("0",))]
    return build_timeline(
        RankRecording(at(0), at(100), [(at(0), at(100))], events, samples, 7), rank, 2, shift
    )


def test_a_gpus_kernels_are_put_down_to_the_line_that_launched_them():
    result = Profile([gpu_timeline(0, busy=20), gpu_timeline(1, busy=80, shift=-(10**12))])
    assert result.finding == "rank 0 waits 60% of the time for rank 1, which spends it in mm (<b>, line 4)."
    assert result.ranks[0][1:] == pytest.approx((0.02, 0.01, 0.06, 0, 0.01))
    assert result.ranks[1][1:] == pytest.approx((0.08, 0.01, 0, 0, 0.01))
    assert "<b>" not in result.html()


def test_a_profiled_cell_names_its_line_and_can_be_exported(kernel):
    cell = kernel.run("""%%ranks --profile
import time
for _ in range(3):
    time.sleep(0.3 * rank)
    dist.barrier()
"the cell's own result"
""")
    assert "the cell's own result" in cell.text
    assert re.search(
        r"rank 0 waits \d+% of the time for rank 1, .* Python code \(cell \d+, line 4\)", cell.text
    )
    kernel.run("_.export('cell.json')")
    assert "waiting for rank 1" in (kernel.cwd / "cell.json").read_text()


def test_some_ranks_a_background_cell_and_a_failing_one_are_profiled_too(kernel):
    assert "no timeline of rank 0" in kernel.run("%%ranks 1 --profile\ntorch.ones(9).sum()").text
    kernel.run("%%ranks --profile --background\ntorch.ones(9).cos()")
    assert "cos" in kernel.run("_.result()").text
    failed = kernel.run("%%ranks --profile\ntorch.ones(9).sin()\ndist.barrier()\n1 / 0", raises="RankError")
    assert "ZeroDivisionError" in failed.traceback
    assert "sin" in failed.text


def test_a_stopped_cell_shows_its_profile_though_that_is_slow_to_read(kernel):
    cell = kernel.send("""%%ranks --profile
import time
from unittest import mock
from nbkit.monitor.timing.profiling import profile as profiling

def slowly(*args):
    patch.stop()
    time.sleep(1.5)
    return profiling.build_timeline(*args)

(patch := mock.patch.object(profiling, "build_timeline", slowly)).start()
idler = torch.optim.SGD([torch.ones(1)])
dist.barrier()
print("running")
while True:
    dist.barrier()
    idler.step()
""")
    kernel.until(lambda: "running" in cell.text)
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    kernel.run("%%ranks\ndel patch, slowly, profiling, mock, idler")
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert "on ranks 0, 1, as the CPU spent it" in cell.text
