"""Rule 6: a step happens on all ranks or on none, and so does a load."""

import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.errors import RankError
from tests.group import training
from tests.group.conftest import eventually


def train_to_a_fault(delay):
    training.run.schedule = torch.optim.lr_scheduler.ExponentialLR(training.run.optimizer, 1)
    training.run.ema = nbkit.EMA(training.run.model)
    for number in range(5):
        x, y = (part[dist.get_rank() :: dist.get_world_size()] for part in training.batch(number))
        torch.nn.functional.mse_loss(training.run.model(x), y).backward()
        if number == 2:
            time.sleep(delay * (dist.get_rank() == dist.get_world_size() - 1))
            training.fail("raise")
        training.run.optimizer.step()
        training.run.optimizer.zero_grad()
        training.run.schedule.step()
        training.run.ema.update()


@pytest.mark.parametrize(("kind", "delay"), [("ddp", 0), ("ddp", 1.5), ("fsdp", 0), ("hsdp", 0)])
def test_no_rank_steps_when_one_fails_after_backward(group, group4, kind, delay):
    group = group4 if kind == "hsdp" else group
    group.run(training.set_up, kind)
    with pytest.raises(RankError, match="planted") as caught:
        group.run(train_to_a_fault, delay)
    assert caught.value.ranks == (group.size - 1,)
    assert "differ" not in str(caught.value)
    assert set(group.run(lambda: (training.run.schedule.last_epoch, training.run.ema.updates))) == {(2, 2)}
    group.run(training.step, 2)
    for model in group.pull("model"):
        torch.testing.assert_close(model.state_dict(), training.reference(3))
    group.run(lambda: vars(training.run).update(schedule=None, ema=None))


def test_a_rank_waits_for_one_that_has_yet_to_begin_the_call(group):
    def step_alone_and_then_wrap():
        (model := training.make_model())(torch.ones(6)).backward()
        (optimizer := training.make_optimizer(model)).step()
        training.run.model, training.run.optimizer = (
            torch.nn.parallel.DistributedDataParallel(model),
            optimizer,
        )
        training.run.model(torch.ones(6)).backward()

    group.run(step_alone_and_then_wrap)
    late = psutil.Process(group.pids[1])
    late.suspend()
    call = group.submit(lambda: (training.fail("raise"), training.run.optimizer.step()))
    time.sleep(0.2)
    late.resume()
    assert "planted" in str(call.exception(60))
    assert torch.equal(*group.run(lambda: training.run.model.module[0].weight))


def step_on_rank_zero_only():
    for _ in range(30):
        training.run.model(torch.ones(2, 6)).sum().backward()
        if dist.get_rank() == 0:
            training.run.optimizer.step()
    weight = training.run.inner[0].weight.detach()
    if dist.get_rank() == 0:
        training.run.optimizer.step()
    return weight


def step_then_send():
    if dist.get_rank() == 0:
        training.run.optimizer.step()
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)


def train_on_uneven_inputs():
    with training.run.model.join():
        for _ in range(2 + 20 * dist.get_rank()):
            training.run.model(torch.ones(2, 6)).sum().mul(0.01).backward()
            training.run.optimizer.step()
            training.run.optimizer.zero_grad()
    return training.run.inner[0].weight.detach()


def test_an_optimizer_that_only_some_ranks_step_keeps_working(group):
    group.run(training.set_up, "ddp")
    stepped, idle = group.run(step_on_rank_zero_only)
    assert torch.equal(idle, training.make_model()[0].weight)
    assert not torch.equal(stepped, idle)
    group.run(step_then_send)
    group.run(training.set_up, "ddp")
    assert torch.equal(*group.run(train_on_uneven_inputs))


class Slow(torch.optim.Optimizer):
    def step(self, closure=None):
        if closure:
            closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 1
            training.run.flag.touch()
            time.sleep(0.3)


def wait_for_both_flags(folder):
    eventually(lambda: (folder / "0").exists() and (folder / "1").exists())


def step_slowly(folder, closure):
    training.run.flag = folder / str(dist.get_rank())
    training.run.weights = [torch.zeros(1) for _ in range(4)]
    optimizer = Slow(training.run.weights, {})
    while True:
        optimizer.step(closure)


@pytest.mark.parametrize("closure", [None, lambda: 0, lambda: (training.run.flag.touch(), time.sleep(600))])
def test_an_interrupt_waits_for_a_slow_step_but_not_for_its_closure(group, tmp_path, closure):
    call = group.submit(step_slowly, tmp_path, closure)
    wait_for_both_flags(tmp_path)
    group.interrupt()
    assert isinstance(call.exception(60), KeyboardInterrupt)
    assert all(
        len(set(each)) == 1 for each in group.run(lambda: [weight.item() for weight in training.run.weights])
    )


