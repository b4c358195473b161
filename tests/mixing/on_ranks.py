"""The run that the mixed moves train, whose only memory of its place is its optimizer's count."""

import time
from pathlib import Path

import nbkit
from tests.parallel import runs


class Wrapped(runs.DataParallel):
    def spread(self, model):
        return nbkit.wrap_fsdp(model, blocks=type(model[0]))


KINDS = {
    kind.__name__: kind
    for kind in (runs.DDP, Wrapped, runs.ZeRO, runs.GPipe, runs.FSDP1, runs.TensorParallel, runs.FSDP2)
}


def steps_of(run):
    states = getattr(run.optimizer, "optim", run.optimizer).state.values()
    return max((int(state["step"]) for state in states if state), default=0)


def step(run, rate):
    for group in run.optimizer.param_groups:
        group["lr"] = rate
    run.train(steps_of(run))


def train(run, rate, last, flag=None):
    """``rate`` and ``last`` are functions, since a visit may change them."""
    for _ in nbkit.MetricLogger().log_every(range(10**6)):
        if steps_of(run) >= last():
            break
        step(run, rate())
        if flag:
            Path(flag).touch()
            time.sleep(0.03)
