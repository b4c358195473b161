"""All that a user can do to a group, in any order, from a real kernel. The soak benchmark runs it longer."""

import ast
import itertools
import math
import os
import signal
import sys
import time
from collections import Counter
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nbkit.group.daemon.records import records
from tests.group.conftest import eventually
from tests.kernel import Kernel
from tests.mixing import on_ranks
from tests.parallel import runs

PRELUDE = "import torch, nbkit\nfrom tests.mixing import on_ranks\nfrom tests.parallel import runs\n"
TRAIN = "on_ranks.train(run, lambda: rate * scale, lambda: last"
ranks, moments = st.sampled_from([0, 1]), st.sampled_from([0, 0.01, 0.02, 0.05])
factors, names = st.sampled_from([1.0, 0.5, 0.25, 1.5]), st.sampled_from("ab")
VISITS = (
    "look",
    "error",
    "deadlock",
    "snapshot",
    "checkpoint",
    "compare",
    "edit",
    "sample",
    "one rank",
    "rewind",
)
MOVES = {}


def move(**arguments):
    def register(method):
        MOVES[method.__name__] = arguments
        return method

    return register


class Notebook:
    """A kernel with a lingering group. It outlasts the examples, and is replaced by attaching."""

    def __init__(self, folder):
        self.folder, self.name, self.moves = folder, f"mixed-{os.getpid()}", Counter()
        self.kinds = itertools.cycle(on_ranks.KINDS)
        # The model that the moves are checked against cannot know when automatic snapshots are taken.
        options = "linger=60, start_method='forkserver', snapshot_every=None"
        self.open(f"nbkit.start(2, devices='cpu', name={self.name!r}, {options})")

    def open(self, call):
        self.kernel = Kernel(self.folder, {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])})
        self.run(f"{PRELUDE}group = {call}")

    def run(self, code, **options):
        return self.kernel.run(code, **options)

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout.splitlines()[-1])

    def kill(self):
        self.kernel.manager.provisioner.process.kill()
        self.kernel.__exit__()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for record in records(self.name):
            record.end()


class State(NamedTuple):
    """What one plain process needs to reach the same weights: each step's rate. And the ranks' own factor."""

    rates: tuple = ()
    scale: float = 1.0