class Dawdler:
    def __init__(self, folder):
        self.folder, self.loaded = folder, []

    def state_dict(self):
        return {"value": 1}

    def load_state_dict(self, state):
        self.loaded.append("begun")
        (self.folder / str(dist.get_rank())).touch()
        eventually((self.folder / "go").exists)
        self.loaded.append("ended")


def test_an_interrupt_waits_for_the_end_of_a_load(group, tmp_path):
    def save():
        training.run.dawdler = Dawdler(tmp_path)
        nbkit.save_checkpoint(tmp_path / "saved", model=training.run.model, dawdler=training.run.dawdler)

    group.run(training.set_up, "fsdp")
    group.run(save)
    group.run(training.step, 0)
    call = group.submit(
        lambda: nbkit.load_checkpoint(
            tmp_path / "saved", dawdler=training.run.dawdler, model=training.run.model
        )
    )
    wait_for_both_flags(tmp_path)
    group.interrupt()  # it returns when the ranks seem stuck
    (tmp_path / "go").touch()
    assert isinstance(call.exception(60), KeyboardInterrupt)
    assert group.run(lambda: training.run.dawdler.loaded) == [["begun", "ended"]] * 2
    torch.testing.assert_close(group.pull("model", rank=0).state_dict(), training.reference(0))


def test_the_users_own_connection_error_is_theirs(group):
    code = "from torch.distributed import barrier\n"
    code += "if rank: raise ConnectionResetError('Connection reset by peer')\nbarrier()"
    with pytest.raises(RankError, match="rank 1 raised ConnectionResetError") as caught:
        group.execute(code)
    assert caught.value.ranks == (1,)


def read(loader, fail_after=None):
    for items in training.run.loaders[loader]:
        if len(training.run.seen) == fail_after and dist.get_rank() == 0:
            raise KeyError("typo")
        training.run.seen += items.tolist()
        if len(training.run.seen) % 4 == 0:
            dist.barrier()
    return training.run.seen


@pytest.mark.usefixtures("long_grace")
def test_after_a_fault_a_loop_is_a_whole_pass_and_resume_repeats_no_sample(group):
    def make():
        training.run.loaders = [
            nbkit.distributed.data_loader(range(40), 2, shuffle=shuffle) for shuffle in (True, False)
        ]
        training.run.seen = []

    group.run(make)
    with pytest.raises(RankError, match="typo") as caught:
        group.run(read, 0, 4)
    assert "differs" not in str(caught.value)
    assert "after sample 16 of 40" in str(caught.value)
    assert "call loader.resume()" in str(caught.value)
    group.align(0)
    assert group.run(lambda: len(list(training.run.loaders[0]))) == [10, 10]
    group.run(lambda: training.run.loaders[0].resume())
    first, second = group.run(
        lambda: [number for items in training.run.loaders[0] for number in items.tolist()]
    )
    seen = [*first, *second, *(number for own in group.run(lambda: training.run.seen) for number in own)]
    assert len(first) == len(second) == 12  # rank 1 had taken four batches
    assert len(seen) == len(set(seen)) == 36
    assert group.run(lambda: len(list(training.run.loaders[0]))) == [10, 10]

    group.run(make)
    with pytest.raises(RankError, match="typo"):
        group.run(read, 1, 4)
    assert group.run(lambda: len(list(training.run.loaders[1]))) == [10, 10]


def test_resume_is_alike_on_a_rank_that_ended_the_pass_in_which_another_failed(group):
    def fail_on_the_last_batch():
        training.run.loader = nbkit.distributed.data_loader(range(8), 2)
        for step, _ in enumerate(training.run.loader):
            dist.barrier()
            if step == 1 and nbkit.get_rank():
                dist.recv(torch.zeros(1), 0)
                raise KeyError("typo")
        dist.send(torch.zeros(1), 1)

    def rest():
        training.run.loader.resume()
        return [len(list(training.run.loader)) for _ in range(2)], training.run.loader.state_dict()

    with pytest.raises(RankError, match="typo"):
        group.run(fail_on_the_last_batch)
    assert group.run(rest) == [([0, 2], {"epoch": 2, "samples": 0})] * 2


def test_a_retried_interrupt_that_lands_in_its_own_handler_still_waits(group, tmp_path):
    def send_slowly():
        start = threading.Timer.start
        source = "flag.touch()\nwhile not flag.with_name('go').exists(): time.sleep(0.01)\nrun.sent = True"
        training.run.sent = False
        with mock.patch.object(threading.Timer, "start", lambda timer: (start(timer), time.sleep(0.004))):
            names = {"flag": tmp_path / str(dist.get_rank()), "time": time, "run": training.run}
            exec(compile(source, "group/protocol/wire.py", "exec"), names)

    call = group.submit(send_slowly)
    wait_for_both_flags(tmp_path)
    group.interrupt()  # it returns when the ranks seem stuck
    (tmp_path / "go").touch()
    assert isinstance(call.exception(60), KeyboardInterrupt)
    assert group.run(lambda: training.run.sent) == [True, True]
