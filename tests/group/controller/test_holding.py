"""Pauses and timed snapshots, whatever else happens while they land. Played without processes."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nbkit.group.controller import events
from nbkit.group.controller.state import Phase
from nbkit.group.protocol import jobs, messages
from nbkit.group.protocol.messages import Failure
from tests.group.controller.simulation import INTERRUPTED, Simulation

any_rank = st.integers(0, 1)


class Checked(Simulation):
    def send(self, number, message):
        rank = self.ranks[number]
        if isinstance(message, messages.Work) and self.controller.health.whole and not rank.dead:
            assert not rank.work, "a job must never meet an earlier one"
            assert rank.parked or not isinstance(message.job, jobs.Resume)
            if rank.parked and isinstance(message.job, jobs.Execute):
                assert message.job.source == "visit", "no other call overtakes a paused run"
        super().send(number, message)

    def notify(self, request, news):
        assert request is None or not self.ending(request), "nothing follows an order's end"
        super().notify(request, news)


class WhileHolding(RuleBasedStateMachine):
    @initialize(every=st.sampled_from([None, None, 0, 1, "auto", "auto"]))
    def start(self, every):
        self.group, self.requests = Checked(2, every), []
        self.submit()

    @precondition(lambda self: len(self.group.controller.queue) < 2)
    @rule()
    def submit(self):
        self.requests.append(self.group.submit("run"))

    @precondition(lambda self: self.group.controller.paused and not self.group.controller.busy)
    @rule()
    def visit(self):
        self.requests.append(self.group.submit("visit", visit=True))

    @rule(waits=st.booleans())
    def pause(self, waits):
        self.requests += [waiter := events.Request(jobs.Resume(), {})] * waits
        self.group.handle(events.PauseRequested(waiter if waits else None))

    @rule()
    def resume(self):
        self.group.handle(events.ResumeRequested())

    @rule(number=any_rank, what=st.sampled_from(["item"] * 6 + ["return", "raise"]))
    def act(self, number, what):
        rank = self.group.ranks[number]
        if not rank.work or rank.waits:
            return
        work = rank.work[0]
        if work.call in rank.interrupted:
            rank.finish(INTERRUPTED)
        elif what == "item" and getattr(work.job, "source", "") == "run":
            rank.take_an_item()
        else:
            is_users = isinstance(work.job, jobs.Execute | jobs.TakeSnapshot)
            rank.finish(Failure("KeyError: 'typo'") if what == "raise" and is_users else None)

    @rule(number=any_rank)
    def deliver_one(self, number):
        if outbox := self.group.ranks[number].outbox:
            self.group.handle(events.Received(number, outbox.popleft()))

    @rule(rounds=st.integers(1, 4))
    def train_on(self, rounds):
        self.group.controller.health.snapshot_index.note_steps()
        for _ in range(rounds):
            self.group.deliver()
            self.act(0, "item")
            self.act(1, "item")

    @rule(seconds=st.sampled_from([0.05, 0.3, 2, 11]))
    def let_time_pass(self, seconds):
        self.group.now += seconds
        self.group.handle(events.Tick())

    @rule(data=st.data())
    def press_stop(self, data):
        self.group.handle(events.Interrupt(data.draw(st.sampled_from([None, *self.requests[-2:]]))))

    @precondition(lambda self: len(self.requests) > 3)
    @rule(number=any_rank)
    def die(self, number):
        if not self.group.ranks[number].dead:
            self.group.ranks[number].die()

    @invariant()
    def a_paused_run_has_every_rank_that_is_in_it_at_one_item(self):
        if self.group.controller.paused and self.group.controller.health.whole:
            assert len({rank.items for rank in self.group.ranks if rank.parked}) == 1

    def teardown(self):
        if hasattr(self, "group"):
            self.resume()
            for _ in range(4):
                self.group.settle()
                self.group.wait(0.3)
            self.group.settle()  # a snapshot may have fallen due in the last wait
            assert (self.group.controller.phase, self.group.controller.held) == (Phase.IDLE, None)
            assert all(map(self.group.ending, self.requests))
            assert not any(rank.parked for rank in self.group.ranks if not rank.dead)


TestWhileHolding = WhileHolding.TestCase
TestWhileHolding.settings = settings(max_examples=100, stateful_step_count=60)


def test_a_snapshot_whose_last_part_never_comes_leaves_the_one_before():
    group = Simulation()
    for survives in (True, False):
        request = events.Request(jobs.TakeSnapshot("kept"), {(0, 1): None})
        group.handle(events.Submitted(request))
        group.finish(0)
        group.finish(1) if survives else group.ranks[1].die()
        group.settle()
        assert (group.ending(request).error is None) == survives
        assert group.controller.health.snapshot_index.numbers == [1]
    assert [message for _, message in group.sent if isinstance(message, messages.KeepOnly)][-1].numbers == [1]
