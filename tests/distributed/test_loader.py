import os
import random
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit import MetricLogger
from nbkit.distributed import data_loader

shapes = st.integers(0, 40), st.integers(1, 5), st.integers(1, 5)


def as_rank(rank, size):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size))


def batches_by_rank(length, batch, size, state=None, **options):
    result = []
    for rank in range(size):
        with as_rank(rank, size):
            loader = data_loader(range(length), batch, **options)
            whole = len(loader)
            if state:
                loader.load_state_dict(state)
            assert len(loader) == whole
            steps = loader.batch_sampler.steps_left if state else whole
            result.append([indices.tolist() for indices in loader])
            assert len(result[-1]) == steps
            assert all(1 <= len(indices) <= batch for indices in result[-1])
    return result


def flat(by_rank):
    return sorted(index for batches in by_rank for batch in batches for index in batch)


@given(*shapes)
def test_evaluation_sees_each_sample_once_in_equally_many_steps(length, batch, size):
    by_rank = batches_by_rank(length, batch, size, shuffle=False)
    assert flat(by_rank) == list(range(length))
    if batch > 1 and length >= size:
        assert len(set(map(len, by_rank))) == 1


@given(*shapes, st.booleans())
def test_training_gives_equal_shares(length, batch, size, drop_last):
    by_rank = batches_by_rank(length, batch, size, drop_last=drop_last)
    assert len({tuple(map(len, batches)) for batches in by_rank}) == 1
    seen = flat(by_rank)
    if drop_last:
        assert len(seen) == len(set(seen)) == length - length % (batch * size)
    else:
        assert set(seen) == set(range(length))
        assert len(seen) < length + size


def three_epochs():
    loader = data_loader(range(12), 3)
    return [torch.cat(list(loader)).tolist() for _ in range(3)]


def test_ranks_reshuffle_together_unasked(group):
    first, second = group.run(three_epochs)
    assert all(sorted(a + b) == list(range(12)) for a, b in zip(first, second, strict=True))
    assert len(set(map(tuple, first))) == 3


@pytest.mark.parametrize(("taken", "workers"), [(0, 0), (2, 0), (5, 0), (2, 1)])
def test_resuming_continues_the_same_sequence_and_leaves_the_random_state(taken, workers):
    def new():
        return data_loader(range(10), 2, num_workers=workers, persistent_workers=workers > 0)

    state = torch.get_rng_state()
    unbroken, broken, resumed = new(), new(), new()
    expected = [batch.tolist() for _ in range(2) for batch in unbroken]
    seen = [batch.tolist() for batch in islice(broken, taken)]
    resumed.load_state_dict(broken.state_dict())
    seen += [batch.tolist() for _ in range(2) for batch in resumed]
    assert seen[:10] == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_run_resumed_after_any_step_has_each_batch_and_epoch_end_once(drop_last):
    def train(state):
        loader = data_loader(range(7), 2, drop_last=drop_last)
        loader.load_state_dict(state)
        for epoch in range(state["epoch"], 3):
            loader.set_epoch(epoch)
            for batch in loader:
                yield (epoch, batch.tolist()), loader.state_dict()
            yield (epoch, "end"), loader.state_dict()

    unbroken = list(train({"epoch": 0, "samples": 0}))
    assert len(unbroken) == 3 * (4 if drop_last else 5)
    for done, (_, state) in enumerate(unbroken, 1):
        assert list(train(state)) == unbroken[done:]


def test_resuming_at_another_world_size_covers_the_rest():
    seen = [batches[:1] for batches in batches_by_rank(24, 3, 2)]
    with as_rank(0, 2):
        loader = data_loader(range(24), 3)
        next(iter(loader))
    assert flat(seen + batches_by_rank(24, 2, 3, loader.state_dict())) == list(range(24))


@given(*shapes, st.integers(1, 9), st.booleans())
def test_a_resumed_pass_has_the_batches_that_were_left(length, batch, size, taken, shuffle):
    for rank in range(size):
        with as_rank(rank, size):
            unbroken, cut = (data_loader(range(length), batch, shuffle=shuffle) for _ in range(2))
            if taken <= len(cut):
                seen = list(islice(cut, taken))
                cut.resume()
                assert [x.tolist() for x in (*seen, *cut)] == [x.tolist() for x in unbroken]


def test_a_resumed_pass_keeps_the_length_and_its_table_counts_what_is_left(capsys):
    loader = data_loader(range(20), 2)
    loader.load_state_dict({"epoch": 0, "samples": 8})
    assert [len(loader) for _ in MetricLogger().log_every(loader, 1)] == [10] * 6
    assert "[6/6]" in capsys.readouterr().out


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def test_workers_draw_the_same_numbers_after_a_resume():
    unbroken = data_loader(Noise(), num_workers=2, persistent_workers=True)
    expected = torch.cat([*unbroken, *unbroken])
    resumed = data_loader(Noise(), num_workers=1)
    resumed.load_state_dict({"epoch": 1, "samples": 1})
    assert torch.equal(torch.cat(list(resumed)), expected[5:])
    assert len(expected.unique()) == 24


def test_set_epoch_repeats_an_order():
    loader = data_loader(range(20), 20)
    first, second = next(iter(loader)), next(iter(loader))
    loader.set_epoch(0)
    assert torch.equal(next(iter(loader)), first)
    assert not torch.equal(first, second)


def test_refusals():
    with pytest.raises(TypeError, match="cannot be split by index"):
        data_loader(iter([1]))
    with pytest.raises(ValueError, match="batch_size=0"):
        data_loader([1], 0)
    with pytest.raises(TypeError, match="own sampler"):
        data_loader([1], sampler=[0])


