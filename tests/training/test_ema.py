import pickle
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import nbkit
from nbkit.tensors import to_local
from nbkit.training import full_state_dict, load_weights
from tests.distributed.test_collectives import count_collectives
from tests.training.models import Net, loss_at, seeded_net, train

DECAYS = 0.5, 0.9


def averaged(strategy):
    model = nbkit.wrap_fsdp(seeded_net(), strategy=strategy)
    loss_at(model, 0)  # This leaves whole copies in place of the root's shards.
    ema = nbkit.EMA(model, DECAYS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    collectives, losses = 0, []
    for step in range(3):
        train(model, 1, optimizer, step)
        collectives += count_collectives(ema.update)[1]
        for decay in DECAYS:
            with torch.no_grad(), ema.applied(decay):
                losses.append(nbkit.all_reduce_mean(loss_at(model, 9)).item())
    held = to_local(ema.state_dict()["averages"]["0.5"]["embed.weight"]).shape
    return losses, full_state_dict(model), collectives, held == to_local(model.embed.weight).shape


@pytest.mark.parametrize("strategy", ["full", "grad_op", "ddp"])
def test_sharded_averages_match_torchs_own_in_one_process(group, strategy):
    model = seeded_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    peers = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay)) for decay in DECAYS]
    expected = []
    for step in range(-1, 3):
        if step >= 0:
            train(model, 1, optimizer, step)
        for peer in peers:
            peer.update_parameters(model)
            expected.append(loss_at(peer.module, 9).item())
    for losses, state, collectives, sharded_alike in group.run(averaged, strategy):
        assert losses == pytest.approx(expected[2:], abs=1e-5)
        torch.testing.assert_close(state, dict(model.state_dict()))
        assert (collectives, sharded_alike) == (0, True)


def test_the_average_of_a_bf16_model_moves():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    ema = nbkit.EMA(model, 0.999)
    nn.init.constant_(model.weight, 2)
    for _ in range(100):
        ema.update()
    assert ema.state_dict()["averages"]["0.999"]["weight"].item() == pytest.approx(2 - 0.999**100, abs=1e-5)


def error_inside(has_reset):
    model = nbkit.wrap_fsdp(seeded_net(), strategy="grad_op")
    ema = nbkit.EMA(model)
    train(model, 2)
    before = loss_at(model, 0).item()
    hook = model.blocks[1].up.register_forward_hook(lambda *_: 1 / 0)
    with pytest.MonkeyPatch.context() as patch:
        if not has_reset:  # As on torch 2.11.
            patch.delattr("torch.distributed.fsdp.FSDPModule.reset_iter_state", raising=False)
        with suppress(ZeroDivisionError), ema.applied():
            loss_at(model, 0)
    hook.remove()
    return before, loss_at(model, 0).item()


@pytest.mark.parametrize("has_reset", [True, False])
def test_an_error_in_the_middle_of_a_forward_pass_still_restores_the_weights(group, has_reset):
    for before, after in group.run(error_inside, has_reset):
        assert before == after


def made_too_early():
    model = Net()
    ema = nbkit.EMA(model)
    nbkit.wrap_fsdp(model)
    with pytest.raises(RuntimeError, match="Make the EMA after wrap_fsdp"):
        ema.update()
    return ema.updates


def test_an_ema_made_before_sharding_is_refused(group):
    assert group.run(made_too_early) == [0, 0]


def test_frozen_parameters_can_be_left_out():
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    assert list(nbkit.EMA(model, 0.5, trainable_only=True).state_dict()["averages"]["0.5"]) == ["bias"]


def test_refusals():
    ema = nbkit.EMA(Net(), 0.9)
    with pytest.raises(ValueError, match=r"decay=1\.5"):
        nbkit.EMA(Net(), 1.5)
    with pytest.raises(ValueError, match=r"decays are \(0.9,\)"), ema.applied(0.5):
        pass
    with ema.applied(), pytest.raises(RuntimeError, match="inside `with ema"):
        ema.update()
    with pytest.raises(ValueError, match=r"saved decays are 0\.5"):
        ema.load_state_dict(nbkit.EMA(Net(), 0.5).state_dict())


