"""Which scenes are deadlocks, and which are only slow."""

from collections import Counter

import pytest

from nbkit.group.controller.diagnosis import Scene
from nbkit.group.protocol.ledger import ANY_SOURCE, Account, Ledger, Status


def ledger(*operations, size=2, other=0, made=1, last=None, sent=(), received=(), signatures=0):
    """``operations`` on the default group, None for one from C++, and ``other`` on a second group."""
    members = tuple(range(size))
    recent = {number: name for number, name in enumerate(operations, 1) if name}
    accounts = {
        "0": Account(members, len(operations), recent, 0, signatures, Counter(sent), Counter(received)),
        "1": Account(members, other),
    }
    return Ledger(accounts, made, last)


def blocked(ledger, operation=None, **status):
    return Status(ledger, place="cell 7, line 3", blocked_in=operation, **status)


def scene(*ranks, absent=()):
    finished = {rank: each for rank, each in enumerate(ranks) if isinstance(each, Ledger)}
    running = {rank: each for rank, each in enumerate(ranks) if isinstance(each, Status)}
    return Scene(finished, running, frozenset(absent))


def receiving(peer, size=2):
    return blocked(ledger(size=size, received=[peer], last=("0", "recv", peer)), "recv")


IN_BARRIER = blocked(ledger("barrier", last=("0", "collective", 1)), "barrier")
COMPUTING = blocked(ledger())
HERE = "(cell 7, line 3)"
SCENES = {
    "all finished in step": (scene(ledger("barrier"), ledger("barrier")), None),
    "a slow peer": (scene(IN_BARRIER, COMPUTING), None),
    "a peer that gives no answer": (scene(IN_BARRIER, None), None),
    "a slow rank behind a finished one": (scene(ledger("broadcast"), COMPUTING), None),
    "a finished peer": (
        scene(IN_BARRIER, ledger()),
        f"rank 0 waits in barrier {HERE}, but rank 1 finished the cell without it.",
    ),
    "a peer that was not called": (
        scene(IN_BARRIER, ledger(), absent=[1]),
        f"rank 0 waits in barrier {HERE}, but rank 1 did not run the cell.",
    ),
    "a collective left in flight": (
        scene(ledger(), ledger("all_reduce of 2 float32")),
        "rank 1 started all_reduce, but rank 0 finished the cell without it.",
    ),
    "different collectives": (
        scene(IN_BARRIER, ledger("all_reduce of 2 float32")),
        f"the ranks' collectives do not match: rank 0 called barrier {HERE}; "
        "rank 1 called all_reduce of 2 float32.",
    ),
    "different collectives from C++": (
        scene(*(blocked(ledger(None), recorded={("0", "gloo", 1): name}) for name in ("gather", "reduce"))),
        f"the ranks' collectives do not match: rank 0 called gather {HERE}; rank 1 called reduce {HERE}.",
    ),
    "a record beyond the count, which was read later": (
        scene(*(blocked(ledger(), recorded={("0", "gloo", 1): name}) for name in ("gather", "reduce"))),
        None,
    ),
    "a difference that has left the recent list": (
        scene(ledger("barrier", signatures=1), ledger("barrier", signatures=2)),
        "the ranks' collectives do not match: early in the call, one differed between ranks in its kind, "
        "size, dtype, reduction or root.",
    ),
    "a receive from a slow peer": (scene(receiving(1), COMPUTING), None),
    "a receive that was answered": (scene(receiving(1), ledger(sent=[0])), None),
    "a receive from a finished peer": (
        scene(receiving(1), ledger()),
        f"rank 0 waits in recv {HERE}, but rank 1 finished the cell without it.",
    ),
    "a send that nobody received": (
        scene(ledger(sent=[1]), ledger()),
        "rank 0 started send, but rank 1 finished the cell without it.",
    ),
    "a send to a receive from anyone": (scene(ledger(sent=[1]), ledger(received=[ANY_SOURCE])), None),
    "a receive from anyone, while one peer still runs": (
        scene(receiving(ANY_SOURCE, 3), ledger(size=3), blocked(ledger(size=3))),
        None,
    ),
    "a receive from anyone, when all have finished": (
        scene(receiving(ANY_SOURCE, 3), ledger(size=3), ledger(size=3)),
        f"rank 0 waits in recv {HERE}, but ranks 1, 2 finished the cell without it.",
    ),
    "a ring of receives": (
        scene(receiving(1, 3), receiving(2, 3), receiving(0, 3)),
        f"the ranks wait for each other: ranks 0-2 wait in recv {HERE}.",
    ),
    "a chain of receives that ends at a slow rank": (
        scene(receiving(1, 3), receiving(2, 3), blocked(ledger(size=3))),
        None,
    ),
    "barriers in different groups": (
        scene(IN_BARRIER, blocked(ledger(other=1, last=("1", "collective", 1)), "barrier")),
        f"the ranks wait for each other: ranks 0, 1 wait in barrier {HERE}.",
    ),
    "new_group with a slow peer": (scene(blocked(ledger(made=2), waits_in_store=True), COMPUTING), None),
    "new_group with a finished peer": (
        scene(blocked(ledger(made=2), waits_in_store=True), ledger()),
        f"rank 0 waits in new_group {HERE}, but rank 1 finished the cell without it.",
    ),
}


@pytest.mark.parametrize("name", SCENES)
def test_verdict_on_a_scene_that_lasts(name):
    seen, verdict = SCENES[name]
    assert seen.verdict(earlier=seen) == verdict


def test_a_cycle_counts_only_if_nobody_has_moved():
    ring = scene(receiving(1), receiving(0))
    assert ring.verdict() is None
    assert ring.verdict(earlier=scene(receiving(1), COMPUTING)) is None
    assert ring.verdict(earlier=ring)


def test_who_waits_for_whom():
    assert scene(IN_BARRIER, COMPUTING).waiting == {0: {1}}
    assert scene(COMPUTING, COMPUTING).waiting == {}