class Mixed(RuleBasedStateMachine):
    def __init__(self, notebook, moves):
        super().__init__()
        self.deck = [*MOVES] * math.ceil(moves / len(MOVES))
        self.notebook, self.kind = notebook, next(notebook.kinds)
        self.run, self.value = notebook.run, notebook.value
        self.rate, self.snapshots, self.saved = 0.01, {}, None
        self.run("rate = 0.01\nfor name in group.snapshots: del group.snapshots[name]")
        self.begin()

    def begin(self):
        self.state = State()
        self.run(f"%%ranks\nrun, scale = on_ranks.KINDS[{self.kind!r}](), 1.0")

    def count(self, move):
        self.notebook.moves[move] += 1

    def reach(self, steps):
        more = steps - len(self.state.rates)
        assert more >= 0
        self.state = self.state._replace(rates=self.state.rates + (self.rate * self.state.scale,) * more)

    def steps(self):
        (steps,) = set(self.value("group.pull('on_ranks.steps_of(run)')"))
        return steps

    def start_background(self, more):
        (flag := self.notebook.folder / "stepped").unlink(missing_ok=True)
        self.run(f"%%ranks --background\nlast = {len(self.state.rates) + more}\n{TRAIN}, {str(flag)!r})")
        eventually(flag.exists)

    def ending(self):
        return self.value("str(group.futures[-1].exception(60))")

    def go_back(self, name):
        self.state = self.snapshots[name]

    @rule(data=st.data())
    def next_move(self, data):
        """From a deck. Given a rule for each, Hypothesis repeats a few moves and may never make others."""
        self.deck.remove(name := data.draw(st.sampled_from(tuple(self.deck))))
        getattr(self, name)(**data.draw(st.fixed_dictionaries(MOVES[name])))

    @move(steps=st.integers(1, 3))
    def train(self, steps):
        self.count("train")
        self.run(f"%%ranks\nlast = {len(self.state.rates) + steps}\n{TRAIN})")
        self.reach(len(self.state.rates) + steps)

    @move(where=st.sampled_from(["forward", "backward"]), rank=ranks)
    def fail(self, where, rank):
        self.count("error")
        cell = self.run(f"%%ranks\nruns.faulty_step(0, {where!r}, {rank})", raises="RankError")
        assert "variables are intact" in cell.traceback

    @move(rank=ranks)
    def fail_after_a_step(self, rank):
        """One rank's counter and mode are left behind, and ``align`` mends them.

        It raises only once the other has gone on, which would else be interrupted if it were late.
        """
        self.count("align")
        code = f"""%%ranks
counter = 0
on_ranks.step(run, rate * scale); run.module.eval()
if rank == {rank}: torch.distributed.barrier(); raise KeyError("planted")
counter += 1; run.module.train(); torch.distributed.barrier()"""
        assert f"group.align({1 - rank})" in self.run(code, raises="RankError").traceback
        self.run(
            f"group.align({1 - rank}); assert group.pull('counter, run.module.training') == [(1, True)] * 2"
        )
        self.reach(len(self.state.rates) + 1)

    @move(factor=factors)
    def edit_on_both_sides(self, factor):
        self.count("merge")
        self.run(f"""deep = {{"a": {{"b": {{"c": {{"ranks": 0, "notebook": 0}}}}}}}}
group.execute("deep['a']['b']['c']['ranks'] = 7"); deep["a"]["b"]["c"]["notebook"] = {factor}
assert group.pull("deep['a']['b']['c']") == [{{"ranks": 7, "notebook": {factor}}}] * 2""")

    @move(rank=ranks)
    def deadlock(self, rank):
        self.count("deadlock")
        self.run(f"%%ranks\nif rank == {rank}: run.train(0)", raises="DeadlockError")

    @move(moment=moments)
    def interrupt(self, moment):
        self.count("interrupt")
        self.start_background(10**6)
        time.sleep(moment)
        self.run("group.interrupt()")
        if "differ" in self.ending():
            self.count("said to differ")
            return self.begin()
        self.reach(self.steps())

    @move(rank=ranks, moment=st.none() | moments, how=st.sampled_from([signal.SIGKILL, signal.SIGSEGV]))
    def kill_a_rank(self, rank, moment, how):
        self.count("kill")
        pid = self.value("group.pids")[rank]
        if moment is not None:
            self.start_background(10**6)
            time.sleep(moment)
        os.kill(pid, how)
        eventually(lambda: not self.value("group.alive"))
        self.run("group.recover()" if self.snapshots else "group.restart()")
        self.go_back(next(reversed(self.snapshots))) if self.snapshots else self.begin()

    @move(factor=factors)
    def push(self, factor):
        self.count("push")
        self.run(f"group.push(scale={factor})")
        self.state = self.state._replace(scale=factor)

    @move(factor=factors)
    def edit_the_notebook(self, factor):
        self.count("edit")
        self.rate = 0.01 * factor
        self.run(f"rate = {self.rate}")

    @move(name=names)
    def snapshot(self, name):
        self.count("snapshot")
        assert self.value(f"dict(group.snapshot({name!r}).skipped)") == {}
        self.snapshots.pop(name, None)
        self.snapshots[name] = self.state

    @move(latest=st.booleans())
    def restore(self, latest):
        if not self.snapshots:
            self.snapshot("a")
            self.train(1)
        self.count("restore")
        name = list(self.snapshots)[-latest]
        self.run(f"group.restore({name!r})")
        self.go_back(name)

    @move(moment=moments, factor=factors, visited=st.lists(st.sampled_from(VISITS), min_size=1, max_size=2))
    def pause(self, moment, factor, visited):
        self.count("pause")
        self.start_background(10**6)
        time.sleep(moment)
        self.run("group.pause()")
        self.reach(self.steps())
        visits = {
            "look": lambda: self.run("%%ranks\nrun.backward(*runs.batch(0))"),
            "error": lambda: self.fail("backward", 1),
            "deadlock": lambda: self.deadlock(0),
            "snapshot": lambda: self.snapshot("b"),
            "checkpoint": self.save,
            "compare": self.same_weights_as_one_process,
            "rewind": self.rewind_the_run,
            "edit": lambda: self.run(f"rate = 5; group.execute('assert rate == 5'); rate = {self.rate}"),
            "sample": lambda: self.run("%%ranks\nrun.module.eval(); torch.manual_seed(1); torch.rand(3);"),
            "one rank": lambda: self.run("%%ranks 0\nrun.module.eval(); run.module.zero_grad()"),
        }
        for visit in visited:
            visits[visit]()
        self.push(factor)
        self.run(f"group.push(last={len(self.state.rates) + 2}); group.resume()")
        assert self.ending() == "None"
        self.reach(len(self.state.rates) + 2)

    def rewind_the_run(self):
        """Training state goes back, and the run's variables do not."""
        if self.snapshots:
            self.run(f"group.restore({(name := next(iter(self.snapshots)))!r})")
            self.state = self.state._replace(rates=self.snapshots[name].rates)

    def save(self):
        self.run("%%ranks\nnbkit.save_checkpoint('checkpoint', **run.state);")
        self.saved = self.state.rates

    @move()
    def checkpoint(self):
        """Load the last one, and save the next."""
        self.count("checkpoint")
        if self.saved is not None:
            self.run("%%ranks\nnbkit.load_checkpoint('checkpoint', **run.state);")
            self.state = self.state._replace(rates=self.saved)
        self.train(1)
        self.save()

    @move(moment=moments)
    def attach(self, moment):
        """A kernel takes seconds to start, so this is the rarest move."""
        if self.notebook.moves["attach"] * 50 > self.notebook.moves.total():
            return
        self.count("attach")
        self.start_background(3)
        time.sleep(moment)
        self.notebook.kill()
        self.notebook.open(f"nbkit.attach({self.notebook.name!r}); rate = {self.rate}")
        assert self.ending() == "None"
        self.reach(len(self.state.rates) + 3)

    @invariant()
    def same_weights_as_one_process(self):
        plain = runs.Plain()
        for rate in self.state.rates:
            on_ranks.step(plain, rate)
        weights = self.value(
            "[each.tolist() for each in group.pull('run.model', rank=1).state_dict().values()]"
        )
        runs.assert_same_weights(dict(enumerate(map(torch.tensor, weights))), plain.model.state_dict())


def mix(notebook, *, examples, moves, number=0):
    """Each example takes the next kind of model. A real group cannot replay a failure, so none is shrunk."""
    options = settings(
        max_examples=examples,
        stateful_step_count=moves,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(lambda: Mixed(notebook, moves)), settings=options)
