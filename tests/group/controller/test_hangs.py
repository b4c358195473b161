"""Which scenes are deadlocks, and which are only slow."""

from collections import Counter

import pytest

from nbkit.group.controller.hangs import CollectiveState
from nbkit.group.protocol.comm_log import ANY_SOURCE, CommLog, GroupCommLog, Status


def comm_log(*operations, size=2, other=0, made=1, last=None, sent=(), received=(), signatures=0):
    """``operations`` on the default group, None for one from C++, and ``other`` on a second group."""
    members = tuple(range(size))
    recent = {number: name for number, name in enumerate(operations, 1) if name}
    groups = {
        "0": GroupCommLog(members, len(operations), recent, 0, signatures, Counter(sent), Counter(received)),
        "1": GroupCommLog(members, other),
    }
    return CommLog(groups, made, last)


def blocked(comm_log, operation=None, **status):
    return Status(comm_log, place="cell 7, line 3", blocked_in=operation, **status)


def collectives(*ranks, absent=()):
    finished = {rank: each for rank, each in enumerate(ranks) if isinstance(each, CommLog)}
    running = {rank: each for rank, each in enumerate(ranks) if isinstance(each, Status)}
    return CollectiveState(finished, running, frozenset(absent))


def receiving(peer, size=2):
    return blocked(comm_log(size=size, received=[peer], last=("0", "recv", peer)), "recv")


IN_BARRIER = blocked(comm_log("barrier", last=("0", "collective", 1)), "barrier")
COMPUTING = blocked(comm_log())
HERE = "(cell 7, line 3)"
SCENES = {
    "all finished in step": (collectives(comm_log("barrier"), comm_log("barrier")), None),
    "a slow peer": (collectives(IN_BARRIER, COMPUTING), None),
    "a peer that gives no answer": (collectives(IN_BARRIER, None), None),
    "a slow rank behind a finished one": (collectives(comm_log("broadcast"), COMPUTING), None),
    "a finished peer": (
        collectives(IN_BARRIER, comm_log()),
        f"rank 0 waits in barrier {HERE}, but rank 1 finished the cell without it.",
    ),
    "a peer that was not called": (
        collectives(IN_BARRIER, comm_log(), absent=[1]),
        f"rank 0 waits in barrier {HERE}, but rank 1 did not run the cell.",
    ),
    "a collective left in flight": (
        collectives(comm_log(), comm_log("all_reduce of 2 float32")),
        "rank 1 started all_reduce, but rank 0 finished the cell without it.",
    ),
    "different collectives": (
        collectives(IN_BARRIER, comm_log("all_reduce of 2 float32")),
        f"the ranks' collectives do not match: rank 0 called barrier {HERE}; "
        "rank 1 called all_reduce of 2 float32.",
    ),
    "different collectives from C++": (
        collectives(
            *(blocked(comm_log(None), recorded={("0", "gloo", 1): name}) for name in ("gather", "reduce"))
        ),
        f"the ranks' collectives do not match: rank 0 called gather {HERE}; rank 1 called reduce {HERE}.",
    ),
    "a record beyond the count, which was read later": (
        collectives(
            *(blocked(comm_log(), recorded={("0", "gloo", 1): name}) for name in ("gather", "reduce"))
        ),
        None,
    ),
    "a difference that has left the recent list": (
        collectives(comm_log("barrier", signatures=1), comm_log("barrier", signatures=2)),
        "the ranks' collectives do not match: early in the call, one differed between ranks in its kind, "
        "size, dtype, reduction or root.",
    ),
    "a receive from a slow peer": (collectives(receiving(1), COMPUTING), None),
    "a receive that was answered": (collectives(receiving(1), comm_log(sent=[0])), None),
    "a receive from a finished peer": (
        collectives(receiving(1), comm_log()),
        f"rank 0 waits in recv {HERE}, but rank 1 finished the cell without it.",
    ),
    "a send that nobody received": (
        collectives(comm_log(sent=[1]), comm_log()),
        "rank 0 started send, but rank 1 finished the cell without it.",
    ),
    "a send to a receive from anyone": (
        collectives(comm_log(sent=[1]), comm_log(received=[ANY_SOURCE])),
        None,
    ),
    "a receive from anyone, while one peer still runs": (
        collectives(receiving(ANY_SOURCE, 3), comm_log(size=3), blocked(comm_log(size=3))),
        None,
    ),
    "a receive from anyone, when all have finished": (
        collectives(receiving(ANY_SOURCE, 3), comm_log(size=3), comm_log(size=3)),
        f"rank 0 waits in recv {HERE}, but ranks 1, 2 finished the cell without it.",
    ),
    "a ring of receives": (
        collectives(receiving(1, 3), receiving(2, 3), receiving(0, 3)),
        f"the ranks wait for each other: ranks 0-2 wait in recv {HERE}.",
    ),
    "a chain of receives that ends at a slow rank": (
        collectives(receiving(1, 3), receiving(2, 3), blocked(comm_log(size=3))),
        None,
    ),
    "barriers in different groups": (
        collectives(IN_BARRIER, blocked(comm_log(other=1, last=("1", "collective", 1)), "barrier")),
        f"the ranks wait for each other: ranks 0, 1 wait in barrier {HERE}.",
    ),
    "new_group with a slow peer": (
        collectives(blocked(comm_log(made=2), waits_in_store=True), COMPUTING),
        None,
    ),
    "new_group with a finished peer": (
        collectives(blocked(comm_log(made=2), waits_in_store=True), comm_log()),
        f"rank 0 waits in new_group {HERE}, but rank 1 finished the cell without it.",
    ),
}


@pytest.mark.parametrize("name", SCENES)
def test_verdict_on_a_scene_that_lasts(name):
    seen, verdict = SCENES[name]
    assert seen.verdict(earlier=seen) == verdict


def test_a_cycle_counts_only_if_nobody_has_moved():
    ring = collectives(receiving(1), receiving(0))
    assert ring.verdict() is None
    assert ring.verdict(earlier=collectives(receiving(1), COMPUTING)) is None
    assert ring.verdict(earlier=ring)


def test_who_waits_for_whom():
    assert collectives(IN_BARRIER, COMPUTING).waiting == {0: {1}}
    assert collectives(COMPUTING, COMPUTING).waiting == {}
