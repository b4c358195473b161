"""When snapshots are taken by default, and which are kept. Played without processes."""

import pytest

from nbkit.group.controller import events
from nbkit.group.controller.state import Phase
from nbkit.group.protocol import jobs, messages
from nbkit.group.snapshot.index import TIMED, SnapshotIndex
from tests.group.controller.simulation import Simulation

MIB = 1 << 20


def add(index, step, *, run=1, is_finite=True, headroom=1 << 40):
    index.taken += 1
    files = {("0", index.taken): MIB}
    part = messages.SnapshotPart(files, headroom, {}, step, 0, run, is_finite, False, "cpu", [], [], {}, [])
    index.add(jobs.TakeSnapshot(TIMED, index.taken), [part])
    index.thin(headroom)


def steps(index):
    return [each.step for each in index.snapshots.values()]


def test_the_history_is_dense_near_the_present_and_reaches_far_back():
    index = SnapshotIndex("auto")
    for step in range(1, 1001):
        add(index, step)
    assert len(steps(index)) == 12
    assert steps(index)[-2:] == [999, 1000]
    assert sum(step > 970 for step in steps(index)) >= 4
    assert steps(index)[0] < 700


def test_short_memory_leaves_the_latest_and_the_latest_finite_and_an_earlier_run_goes_last():
    index = SnapshotIndex("auto")
    add(index, 5000, run=0)
    for step in range(1, 100):
        add(index, step, is_finite=step <= 20)
    assert {5000, 20, 99} <= set(steps(index))
    index.thin(headroom=0)
    assert steps(index) == [5000, 20, 99]
    index.thin(headroom=0)
    assert steps(index) == [20, 99]
    assert index.default.step == 20


@pytest.mark.parametrize("cost", [0.1, 3.0])
def test_a_run_pays_for_each_snapshot_with_at_least_fifty_times_its_cost(cost):
    index = SnapshotIndex("auto")
    for _ in range(2):
        index.note_cost(0.0, cost)
    index.note_steps()
    assert not index.is_due(50 * cost)
    assert index.is_due(100 * cost)


def test_a_snapshot_between_calls_shows_nowhere_and_does_not_take_the_users_interrupt():
    sim = Simulation(snapshot_every="auto")
    sim.wait(1)
    assert sim.controller.phase is Phase.IDLE
    sim.controller.health.snapshot_index.note_steps()
    sim.wait(0.1)
    assert sim.controller.phase is Phase.SAVING
    assert sim.controller.state().is_idle
    request = sim.submit()
    sim.handle(events.Interrupt())
    assert isinstance(sim.ending(request).error, KeyboardInterrupt)
    sim.settle()
    assert list(sim.controller.health.snapshot_index.snapshots) == [TIMED]
    assert not sim.notes() + sim.notes(request)
