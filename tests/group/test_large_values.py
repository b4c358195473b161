"""Sealed memory, views that share, files that are mapped, and noticing what has changed."""

import gc
import os
import resource
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nbkit
from nbkit.errors import RankError
from nbkit.group.codec import blame
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.protocol import recycling, sealed
from nbkit.group.snapshot.taking import _MOST_SOURCE_FILES
from nbkit.group.sync import sender
from nbkit.group.sync.outbound import survey
from tests.conftest import count_descriptors
from tests.group.conftest import eventually, sealed_files

LARGE = 1 << 20  # float32 values


def echo(value):
    return value


@pytest.fixture
def notebook():
    """The namespace that cells take their names from."""
    namespace = vars(sys.modules["__main__"])
    before = set(namespace)
    yield namespace
    for name in namespace.keys() - before:
        del namespace[name]


def test_ranks_share_one_copy_until_they_write_and_give_it_back(group):
    gc.collect()
    before, here = group.run(sealed_files), sealed_files()
    data = {"tensor": torch.rand(4 * LARGE), "array": np.random.rand(2 * LARGE)}
    group.push(data=data)
    first, second = (now - then for now, then in zip(group.run(sealed_files), before, strict=True))
    assert first == second
    assert len(first) == 2
    group.execute("data['tensor'] += 1; data['array'][:] = 0", ranks=1)
    data["array"][0] = -1
    untouched, written = group.pull("data")
    assert torch.equal(untouched["tensor"], data["tensor"])
    assert torch.equal(written["tensor"], data["tensor"] + 1)
    assert (untouched["array"][1:] == data["array"][1:]).all()
    assert untouched["array"][0] >= 0
    assert not written["array"].any()
    untouched["tensor"].zero_()
    assert group.pull("data['tensor'].any().item()", rank=0)
    group.execute("del data['array']")
    assert [len(now & first) for now in group.run(sealed_files)] == [1, 1]
    group.execute("del data")
    assert not any(now & first for now in group.run(sealed_files))
    del untouched, written
    eventually(lambda: sealed_files() <= here)


def use_in_every_way(a, b, c, layer):
    original = a.clone()
    assert torch.equal(a.resize_(2 * LARGE)[:LARGE], original)
    assert torch.add(a, 1, out=b.resize_(0)).shape == (2 * LARGE,)
    b.untyped_storage().resize_(0)
    loader = torch.utils.data.DataLoader(c.view(4, -1), 2, num_workers=1)
    assert torch.equal(torch.cat(list(loader)).flatten(), original)
    assert torch.equal(c.share_memory_(), original)
    model = nbkit.wrap_fsdp(layer)
    model(original[:1024]).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return model


def test_what_arrived_can_be_used_as_any_tensor(group):
    x, layer = torch.rand(LARGE), torch.nn.Linear(1024, 1024)
    trained = group.run(use_in_every_way, x, x.clone(), x.clone(), layer)[0]
    torch.testing.assert_close(trained.weight, layer.weight - x[:1024])
    assert trained.weight.detach().resize_(3 * LARGE).shape == (3 * LARGE,)


@pytest.fixture(params=[0, 1])
def held(request, group):
    """How many more sealed files the ranks may keep open, which they do for the sake of snapshots."""
    group.run(lambda more: sealed.remember_sources(more and len(sealed._sources) + more), request.param)
    yield request.param
    group.run(sealed.remember_sources, _MOST_SOURCE_FILES)


def test_many_small_tensors_cost_no_descriptors_but_those_held_for_snapshots(group, held):
    def grown():
        return max(now - then for now, then in zip(group.run(count_descriptors), before, strict=True))

    pieces = [torch.full((1 + number % 7 * 400,), float(number)) for number in range(10_000)]
    before, files = group.run(count_descriptors), group.run(sealed_files)[0]
    group.push(pieces=pieces)
    assert grown() <= held
    assert len(group.run(sealed_files)[0] - files) == 3
    assert all(map(torch.equal, group.pull("pieces", rank=1), pieces))
    group.execute("del pieces")
    assert grown() <= 0


def use_up_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    sys.modules["__main__"].relent = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_rank_that_is_out_of_descriptors_loses_only_the_call(group):
    group.run(use_up_descriptors)
    try:
        with pytest.raises(RankError, match="too many open files"):
            group.push(data=torch.rand(LARGE))
    finally:
        group.execute("relent()")
    assert group.run(torch.sum, torch.ones(LARGE)) == [LARGE] * 2


def test_a_submitted_value_is_as_it_was_then(group):
    waiting, data = group.submit(time.sleep, 0.2), torch.ones(LARGE)
    later = group.submit(torch.sum, data)
    data.zero_()
    assert (waiting.result(), later.result()) == ([None] * 2, [LARGE] * 2)


VIEWS = [
    lambda t: t[1:],
    lambda t: t.t(),
    lambda t: t[:, 1],
    lambda t: t[::2, 1:],
    lambda t: t[2].view(torch.uint8)[3:],
    lambda t: t[1].expand(3, -1),
    lambda t: t[:0],
    lambda t: t.numpy()[1:, ::2],
    lambda t: t.numpy().T,
]


def add_to_the_last(values):
    values[-1] += 1
    return values