def test_an_interrupt_while_the_weights_are_given_back_loses_none():
    model = nn.Linear(1, 1)
    ema = nbkit.EMA(model)
    own = [nn.init.constant_(parameter, 7).item() for parameter in model.parameters()]
    interrupts = mock.patch(
        "nbkit.training.ema.to_local", side_effect=[KeyboardInterrupt, *[mock.DEFAULT] * 9], wraps=to_local
    )
    with ExitStack() as later, pytest.raises(KeyboardInterrupt), ema.applied():
        later.enter_context(interrupts)
    assert [parameter.item() for parameter in model.parameters()] == own
    ema.update()


def constant(value):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, value)
    return model


def answer(model):
    return model(torch.ones(1)).item()


def averaged_to_2_and_trained_to_3():
    ema = nbkit.EMA(model := constant(1), 0.5)
    nn.init.constant_(model[0].weight, 3)
    ema.update()
    return model, ema


def test_autocast_never_answers_with_weights_that_were_replaced(tmp_path):
    model, ema = averaged_to_2_and_trained_to_3()
    nbkit.save_checkpoint(tmp_path, model=constant(4))
    with torch.autocast("cpu", torch.bfloat16):
        assert answer(model) == 3
        with ema.applied():
            assert answer(model) == 2
        assert answer(model) == 3
        nbkit.load_checkpoint(tmp_path, model=model)
        assert answer(model) == 4
        load_weights(model, constant(5).state_dict())
        assert answer(model) == 5


@pytest.mark.parametrize("background", [False, True])
def test_a_checkpoint_inside_applied_holds_the_trained_weights_and_the_average(tmp_path, background):
    model, ema = averaged_to_2_and_trained_to_3()
    with ema.applied():
        nbkit.save_checkpoint(tmp_path, model=model, ema=ema, background=background)
        assert answer(model) == 2
    assert answer(model) == 3
    ema = nbkit.EMA(model := constant(0), 0.5)
    with ema.applied():
        nbkit.load_checkpoint(tmp_path, model=model, ema=ema)
        assert answer(model) == 2
    assert answer(model) == 3


def test_a_checkpoint_inside_applied_without_the_ema_says_which_weights_it_holds(tmp_path):
    model, ema = averaged_to_2_and_trained_to_3()
    optimizer, loaded = torch.optim.SGD(model.parameters()), constant(0)
    for others, message, expected in ({}, "average alone", 2), ({"optimizer": optimizer}, "trained", 3):
        with ema.applied(), pytest.warns(UserWarning, match=message):
            nbkit.save_checkpoint(tmp_path, model=model, **others)
        nbkit.load_checkpoint(tmp_path, model=loaded)
        assert answer(loaded) == expected


LOADS = {
    "weights": lambda model, _: load_weights(model, constant(7).state_dict()),
    "checkpoint": lambda model, path: nbkit.load_checkpoint(path, model=model),
    "torch": lambda model, _: model.load_state_dict(constant(7).state_dict()),
    "one layer": lambda model, _: model[0].load_state_dict(constant(7)[0].state_dict(), assign=True),
}


@pytest.mark.parametrize("load", LOADS)
def test_only_an_average_that_has_not_started_follows_a_load(tmp_path, load):
    nbkit.save_checkpoint(tmp_path, model=constant(7))
    model, copied = pickle.loads(pickle.dumps((first := constant(1), nbkit.EMA(first))))
    new, updated, loaded = (nbkit.EMA(model) for _ in range(3))
    updated.update()
    loaded.load_state_dict(new.state_dict())
    LOADS[load](model, tmp_path)
    for ema, expected in (new, 7), (copied, 7), (updated, 1), (loaded, 1):
        with ema.applied():
            assert answer(model) == expected


def made_before_ddp():
    ema = nbkit.EMA(model := constant(1 + 8 * nbkit.get_rank()), 0.5)
    wrapper, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1)
    for _ in range(2):
        optimizer.zero_grad()
        wrapper(torch.ones(1)).backward()
        optimizer.step()
    ema.update()
    with ema.applied():
        return answer(model)


def test_an_average_starts_from_the_weights_that_the_first_step_finds(group):
    assert group.run(made_before_ddp) == [0, 0]  # halfway from 1 to -1
