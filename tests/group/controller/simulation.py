"""A controller with a hand-turned clock and make-believe ranks."""

from collections import defaultdict, deque
from dataclasses import replace

from nbkit.group.controller import events
from nbkit.group.controller.events import Finished, Notify, Request, Send
from nbkit.group.controller.machine import Controller
from nbkit.group.protocol import holds, jobs, messages
from nbkit.group.protocol.comm_log import CommLog, GroupCommLog, Status
from nbkit.group.protocol.deltas import NamespaceDelta
from nbkit.group.protocol.messages import Failure
from nbkit.group.snapshot.index import SnapshotIndex

INTERRUPTED = Failure("KeyboardInterrupt", interrupted=True)
CUT_OFF = Failure("RuntimeError: Connection closed by peer", transport=True)


def _is_for_a_boundary(hold):
    return isinstance(hold, holds.RunUntil) and hold.action is not holds.Action.STOP


class Rank:
    """Does nothing until it is told to. What it says waits in ``outbox`` until it is delivered."""

    def __init__(self, size):
        self.size = size
        self.work, self.outbox = deque(), deque()
        self.collectives = self.generation = 0
        self.released = self.dead = self.stuck = False
        self.interrupted, self.deltas = set(), []
        self.hold = self.parked = None
        self.items, self.waits = 0, False

    def comm_log(self):
        return CommLog({"0": GroupCommLog(tuple(range(self.size)), self.collectives)}, 1)

    def take(self, message):
        match message:
            case _ if self.dead:
                pass
            case messages.Work(call, jobs.Resume(stop), _, _, hold):
                self.work.append(replace(self.parked, call=call))
                self.parked, self.hold = None, hold
                self.interrupted |= {call} if stop else set()
            case holds.AskPosition(_, number, _) if not self.stuck:
                self.hold, self.waits = message, False
                self.outbox.append(holds.AtPosition(number, {0: (1, self.items)}))
            case holds.RunUntil() | holds.GoOn():
                self.hold, self.waits = message, False
            case holds.Park(call):
                assert self.waits, "only a rank that waits at a boundary can park"
                self.parked, self.hold, self.waits = self.work.popleft(), None, False
                where = {0: (1, self.items)}
                self.outbox.append(
                    messages.Done(call, comm_log=self.comm_log(), positions=where, parked=True)
                )
            case messages.Work():
                self.work.append(message)
                self.hold = message.hold or self.hold
                self.deltas += message.deltas
            case messages.InterruptJob(call):
                self.interrupted.add(call)
            case messages.Release(call):
                self.released |= call >= self.generation
            case messages.AskStatus(call) if not self.stuck:
                self.outbox.append(messages.StatusReply(call, Status(self.comm_log())))
            case messages.Kill() | messages.Shutdown():
                self.die()

    def take_an_item(self):
        """Come to the next boundary, unless it is held."""
        hold = self.hold if self.hold and self.hold.call == self.work[0].call else None
        if not (self.waits or isinstance(hold, holds.AskPosition)):
            self.items += 1
            if _is_for_a_boundary(hold) and (1, self.items) > hold.furthest.get(0, (0, 0)):
                self.waits = 0 not in hold.skipped_sites
                self.outbox += [holds.Reached(hold.round, 0, (1, self.items), self.comm_log())] * self.waits

    def finish(self, failure=None):
        work = self.work.popleft()
        value = work.job.source if isinstance(work.job, jobs.Execute) else None
        if isinstance(work.job, jobs.TakeSnapshot):
            value = messages.SnapshotPart(
                {("0", work.call): 1}, 1 << 30, {}, self.items, 0, 0, True, False, "cpu", [], [], {}, []
            )
        elif isinstance(work.job, jobs.Disconnect):
            self.released = True
        elif isinstance(work.job, jobs.Reconnect) and not failure:
            self.released, self.collectives, self.generation = False, 0, work.call
        self.outbox.append(messages.Done(work.call, value, failure, self.comm_log()))

    def die(self):
        self.dead = True
        self.work.clear()
        self.outbox.append(messages.Exit(-9))


class Simulation:
    def __init__(self, size=2, snapshot_every=None):
        self.controller = Controller(["host"] * size, SnapshotIndex(snapshot_every))
        self.ranks = [Rank(size) for _ in range(size)]
        self.now = 100.0
        self.news = defaultdict(list)
        self.sent = []
        connect = Request(jobs.Connect("gloo", None), {tuple(range(size)): None})
        self.handle(events.Submitted(connect))
        self.settle()
        assert self.ending(connect).error is None

    def handle(self, event):
        for instruction in self.controller.handle(event, self.now):
            if isinstance(instruction, Send):
                for rank in instruction.ranks:
                    self.send(rank, instruction.message)
            elif isinstance(instruction, Notify):
                self.notify(instruction.request, instruction.news)

    def send(self, rank, message):
        self.sent.append((rank, message))
        self.ranks[rank].take(message)

    def notify(self, request, news):
        self.news[request].append(news)

    def submit(self, name="cell", ranks=None, visit=False):
        delta = NamespaceDelta(0, 0, [], {}, [name], [], [])
        chosen = tuple(ranks or range(len(self.ranks)))
        request = Request(
            jobs.Execute(name, f"<{name}>", name), {chosen: delta}, by_number=bool(ranks), visit=visit
        )
        self.handle(events.Submitted(request))
        return request

    def deliver(self, *ranks):
        for rank in ranks or range(len(self.ranks)):
            while self.ranks[rank].outbox:
                self.handle(events.Received(rank, self.ranks[rank].outbox.popleft()))

    def finish(self, rank, failure=None):
        self.ranks[rank].finish(failure)
        self.deliver(rank)

    def wait(self, seconds):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            self.handle(events.Tick())
            self.deliver()

    def settle(self):
        """Let every rank that is not stuck do all that it is given."""
        while any(rank.outbox or (rank.work and not (rank.stuck or rank.waits)) for rank in self.ranks):
            for rank in self.ranks:
                if rank.work and not (rank.stuck or rank.waits):
                    rank.finish(INTERRUPTED if rank.work[0].call in rank.interrupted else None)
            self.deliver()

    def ending(self, request):
        return next((news for news in self.news[request] if isinstance(news, Finished)), None)

    def notes(self, request=None):
        return " ".join(news.text for news in self.news[request] if isinstance(news, events.Note))

    def receivers(self, kind):
        return [rank for rank, message in self.sent if isinstance(message, kind)]