@given(st.lists(st.sampled_from(VIEWS), max_size=3), st.sampled_from([5, 5, 5, LARGE // 4]))
def test_views_share_memory_with_their_base_there_and_back(group, views, rows):
    base = torch.arange(rows * 4.0).reshape(rows, 4)
    sent = [*(view(base) for view in views), base]
    returned = group.run(add_to_the_last, sent)[1]
    for _ in range(2):
        base += 1
        for got, wanted in zip(returned, sent, strict=True):
            assert type(got) is type(wanted)
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)
        returned[-1] += 1


def test_a_tensor_at_an_odd_address_keeps_its_numbers(group):
    raw = bytearray(range(32))
    sent = [
        torch.frombuffer(raw, dtype=torch.uint8),
        torch.frombuffer(raw, dtype=torch.int32, offset=2, count=4),
    ]
    assert group.run(lambda pair: pair[1].tolist(), sent) == [sent[1].tolist()] * 2


def test_a_few_columns_do_not_drag_their_table_along():
    table = torch.rand(1000, 100)
    parcel = ValuePickler().pack([table[:, 0], table[:, 1], table.numpy()[:, 2], table[5]])
    assert sum(map(len, parcel.regions)) == 4 * (3 * 1000 + 100)


def test_a_memmap_travels_as_its_file(group, tmp_path):
    whole = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (3, LARGE))
    assert len(ValuePickler().pack(whole).regions) == 0
    group.push(out=whole[1:, ::-2], plain=np.asarray(whole)[0])
    group.execute("out[rank, 0] = rank + 1; out.flush(); plain[rank] = 7")
    saved = np.load(tmp_path / "out.npy", mmap_mode="r")
    assert (saved[:, -1].tolist(), saved[0, :3].tolist()) == ([0, 1, 2], [7, 7, 0])
    back = group.run(echo, saved[1])[0]
    assert (type(back), back.flags.writeable, back[-1]) == (np.memmap, False, 1)
    group.execute("del out, plain")


@pytest.mark.parametrize("fate", ["private", "deleted", "replaced", "renamed"])
def test_a_memmap_that_differs_from_its_file_is_copied(group, tmp_path, fate):
    np.save(path := tmp_path / "data.npy", np.zeros(3))
    mapped = np.load(path, mmap_mode="c" if fate == "private" else "r+")
    mapped[0] = 5
    assert group.run(len, mapped) == [3, 3]
    if fate != "private":
        path.rename(tmp_path / "old.npy") if fate == "renamed" else path.unlink()
    if fate in ("replaced", "renamed"):
        np.save(path, np.ones(3))
    assert group.run(lambda array: array.tolist(), mapped) == [[5, 0, 0]] * 2


def test_a_mapped_file_that_a_host_lacks_is_named(tmp_path):
    parcel = ValuePickler().pack(np.memmap(tmp_path / "local.bin", np.uint8, "w+", shape=8))
    os.unlink(tmp_path / "local.bin")
    with pytest.raises(FileNotFoundError, match=r"has no .*local\.bin .* np\.array"):
        parcel.load()


def words():
    return [f"word {number}" for number in range(20_000)]


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (words, lambda value: value.__setitem__(-1, "other")),
        (lambda: SimpleNamespace(a={"b": words()}), lambda value: value.a["b"].reverse()),
        (lambda: [{"text": word} for word in words()], lambda value: value[9_999].update(text=1)),
        (lambda: [*words(), torch.zeros(1)], lambda value: value[-1].add_(1)),
        (lambda: [words()] * 20_000, lambda value: value[0].pop()),
        (lambda: (cycle := words(), cycle.append(cycle))[0], lambda value: value.pop(0)),
        (lambda: torch.zeros(9 * LARGE), lambda value: value.numpy().__setitem__(-1, 1)),
        (lambda: torch.zeros(9, 9)[:, 3], lambda value: value[8].add_(1)),
    ],
)
def test_any_edit_of_a_long_value_is_noticed(make, edit):
    value = make()
    before = survey(value, {}).digest
    assert survey(value, {}).digest == before
    edit(value)
    assert survey(value, {}).digest != before


def test_a_slow_check_is_named_once(group, notebook, monkeypatch, capsys):
    notebook.update(corpus=words() * 10, small=[1])
    monkeypatch.setattr(sender, "_SLOW_CHECK_S", 0)
    said = []
    for _ in range(3):
        group.execute("len(corpus), len(small);")
        said.append(capsys.readouterr().err)
    assert said[0] == said[2] == ""
    assert "whether `corpus` has changed" in said[1]
    assert "group.push(corpus=corpus)" in said[1]


def test_a_deeply_nested_value_is_refused_after_few_tries(group, monkeypatch):
    deep = []
    for _ in range(100_000):
        deep = [deep]
    tries, fails = [], blame._fails
    monkeypatch.setattr(blame, "_fails", lambda *args: tries.append(1) or fails(*args))
    with pytest.raises(TypeError, match=r"^deep \(list\) cannot be sent .* nested too deeply"):
        group.push(deep=deep)
    assert len(tries) == 1


def test_the_search_for_what_cannot_be_sent_has_a_time_limit(group, monkeypatch):
    monkeypatch.setattr(blame, "_SEARCH_S", 0)
    with pytest.raises(TypeError, match=r"^held \(list\) cannot be sent .*lock"):
        group.push(held=[[threading.Lock()]])


@pytest.mark.linux("memory files")
def test_a_repeated_push_uses_memory_again_but_never_any_that_a_rank_still_sees(group, monkeypatch):
    monkeypatch.setattr(recycling, "KEPT_S", 600.0)
    tensor, before = torch.zeros(recycling.LEAST_BYTES // 4), sealed_files()
    for number in range(10):
        group.push(repeated=tensor.fill_(number))
        if number == 4:
            group.execute("earlier = repeated[1:]", ranks=1)
        assert group.pull("repeated.min().item(), repeated.max().item()") == [(number, number)] * 2
    assert group.pull("earlier.min().item(), earlier.max().item()", rank=1) == (4, 4)
    assert 2 <= len(sealed_files() - before) <= 4
    group.execute("del repeated; earlier = None")
    monkeypatch.setattr(recycling, "KEPT_S", 0.0)
    eventually(lambda: not sealed_files() - before)
