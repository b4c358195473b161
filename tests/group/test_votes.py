"""The vote before a step: what it covers, locally and under a launcher, and what it says when it cannot."""

import itertools
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.errors import RankError
from tests.group import training
from tests.group.training import run

LAPSE = "A fault there could leave the ranks a step apart."


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBKIT_JOIN_DIR", str(tmp_path_factory.mktemp("join")))
        command = ["sh", "-c", 'exec "$@" --nprocs 2', "sh"]
        options = {"address": "127.0.0.1", "devices": "cpu", "start_method": "forkserver"}
        with nbkit.start(2, launcher=command, name="voting", **options) as group:
            yield group


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """The launcher's processes stay for the whole module."""


@pytest.fixture(params=["group", "launched"])
def pair(request):
    return request.getfixturevalue(request.param)


def backward(number, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    x, y = (part[rank::size] for part in training.batch(number))
    run.model.zero_grad()
    torch.nn.functional.mse_loss(run.model(x), y).backward()
    for parameter in run.model.parameters() if run.kind == "plain" else ():
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= size


def train_to_a_fault(how):
    def gradients(number):
        backward(number)
        if number == 2:
            training.fail("raise")

    step = torch.compile(run.optimizer.step, backend="eager") if how == "compiled" else run.optimizer.step
    for number in range(5):
        if how == "closure":
            step(lambda: gradients(number))  # noqa: B023
        elif how == "keyword":
            step(closure=lambda: gradients(number))  # noqa: B023
        else:
            gradients(number)
            step()


def assert_all_have_taken(steps, group):
    for model in group.pull("model"):
        torch.testing.assert_close(model.state_dict(), training.reference(steps))


@pytest.mark.parametrize(
    ("kind", "how"),
    [("plain", "loop"), ("ddp", "loop"), ("fsdp", "loop"), ("ddp", "closure"), ("plain", "keyword")],
)
def test_no_rank_steps_when_one_fails_after_the_gradients_were_averaged(pair, kind, how, capsys):
    pair.run(training.set_up, kind)
    with pytest.raises(RankError, match="planted") as caught:
        pair.run(train_to_a_fault, how)
    assert caught.value.ranks == (1,)
    assert_all_have_taken(2, pair)
    assert LAPSE not in capsys.readouterr().err


def test_a_compiled_step_of_torchs_optimizer_is_voted_on(group):
    group.run(training.set_up, "ddp")
    with pytest.raises(RankError, match="planted"):
        group.run(train_to_a_fault, "compiled")
    assert_all_have_taken(2, group)


def test_the_vote_holds_after_a_restart_that_keeps_the_launcher(launched):
    launched.snapshot("keeps the relays")
    launched.restart()
    del launched.snapshots["keeps the relays"]
    launched.run(training.set_up, "plain")
    with pytest.raises(RankError, match="planted"):
        launched.run(train_to_a_fault, "loop")
    assert_all_have_taken(2, launched)


FRAMEWORK = """
def fit(step):
    try:
        step()
    except KeyboardInterrupt:
        raise SystemExit(1)
"""


def stop_within_a_framework():
    def step():
        backward(0)
        if dist.get_rank() == 1:
            raise KeyboardInterrupt
        try:
            run.optimizer.step()
        except BaseException as error:
            run.refusal = type(error)
            raise

    exec(compile(FRAMEWORK, "site-packages/framework.py", "exec"), framework := {})
    framework["fit"](step)


def refusal():
    return vars(run).pop("refusal", None)


@pytest.mark.usefixtures("long_grace")
def test_a_stop_that_a_framework_turns_into_an_exit_is_a_stop_for_a_waiting_peer(group):
    """Lightning does that."""
    group.run(training.set_up, "ddp")
    assert group.submit(stop_within_a_framework).exception()
    assert group.run(refusal) == [KeyboardInterrupt, None]
    assert_all_have_taken(0, group)


def fail_between_two_optimizers():
    first, second = (training.make_optimizer(part) for part in (run.model[0], run.model[1:]))
    for number in range(3):
        backward(number)
        first.step()
        if number == 1:
            training.fail("raise")
        second.step()


def test_each_of_several_optimizers_is_voted_on(pair):
    pair.run(training.set_up, "plain")
    with pytest.raises(RankError, match="planted"):
        pair.run(fail_between_two_optimizers)
    torch.testing.assert_close(*(model.state_dict() for model in pair.pull("model")), rtol=0, atol=0)


def train_with_a_probe_on_rank_zero():
    probe = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    for number in range(30):
        backward(number)
        if number == 20:
            training.fail("raise")
        run.optimizer.step()
        if dist.get_rank() == 0:
            probe.step()


def test_an_optimizer_of_one_rank_is_left_out_with_one_line_and_the_shared_one_is_still_covered(pair, capsys):
    pair.run(training.set_up, "ddp")
    with pytest.raises(RankError, match="planted"):
        pair.run(train_with_a_probe_on_rank_zero)
    assert_all_have_taken(20, pair)
    said = capsys.readouterr().err
    assert said.count(LAPSE) == 1
    assert "rank 1 did not join this Adam step" in said


def train_with_a_probe_until(flag):
    probe = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    for number in itertools.count():
        backward(number)
        run.optimizer.step()
        if dist.get_rank() == 0:
            probe.step()
        if flag.exists():
            return


def test_a_rank_stays_left_out_after_a_pause_but_not_in_the_next_call(pair, capsys, tmp_path):
    """Each automatic snapshot is such a pause."""
    pair.run(training.set_up, "ddp")
    running = pair.submit(train_with_a_probe_until, tmp_path / "end")
    for step in (3, 6, 9):
        pair.pause(step=step)
    (tmp_path / "end").touch()
    pair.resume()
    running.result()
    assert capsys.readouterr().err.count(LAPSE) == 1
    with pytest.raises(RankError, match="planted"):
        pair.run(train_with_a_probe_on_rank_zero)
    assert capsys.readouterr().err.count(LAPSE) == 1


def train_in_pairs():
    half = dist.get_rank() // 2
    own = [dist.new_group([0, 1]), dist.new_group([2, 3])][half]
    run.optimizer = training.make_optimizer(run.model)
    for number in range(2 + 4 * half):
        backward(number, own)
        if number == 4:
            training.fail("raise")
        run.optimizer.step()


@pytest.mark.usefixtures("long_grace")
def test_only_the_ranks_that_have_communicated_wait_for_each_other(group4, capsys):
    group4.run(training.set_up, "plain")
    with pytest.raises(RankError, match="planted"):
        group4.run(train_in_pairs)
    for model, steps in zip(group4.pull("model"), (2, 2, 4, 4), strict=True):
        torch.testing.assert_close(model.state_dict(), training.reference(steps))
    assert LAPSE not in capsys.readouterr().err


def test_a_rank_that_has_not_communicated_waits_for_nobody(pair, tmp_path):
    def train_alone():
        if dist.get_rank() == 0:
            training.make_optimizer(training.make_model()).step()
            return (tmp_path / "stepped").touch()
        deadline = time.monotonic() + 8  # less than a vote's patience
        while not (tmp_path / "stepped").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    pair.run(train_alone)


class Nudge(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(1)


def step_where_no_vote_is_possible(how):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = Nudge([weight], {})
    if how == "compiled":
        torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    else:
        weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        dist.barrier()
        weight.sum().backward()
    return weight.item()


@pytest.mark.parametrize(
    ("how", "words"), [("compiled", "torch.compile"), ("hook", "within the backward pass")]
)
def test_a_step_that_cannot_be_voted_on_is_taken_and_named_once(victim, how, words, capsys):
    for _ in range(2):
        assert victim.run(step_where_no_vote_is_possible, how) == [1, 1]
    assert capsys.readouterr().err.count(words) == 1


def average_and_step(how):
    """Rank 1 fails between the averaging and the third step, or the first if this is a rerun."""
    weight = run.weight

    def average(number):
        weight.grad = None
        (-weight).sum().backward()
        dist.all_reduce(weight.grad)
        weight.grad /= 2
        if number == (0 if how == "rerun" else 2) and dist.get_rank() == 1:
            raise KeyError("typo")

    class Wrapper(torch.optim.Optimizer):
        def step(self, number):
            average(number)
            run.sgd.step()

    probe = torch.optim.SGD([torch.zeros(5, requires_grad=True)])
    for number in range(4):
        if how == "within":
            Wrapper([weight], {}).step(number)
            continue
        if how == "probe" and number and dist.get_rank() == 1:
            probe.step()
        average(number)
        (torch.optim.SGD([weight], 1.0) if how == "made late" else run.sgd).step()


def the_weight():
    return run.weight.item()


def new_weight():
    run.weight = torch.zeros(1, requires_grad=True)
    run.sgd = torch.optim.SGD([run.weight], 1.0)


@pytest.mark.parametrize(("how", "steps"), [("rerun", 0), ("made late", 2), ("within", 2), ("probe", 2)])
def test_unusual_steps_happen_on_all_ranks_or_on_none(group, how, steps):
    group.run(new_weight)
    for _ in range(4 if how == "rerun" else 1):
        with pytest.raises(RankError, match="typo"):
            group.run(average_and_step, how)
    assert group.run(the_weight) == [steps] * 2


def test_an_optimizer_sees_the_attributes_of_its_closure(group):
    class Reader(torch.optim.Optimizer):
        def step(self, closure):
            closure.calls += 1
            return closure(), closure.__name__

    def step():
        def loss():
            return 5

        loss.calls = 0
        return Reader([torch.zeros(1)], {}).step(loss), loss.calls

    assert group.run(step) == [((5, "loss"), 1)] * 2


def step_while_the_peer_waits_for_what_follows():
    """The peer lags in collectives, and waits where the owner cannot see that it is blocked."""
    from nbkit.group.worker import votes

    with mock.patch.multiple(votes, PATIENCE_S=1.0, FIRST_PATIENCE_S=1.0):
        optimizer, message = torch.optim.SGD([torch.zeros(1)]), torch.full((1,), dist.get_rank())
        dist.barrier()
        if dist.get_rank() == 0:
            dist.irecv(message, 1).wait()
            dist.all_reduce(torch.ones(1))
        else:
            pending = dist.all_reduce(torch.ones(1), async_op=True)
            optimizer.step()
            dist.send(message, 0)
            pending.wait()
    return message.item()


def test_a_vote_never_waits_for_ever(victim, capsys):
    assert victim.run(step_while_the_peer_waits_for_what_follows) == [1, 1]
    assert LAPSE in capsys.readouterr().err


def step_after_a_long_wait(wait):
    """Rank 1 is seen waiting in several polls. It is then late for the step, but does come to it."""
    optimizer, message = torch.optim.SGD([torch.zeros(1)]), torch.ones(1)
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(2)
    if wait == "collective":
        dist.all_reduce(message)
    else:
        (dist.recv if dist.get_rank() else dist.send)(message, 1 - dist.get_rank())
    if dist.get_rank() == 1:
        time.sleep(0.3)
    optimizer.step()


@pytest.mark.parametrize("wait", ["collective", "recv"])
def test_a_peer_that_was_blocked_earlier_is_still_waited_for(group, wait, capsys):
    group.run(step_after_a_long_wait, wait)
    assert LAPSE not in capsys.readouterr().err


def step_while_the_peer_waits_to_receive():
    optimizer, message = torch.optim.SGD([torch.zeros(1)]), torch.ones(1)
    dist.barrier()
    if dist.get_rank() == 1:
        return dist.recv(message, 0)
    from nbkit.group.worker import votes

    with mock.patch.multiple(votes, PATIENCE_S=math.inf, FIRST_PATIENCE_S=math.inf):
        optimizer.step()
    dist.send(message, 1)


def test_a_peer_that_stays_blocked_is_left_out_without_a_time_limit(group, capsys):
    group.run(step_while_the_peer_waits_to_receive)
    assert "rank 1 did not join this SGD step" in capsys.readouterr().err
