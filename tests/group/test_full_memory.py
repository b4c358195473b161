"""A CPU rank that has filled its memory limit with small pieces, so that nothing at all is left."""

import resource
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from nbkit.errors import NoRoomForSnapshot, RankError
from tests.group import training

pytestmark = pytest.mark.linux("limits on memory")


def limit_memory(kind):
    used = psutil.Process().memory_info()
    resource.setrlimit(kind, ((used.data if kind == resource.RLIMIT_DATA else used.vms) + (64 << 20), -1))
    sys.modules["__main__"].kept = []


def leak_graphs(ranks):
    net, x = training.make_model(), torch.ones(4, 6)
    while dist.get_rank() in ranks:
        sys.modules["__main__"].kept.append(net(x).mean())
    dist.barrier()


@pytest.mark.parametrize(("kind", "wrapper"), [(resource.RLIMIT_DATA, "ddp"), (resource.RLIMIT_AS, "fsdp")])
def test_the_group_is_repaired_and_trains_on(victim, kind, wrapper):
    victim.restart()  # The report covers every model on the ranks, also those that other tests have left.
    victim.run(training.set_up, wrapper)
    victim.run(training.step, 0)
    victim.run(limit_memory, kind)
    try:
        for ranks in ([1], [1], [0, 1], [1], [1]):
            with pytest.raises(RankError, match=r"(?s)(alloc|Memory|enforce fail a\n).*variables are intact"):
                victim.run(leak_graphs, ranks)
        victim.execute("del kept")
        victim.run(training.step, 1)
        torch.testing.assert_close(victim.pull("model", rank=0).state_dict(), training.reference(2))
    finally:
        victim.restart()


def address_space_taken_by_threads(count):
    def allocate():
        held = bytearray(4096)
        all_there.wait()
        return held

    all_there, before = threading.Barrier(count), psutil.Process().memory_info().vms
    threading.stack_size(1 << 20)
    threads = [threading.Thread(target=allocate) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return psutil.Process().memory_info().vms - before


def test_new_threads_do_not_use_up_a_limited_address_space(victim):
    victim.restart()
    try:
        victim.execute("import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 40, -1))")
        assert max(victim.run(address_space_taken_by_threads, 12)) < 64 << 20  # one of glibc's arenas
    finally:
        victim.restart()


def test_a_snapshot_stops_short_of_the_limit(victim):
    victim.restart()
    victim.run(training.set_up, "ddp")
    victim.execute("import torch; many = [torch.zeros(1) for _ in range(250_000)]")
    victim.run(limit_memory, resource.RLIMIT_AS)
    try:
        with pytest.raises(NoRoomForSnapshot, match=r"limit.*delete large variables"):
            victim.snapshot("too many")
        with pytest.raises(RankError, match="variables are intact"):
            victim.execute("assert rank; torch.distributed.barrier()")
        victim.execute("del many")
        victim.snapshot("few")
        victim.run(training.step, 0)
        victim.restore("few")
        torch.testing.assert_close(victim.pull("model", rank=0).state_dict(), training.reference(0))
        del victim.snapshots["few"]
    finally:
        victim.restart()
