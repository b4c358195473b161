"""The rules of a group, whatever the order of results, errors, interrupts, deaths and late messages."""

from concurrent.futures import CancelledError

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nbkit.errors import RankDiedError, RankError
from nbkit.group.controller import events
from nbkit.group.controller.machine import STUCK_S
from nbkit.group.controller.state import Phase
from nbkit.group.protocol import holds, jobs, messages
from nbkit.group.protocol.messages import Failure
from tests.group.controller.simulation import CUT_OFF, INTERRUPTED, Simulation

SIZE = 3
any_rank = st.integers(0, SIZE - 1)


class Checked(Simulation):
    """Holds each instruction against the rules as it is given."""

    def __init__(self):
        self.requests, self.begun, self.interrupts, self.typos = [], [], [], set()
        self.transferring = ()
        super().__init__(SIZE)

    def send(self, number, message):
        health, rank = self.controller.health, self.ranks[number]
        if isinstance(message, messages.Work) and health.whole and not rank.dead:
            assert not rank.work, "a job must never meet an earlier one"
            if isinstance(message.job, jobs.Execute):
                assert not rank.released, "a user's job must find its connections whole"
                counts = {each.collectives for each in self.ranks if not each.dead}
                assert len(counts) == 1, "a collective would pair with one from another call"
        if isinstance(message, messages.Kill):
            assert self.interrupts[-1] - self.interrupts[0] > STUCK_S, "only a second interrupt ends a rank"
            assert rank.work or rank.outbox, "a rank that has stopped is spared"
            assert number not in self.transferring or self.ending(self.begun[-1])
        super().send(number, message)

    def notify(self, request, news):
        assert request is None or not self.ending(request), "nothing follows an order's end"
        if isinstance(news, events.Started) and isinstance(request.job, jobs.Execute):
            self.begun.append(request)
            self.interrupts = []
        elif isinstance(news, events.Finished) and isinstance(request.job, jobs.Execute):
            self.check_ending(request, news)
        elif isinstance(news, events.RankOutput) and request in self.begun and self.controller.health.whole:
            assert news.output.text == request.job.source, "output goes to the cell that asked"
        super().notify(request, news)

    def check_ending(self, request, ended):
        name, error, health = request.job.source, ended.error, self.controller.health
        if error is None:
            assert ended.values == dict.fromkeys(request.ranks, name)
            assert not any(typo == name for typo, _ in self.typos)
        if isinstance(error, CancelledError):
            assert request not in self.begun
        if isinstance(error, RankDiedError):
            assert self.ranks[error.rank].dead
        if isinstance(error, RankError) and "typo" in str(error):
            assert all((name, rank) in self.typos for rank in error.ranks), "echoes are not blamed"
        if "was repaired" in str(error):
            assert health.whole
            assert not any(rank.released for rank in self.ranks if not rank.dead)


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.group = Checked()

    @precondition(lambda self: len(self.group.controller.queue) < 2)
    @rule(ranks=st.none() | st.sets(any_rank, min_size=1).map(sorted))
    def submit(self, ranks):
        self.group.requests.append(self.group.submit(f"cell {len(self.group.requests)}", ranks))

    @rule(number=any_rank, what=st.sampled_from(["return", "raise", "print", "prompt", "collective", "obey"]))
    def act(self, number, what):
        rank = self.group.ranks[number]
        if not rank.work:
            return
        work = rank.work[0]
        if what == "obey" and (work.call in rank.interrupted or rank.released):
            rank.finish(INTERRUPTED if work.call in rank.interrupted else CUT_OFF)
        elif what == "return" or not isinstance(work.job, jobs.Execute):
            rank.finish()
        elif what == "raise":
            self.group.typos.add((work.job.source, number))
            rank.finish(Failure("KeyError: 'typo'"))
        elif what == "print":
            rank.outbox.append(messages.Text("stdout", work.job.source))
        elif what == "prompt":
            rank.outbox.append(messages.RankRequest(0, messages.Prompt("?")))
        elif what == "collective":
            rank.collectives += 1

    @rule(number=any_rank)
    def deliver_one(self, number):
        if outbox := self.group.ranks[number].outbox:
            self.group.handle(events.Received(number, outbox.popleft()))

    @rule()
    def let_all_work(self):
        for number in range(SIZE):
            self.act(number, "return")
        self.group.deliver()

    @rule(seconds=st.sampled_from([0.05, 0.3, 0.3, 0.8, 0.8, 2, 2, 130]))
    def let_time_pass(self, seconds):
        for _ in range(4):
            self.group.now += seconds / 4
            self.group.handle(events.Tick())

    @rule(
        transferring=st.sets(any_rank, max_size=1), pauses=st.lists(st.sampled_from([0.2, 1, 2]), max_size=2)
    )
    def press_stop(self, transferring, pauses):
        self.group.transferring = transferring
        for pause in [0, *pauses]:
            self.let_time_pass(pause)
            self.group.interrupts.append(self.group.now)
            self.group.handle(events.Interrupt(None, transferring))

    @precondition(lambda self: self.group.requests)
    @rule(data=st.data())
    def cancel(self, data):
        self.group.handle(events.Cancelled(data.draw(st.sampled_from(self.group.requests[-3:]))))

    @rule()
    def type_an_answer(self):
        self.group.handle(events.PromptAnswered("yes"))

    @rule(number=any_rank, kind=st.sampled_from([messages.Done, holds.AtPosition, messages.StatusReply]))
    def hear_late(self, number, kind):
        if not self.group.ranks[number].dead:
            self.group.handle(events.Received(number, kind(0, None)))

    @precondition(lambda self: len(self.group.requests) > 2)
    @rule(number=any_rank, how=st.sampled_from(["die", "close", "spare", "spare", "spare"]))
    def lose(self, number, how):
        if how == "close":
            self.group.handle(events.Closing())
        elif how == "die" and not self.group.ranks[number].dead:
            self.group.ranks[number].die()

    @invariant()
    def requests_begin_in_turn(self):
        assert self.group.begun == [request for request in self.group.requests if request in self.group.begun]

    @invariant()
    def no_delta_is_skipped_or_repeated(self):
        for number, rank in enumerate(self.group.ranks):
            meant = [request.job.source for request in self.group.requests if number in request.ranks]
            got = [delta.submodules[0] for delta in rank.deltas]
            assert got == meant[: len(got)]

    def teardown(self):
        self.group.settle()
        assert self.group.controller.phase is Phase.IDLE
        assert all(map(self.group.ending, self.group.requests))


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=70)
