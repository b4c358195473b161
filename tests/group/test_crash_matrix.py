import itertools

import pytest
import torch

from nbkit.errors import RankDiedError, RankError
from tests.group import training

STAGES = ["send", "run", "backward", "collective", "return"]
FAILURES = ["raise", "sys.exit", "interrupt", "hard exit", "segfault"]
CASES = [(2, *case) for case in itertools.product(["plain", "ddp", "fsdp"], STAGES, FAILURES)] + [
    (4, "hsdp", "backward", "raise"),
    (4, "hsdp", "backward", "interrupt"),
    (4, "fsdp", "collective", "sys.exit"),
    (4, "ddp", "backward", "raise"),
    (4, "ddp", "collective", "segfault"),
]


def assert_trained(model, steps):
    torch.testing.assert_close(model.state_dict(), training.reference(steps), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("victim", "kind", "stage", "how"), CASES, indirect=["victim"])
def test_fault(victim, kind, stage, how, tmp_path):
    last = victim.size - 1
    victim.run(training.set_up, kind)
    for number in range(2):
        victim.run(training.step, number)

    error = training.submit_fault(victim, 2, stage, how, tmp_path / "flag").exception(120)

    if how in ("hard exit", "segfault"):
        assert isinstance(error, RankDiedError)
        ending = (None, 7) if how == "hard exit" else ("SIGSEGV", None)
        assert (error.rank, error.signal, error.exit_code) == (last, *ending)
        assert "last words" in str(error)
        assert not victim.alive
        if kind != "fsdp":
            assert_trained(victim.pull("model", rank=0), 2)
        return
    if how == "interrupt":
        assert isinstance(error, KeyboardInterrupt)
    else:
        assert isinstance(error, RankError)
        assert error.ranks == (last,)
        assert ("planted" if how == "raise" else "SystemExit: 3") in str(error)
    assert "differ" not in str(error)
    for number in range(2, 5):
        victim.run(training.step, number)
    for model in victim.pull("model"):
        assert_trained(model, 5)
