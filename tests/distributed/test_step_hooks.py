import contextlib
import random

import pytest
import torch

from nbkit.distributed.step_hooks import Stage, on_step


@pytest.fixture
def noted():
    events = []
    with contextlib.ExitStack() as hooks:
        for stage in random.Random(0).sample(list(Stage), len(Stage)):
            hooks.enter_context(on_step(stage, lambda step, name=stage.name: events.append(name)))
        yield events


def test_the_stages_run_in_their_own_order_and_not_in_that_of_registration(noted):
    torch.optim.SGD([torch.zeros(1)]).step()
    assert noted == ["CHECK", "COMMIT", "BEFORE_UPDATE", "AFTER_UPDATE", "COUNT"]


def test_the_ranks_commit_again_after_a_closure_whose_loss_is_returned(noted):
    assert torch.optim.SGD([torch.zeros(1)]).step(lambda: noted.append("closure") or 7) == 7
    assert noted == ["CHECK", "COMMIT", "BEFORE_UPDATE", "closure", "COMMIT", "AFTER_UPDATE", "COUNT"]


def test_an_argument_that_is_no_closure_is_passed_as_it_is(noted):
    class Peeking(torch.optim.Optimizer):
        def step(self, model):
            return model

    model = torch.nn.Linear(1, 1)
    assert Peeking(model.parameters(), {}).step(model) is model
