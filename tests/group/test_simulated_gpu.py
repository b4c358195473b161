"""What the stand-in GPU lacks or cannot single out, simulated on the CPU."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from nbkit._torch import c10d, connections, graphs
from nbkit.tensors.checksum import fingerprint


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
    assert fingerprint(weights.as_subclass(OnAFullCard)) == fingerprint(weights)
    assert fingerprint(weights) != fingerprint(weights + 1e-3)
