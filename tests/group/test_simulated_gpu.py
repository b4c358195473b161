"""What NCCL and CUDA do differently, simulated on real gloo ranks."""

import threading
import traceback
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from nbkit._torch import c10d, connections, graphs
from nbkit.errors import DeadlockError, RankError
from nbkit.parallel import inventory

run = SimpleNamespace()


def reduce_and_step(runs_ahead, failing_rank=None):
    worker = next(f.f_locals["self"] for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "_attempt")
    run.weight = torch.zeros(1)
    run.weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([run.weight], lr=1)
    dist.barrier()
    assert dist.get_rank() != failing_rank

    # As on a GPU, an event is reached when the collective before it is answered, or aborted by this rank.
    reached, release = threading.Event(), c10d.release
    answer = dist.all_reduce(run.weight.grad, async_op=True).get_future()
    answer.then(lambda future: (future.value(), reached.set()))
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=reached.is_set))
    with (
        mock.patch.multiple(worker._control.fence, active=True, runs_ahead=runs_ahead),
        mock.patch.multiple(torch.cuda, current_stream=lambda: stream, is_current_stream_capturing=bool),
        mock.patch.multiple(c10d, release=lambda: (reached.set(), release())),
    ):
        optimizer.step()
        wait_in_c(reached)


def wait_in_c(event):
    while not event.is_set():
        try:
            event.wait()
        except KeyboardInterrupt:
            continue


def weight():
    return run.weight.item()


def test_a_step_waits_for_its_gradients(group):
    group.run(reduce_and_step, False)
    assert group.run(weight) == [-2, -2]


def test_a_step_behind_an_aborted_collective_is_not_taken(group):
    with pytest.raises(RankError, match="rank 1 raised AssertionError") as caught:
        group.run(reduce_and_step, False, failing_rank=1)
    assert group.run(weight) == [0, 0]
    assert caught.value.ranks == (1,)
    assert "optimizer step" not in str(caught.value)


def test_running_ahead_reports_the_step_that_was_spoiled(group):
    with pytest.raises(RankError, match="On rank 0, an optimizer step was queued"):
        group.run(reduce_and_step, True, failing_rank=1)
    assert group.run(weight) == [-1, 0]


def pretend_to_connect_lazily():
    mock.patch.object(c10d, "connects_lazily", return_value=True).start()
    run.groups = [dist.new_group(), dist.new_group([1])]


def collectives_issued():
    return [c10d.operations_issued(each) for each in run.groups if isinstance(each, dist.ProcessGroup)]


def test_groups_connect_when_they_are_made_and_when_they_are_repaired(victim):
    victim.run(pretend_to_connect_lazily)
    assert victim.run(collectives_issued) == [[1], [1, 0]]
    with pytest.raises(DeadlockError, match="new_group"):
        victim.execute("import torch; torch.distributed.new_group()", ranks=0)
    assert victim.run(collectives_issued) == [[1], [1, 0]]
    victim.restart()


def lose_the_device():
    if dist.get_rank() == 1:
        mock.patch.object(connections, "device_is_lost", return_value=True).start()
        raise RuntimeError("CUDA error: device-side assert triggered")
    dist.barrier()


def test_a_lost_device_is_not_called_intact(victim):
    victim.push(kept=7)
    with pytest.raises(RankError, match="all that rank 1 held on the GPU is lost") as caught:
        victim.run(lose_the_device)
    assert "intact" not in str(caught.value)
    assert not victim.alive
    assert victim.pull("kept", rank=0) == 7
    victim.restart()


def test_a_batch_of_transfers_does_not_stand_for_the_collective_before_it():
    entry = {"record_id": 0, "process_group": ["0"], "collective_seq_id": 1, "is_p2p": False}
    entries = [entry | {"profiling_name": name} for name in ("nccl:broadcast", "nccl:coalesced")]
    with mock.patch.multiple(c10d, records=lambda backend: entries if backend == "nccl" else []):
        assert c10d.recorded_collectives() == {("0", "nccl", 1): "broadcast"}


class Graph:
    """As much of a CUDAGraph as nbkit touches."""

    was_reset = False

    def capture_begin(self, pool=None):
        self.pool = pool

    def capture_end(self):
        self.captured = True

    def reset(self):
        self.was_reset = True


def graphs_at_the_abort():
    kind, seen = type("Graph", (Graph,), {}), []
    with mock.patch.object(torch.cuda, "CUDAGraph", kind):
        graphs.watch_captures()
    captured = [kind(), kind()]
    for graph, communicates in zip(captured, (False, True), strict=True):
        graph.capture_begin(pool=7)
        if communicates:
            dist.barrier()
        graph.capture_end()
    nccl = SimpleNamespace(abort=lambda: seen.extend((g.pool, g.captured, g.was_reset) for g in captured))
    only_nccl = {"process_groups": lambda: {"0": None}, "backends_of": lambda _: [(nccl, [])]}
    with mock.patch.multiple(c10d, **only_nccl, is_nccl=bool):
        c10d.release()
    return seen


def test_only_graphs_that_hold_collectives_are_reset_before_an_abort(group, capsys):
    assert group.run(graphs_at_the_abort) == [[(7, True, False), (7, True, True)]] * 2
    assert "Capture them again" in capsys.readouterr().err


def order_of_reconnecting():
    calls = mock.Mock()
    with (
        mock.patch.object(torch.cuda, "empty_cache", calls.empty_cache),
        mock.patch.object(c10d, "reconnect", calls.reconnect),
    ):
        connections.reconnect(list(c10d.process_groups()), c10d.groups_made(), "test")
    return [name for name, *_ in calls.mock_calls[:2]]


def test_the_cache_is_emptied_before_nccl_needs_memory(group):
    assert group.run(order_of_reconnecting) == [["empty_cache", "reconnect"]] * 2


class OnAFullCard(torch.Tensor):
    """It can be copied to the host, but whatever would allocate beside it fails."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("sum", "reshape", "contiguous", "clone"):
            raise torch.OutOfMemoryError
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if function.__name__ == "cpu" else result


def test_comparing_replicas_needs_no_memory_on_the_card():
    weights = torch.rand(3, 4).t()
    assert inventory._checksum([weights.as_subclass(OnAFullCard)]) == inventory._checksum([weights])
    assert inventory._checksum([weights]) != inventory._checksum([weights + 1e-3])
