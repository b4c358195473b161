"""What the stand-in GPU lacks, simulated on gloo ranks: CUDA graphs, and batches of transfers."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from nbkit._torch import c10d, graphs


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