def test_a_look_at_the_data_on_one_rank_leaves_the_ranks_shuffling_alike(group):
    group.execute("import nbkit; looked_at = nbkit.distributed.data_loader(list(range(40)), 4)")
    group.execute("next(iter(looked_at)); list(looked_at);", ranks=0)
    shares = group.pull("[each for batch in looked_at for each in batch.tolist()]")
    assert sorted(shares[0] + shares[1]) == list(range(40))
    group.execute("del looked_at")


def trained_on(loader, epochs=3, look=lambda when: None, limit=None):
    """The batches of each epoch, and the states between the epochs. `look` is called at several moments."""
    optimizer, seen = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1), []
    look("first")
    for _ in range(epochs):
        for batch in islice(loader, limit):
            look("before a step")
            optimizer.step()
            look("after a step")
            seen.append(batch.tolist())
        look("between epochs")
        seen.append(loader.state_dict())
    return seen


def first_batch_of_a_loop(loader):
    for batch in loader:
        return batch


LOOKS = [
    lambda loader: next(iter(loader)),
    first_batch_of_a_loop,
    lambda loader: list(islice(loader, 2)),
    list,
]


@pytest.mark.parametrize("how", LOOKS)
@pytest.mark.parametrize("moment", ["first", "before a step", "after a step", "between epochs"])
@pytest.mark.parametrize("saved", [{"epoch": 0, "samples": 0}, {"epoch": 1, "samples": 2}])
def test_looking_at_the_data_does_not_change_what_training_gets(how, moment, saved):
    plain, looked_at = data_loader(range(8), 2), data_loader(range(8), 2)
    for loader in plain, looked_at:
        if how is list:  # a whole pass is a look only once the loader has been trained on
            trained_on(loader, 1)
        loader.load_state_dict(saved)
    assert trained_on(looked_at, look=lambda when: when == moment and how(looked_at)) == trained_on(plain)


def test_a_look_between_short_epochs_or_before_set_epoch_keeps_the_place():
    plain, looked_at = data_loader(range(8), 2), data_loader(range(8), 2)

    def look(when):
        return when == "between epochs" and next(iter(looked_at))

    assert trained_on(looked_at, look=look, limit=2) == trained_on(plain, limit=2)
    looked_at.load_state_dict({"epoch": 4, "samples": 6})
    last = next(iter(looked_at))
    looked_at.set_epoch(4)
    assert [each.tolist() for each in looked_at] == [last.tolist()]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_that_takes_a_few_batches_from_each_pass_gets_new_ones(by_hand):
    loader, optimizer = (
        data_loader(range(1000), 4),
        torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1),
    )
    seen = []
    for _ in range(5):
        seen += [next(iter(loader)) for _ in range(3)]
        if not by_hand:
            optimizer.step()
    for _ in range(3):
        seen += islice(loader, 2)
    assert len({tuple(each.tolist()) for each in seen[:15]}) == 15
    assert len({tuple(each.tolist()) for each in seen[15:]}) == 6


def test_a_look_under_a_test_of_the_rank_leaves_the_ranks_shuffling_alike(group):
    def shares():
        loader = data_loader(range(40), 4)
        if torch.distributed.get_rank() == 0:
            next(iter(loader))
        return [each for batch in loader for each in batch.tolist()]

    first, second = group.run(shares)
    assert sorted(first + second) == list(range(40))


def test_epochs_by_hand_get_new_orders_after_an_optimizer_has_used_the_loader():
    loader, weight, firsts = data_loader(range(1000), 250), torch.zeros(1, requires_grad=True), []
    trained_on(loader, 1)
    for _ in range(3):
        for batch in loader:
            weight.sum().backward()
            firsts.append(batch[0].item())
        list(loader)
    plain = data_loader(range(1000), 250)
    assert firsts == [batch[0].item() for _ in range(4) for batch in plain][4:]


def test_a_look_with_a_backward_pass_or_beside_a_kept_iterator_changes_nothing():
    plain, looked_at = data_loader(range(8), 2), data_loader(range(8), 2)
    expected = trained_on(plain)
    next(kept := iter(looked_at))

    def look(when):
        if when == "between epochs":
            (next(iter(looked_at)) * torch.ones(1, requires_grad=True)).sum().backward()

    assert trained_on(looked_at, look=lambda when: when == "after a step" and list(looked_at)) == expected
    del kept
    assert trained_on(looked_at, look=look) == trained_on(plain)


def test_an_iterator_that_is_kept_after_a_look_changes_no_saved_place(group):
    group.execute("""
import nbkit, torch
kept_loader, stepper = nbkit.distributed.data_loader(range(16), 2), torch.optim.SGD([torch.zeros(1)], 0.1)
for _ in kept_loader: stepper.step()
next(kept := iter(kept_loader));""")
    assert group.pull("kept_loader.state_dict()") == [{"epoch": 1, "samples": 0}] * 2
    snapshot = group.snapshot("kept iterator")
    straight = group.pull("[each.tolist() for each in kept_loader]")
    group.restore(snapshot)
    assert group.pull("[batch.tolist() for batch in kept_loader]") == straight
    assert len(straight[0]) == 4
    del group.snapshots["kept iterator"]
    group.execute("del kept_loader, stepper; kept = None")


def test_training_on_different_epochs_is_refused_and_then_goes_right(group):
    def shares():
        loader = data_loader(range(40), 4)
        if torch.distributed.get_rank() == 0:
            list(loader)
        with pytest.raises(RuntimeError, match=r"by rank: \{0: 1, 1: 0\}.*set_epoch\(0\)"):
            trained_on(loader, 1)
        return trained_on(loader, 1)[:-1]

    assert flat(group.run(shares)) == list(range(40))
