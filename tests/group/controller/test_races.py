"""Particular orders of events, played without processes."""

from concurrent.futures import CancelledError

import pytest

from nbkit.errors import DeadlockError, GroupClosedError, RankDiedError
from nbkit.group.controller import events
from nbkit.group.controller.state import Phase
from nbkit.group.protocol import messages
from nbkit.group.protocol.messages import Failure
from tests.group.controller.simulation import CUT_OFF, INTERRUPTED, Simulation

TYPO = Failure("KeyError: 'typo'")


@pytest.fixture
def group():
    return Simulation()


def stuck_in_repair(group):
    request = group.submit()
    group.finish(0, TYPO)
    group.finish(1, CUT_OFF)
    group.ranks[1].stuck = True
    group.settle()
    assert group.controller.phase is Phase.REPAIRING
    return request


def test_an_echo_that_arrives_before_its_cause_is_not_blamed(group):
    request = group.submit()
    group.finish(0, CUT_OFF)
    group.finish(1, TYPO)
    group.settle()
    assert group.ending(request).error.ranks == (1,)


def test_a_result_that_crosses_the_interrupt_still_ends_in_one(group):
    request = group.submit()
    for rank in group.ranks:
        rank.finish()
    group.handle(events.Interrupt(request))
    group.settle()
    assert isinstance(group.ending(request).error, KeyboardInterrupt)


def test_a_press_for_an_order_that_has_ended_spares_the_next(group):
    first, second = group.submit("first"), group.submit("second")
    group.finish(0)
    group.finish(1)
    group.handle(events.Interrupt(first))
    group.settle()
    assert group.ending(second).values == {0: "second", 1: "second"}


def test_a_deadlock_must_be_seen_twice(group):
    request = group.submit()
    group.ranks[0].collectives = 1
    group.finish(1)
    group.wait(0.05)
    assert group.controller.phase is Phase.RUNNING
    group.wait(0.2)
    group.finish(0, CUT_OFF)
    group.settle()
    assert isinstance(group.ending(request).error, DeadlockError)


def test_a_rank_that_gives_no_answer_is_asked_once(group):
    request = group.submit()
    group.ranks[1].stuck = True
    group.wait(8)
    assert group.receivers(messages.AskStatus).count(1) == 1
    assert "rank 1 gives no answer" in group.notes(request)


@pytest.mark.parametrize(("gap", "killed"), [(0.3, []), (2, [1])])
def test_only_a_second_press_that_was_meant_ends_a_stuck_rank(group, gap, killed):
    request = group.submit()
    group.handle(events.Interrupt(request))
    group.finish(0, INTERRUPTED)
    group.wait(gap)
    group.handle(events.Interrupt(request))
    assert group.receivers(messages.Kill) == killed


def test_a_second_press_spares_a_rank_that_is_still_receiving(group):
    request = group.submit()
    for _ in range(2):
        group.handle(events.Interrupt(request, transferring=[0, 1]))
        group.wait(2)
    assert "still in transit for ranks 0, 1" in str(group.ending(request).error)
    following = group.submit("next")
    group.settle()
    assert not group.receivers(messages.Kill)
    assert group.ending(following).error is None


def test_a_press_leaves_a_repair_to_finish_alone(group):
    request = stuck_in_repair(group)
    group.handle(events.Interrupt(request))
    group.wait(0.6)
    error = group.ending(request).error
    assert isinstance(error, KeyboardInterrupt)
    assert "typo" in str(error)
    assert "repaired" not in str(error)
    following = group.submit("next")
    assert "The repair waits for rank 1" in group.notes(following)
    group.ranks[1].stuck = False
    group.settle()
    assert "was repaired" in group.notes(following)
    assert group.ending(following).error is None


def test_a_further_press_gives_the_repair_up(group):
    stuck_in_repair(group)
    for _ in range(2):
        group.handle(events.Interrupt())
        group.wait(2)
    assert "could not be repaired" in group.notes()
    refused, rescue = group.submit(), group.submit("rescue", [0])
    group.settle()
    assert "restart" in str(group.ending(refused).error)
    assert group.ending(rescue).values == {0: "rescue"}


def test_a_repair_that_never_ends_is_given_up_and_its_late_answer_ignored(group):
    request = stuck_in_repair(group)
    group.wait(121)
    assert "rank 1 did not answer within 120 s" in str(group.ending(request).error)
    rescue = group.submit("rescue", [1])
    group.finish(1)
    assert not group.ending(rescue)
    group.finish(1)
    assert group.ending(rescue).values == {1: "rescue"}


def test_a_death_during_the_repair_is_what_is_reported(group):
    request = stuck_in_repair(group)
    group.ranks[1].die()
    group.settle()
    assert isinstance(group.ending(request).error, RankDiedError)


def test_a_death_and_output_between_calls_are_told_at_once(group):
    group.handle(events.Received(0, text := messages.Text("stdout", "from a thread")))
    group.ranks[1].die()
    group.deliver()
    assert group.news[None][0] == events.RankOutput(0, text)
    assert "rank 1 was killed by SIGKILL" in group.notes()
    assert group.ranks[0].released


def test_the_shipment_of_a_cancelled_order_goes_with_the_next(group):
    _, cancelled, _ = (group.submit(name) for name in "abc")
    group.handle(events.Cancelled(cancelled))
    group.settle()
    assert isinstance(group.ending(cancelled).error, CancelledError)
    assert [delta.submodules for delta in group.ranks[0].deltas] == [["a"], ["b"], ["c"]]
    assert len(group.receivers(messages.Work)) == 2 * 3  # the connecting, a and c


def test_closing_ends_the_running_order_and_those_that_wait(group):
    requests = group.submit(), group.submit()
    group.handle(events.Closing())
    group.settle()
    assert all(isinstance(group.ending(request).error, GroupClosedError) for request in requests)


def test_an_open_prompt_holds_off_the_stop_that_follows_an_error(group):
    request = group.submit()
    group.handle(events.Received(1, messages.RankRequest(5, messages.Prompt("(Pdb) "))))
    group.finish(0, TYPO)
    group.wait(10)
    assert group.controller.phase is Phase.RUNNING
    group.handle(events.PromptAnswered("continue"))
    assert (1, messages.Answer(5, "continue")) in group.sent
    group.wait(1)
    assert group.controller.phase is Phase.STOPPING
    assert messages.Prompt("(Pdb) ") in group.news[request]


def test_the_values_of_withdrawn_orders_arrive_in_the_order_they_were_packed(group):
    requests = [group.submit(name) for name in "abcde"]
    for request in requests[3], requests[2]:
        group.handle(events.Cancelled(request))
    group.settle()
    assert [delta.submodules[0] for delta in group.ranks[0].deltas] == list("abcde")


def test_many_deaths_between_calls_make_one_note_and_the_next_call_names_them_all():
    group = Simulation(8)
    for rank in group.ranks:
        rank.die()
    group.deliver()
    assert group.notes().count("was killed") == 1
    assert "Also gone: ranks 1-7" in str(group.ending(group.submit()).error)
