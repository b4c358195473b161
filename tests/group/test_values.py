import importlib.util
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit.errors import RankError
from nbkit.group.codec.needs import cell_needs
from nbkit.group.selection import select_ranks
from tests.group import training

DTYPES = [torch.float64, torch.bfloat16, torch.uint8, torch.bool, torch.complex64, torch.int64]
VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t[1:],
    lambda t: t[:, ::2],
    lambda t: t.expand(2, -1, -1),
    torch.sum,
]


def echo(value):
    return value


@given(st.integers(0, 4), st.integers(0, 4), st.sampled_from(DTYPES), st.sampled_from(VIEWS))
def test_tensors_round_trip(group, rows, columns, dtype, view):
    tensor = view(torch.arange(rows * columns).reshape(rows, columns).to(dtype))
    for result in group.run(echo, tensor):
        torch.testing.assert_close(result, tensor, rtol=0, atol=0)


def test_other_values_round_trip(group):
    weight = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    weight.tag = "mine"
    frozen = np.arange(3)
    frozen.flags.writeable = False
    sent = [
        weight,
        weight,
        torch.eye(2).to_sparse(),
        np.ones((2, 3)).T,
        frozen,
        torch.ones(1, requires_grad=True) * 2,
    ]
    first, tied, sparse, array, read_only, computed = group.run(echo, sent)[1]
    assert first is tied
    assert (type(first), first.requires_grad, first.tag) == (torch.nn.Parameter, False, "mine")
    assert torch.equal(sparse.to_dense(), torch.eye(2))
    assert (array.shape, array.flags.writeable, read_only.tolist()) == ((3, 2), True, [0, 1, 2])
    assert (computed.item(), computed.requires_grad) == (2, False)


def test_values_are_copies(group):
    tensor = torch.zeros(2).share_memory_()
    group.push(copied=tensor)
    group.execute("copied += rank + 1; assert not copied.is_shared(); copied.clone().resize_(9)")
    assert [each.tolist() for each in group.pull("copied")] == [[1, 1], [2, 2]]
    assert tensor.tolist() == [0, 0]
    assert group.pull("copied", rank=0).resize_(100).shape == (100,)


def test_a_function_from_a_module_that_ranks_cannot_import(group, tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("FACTOR = 3\ndef triple(x): return FACTOR * x")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    monkeypatch.setitem(sys.modules, "loose", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert group.run(module.triple, 2) == [6, 6]


def test_keywords_may_have_any_name(group):
    assert group.run(dict, fn=1, self=2) == [{"fn": 1, "self": 2}] * 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_wrapped_model_arrives_plain_and_whole(group, kind, tmp_path):
    group.run(training.set_up, kind)
    group.execute("import torch\nwith torch.no_grad(): model(torch.ones(1, 6))")
    model, expected = group.pull("model", rank=1), training.make_model()
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert torch.equal(model(torch.ones(6)), expected(torch.ones(6)))
    model.load_state_dict(expected.state_dict())
    torch.save(model, tmp_path / "model.pt")
    group.run(training.step, 0)


def test_what_cannot_be_sent_is_named_before_anything_runs(group, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model[0].extras = {"guard": threading.Lock()}
    with pytest.raises(TypeError, match=r"^net\.0\.extras\['guard'\] \(lock\) cannot be sent to the ranks"):
        group.run(lambda net: (tmp_path / "ran").touch(), net=model)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(TypeError, match="a group belongs to the notebook"):
        group.push(handle=group)


def test_what_cannot_come_back_is_named(group):
    group.execute("import threading; stuck = {'ok': 1, 'guard': threading.Lock()}")
    with pytest.raises(RankError, match=r"stuck\['guard'\] \(lock\) cannot be sent to the notebook"):
        group.pull("stuck")
    with pytest.raises(RankError, match="'nowhere' is not defined"):
        group.pull("nowhere", rank=0)
    with pytest.raises(ValueError, match="no rank 2"):
        group.pull("stuck", rank=2)


@pytest.mark.parametrize("choice", ["4", "-1", "2-1", "a", "0;1", "[]", "0-99999999999", 4, []])
def test_bad_rank_choices(choice):
    with pytest.raises(ValueError, match="rank"):
        select_ranks(choice, 4)


@pytest.mark.parametrize(
    ("code", "required"),
    [
        ("a = 1; a", set()),
        ("a += 1", {"a"}),
        ("a = a + b", {"a", "b"}),
        ("if c: a = 1\na", {"a", "c"}),
        ("if c: a = 1\nelse: a = 2\na", {"c"}),
        ("for a in c: a\n", {"c"}),
        ("for a in c: pass\na", {"a", "c"}),
        ("def f(a): return a + b", {"b"}),
        ("[a for a in c]", {"c"}),
        ("import a.b; a.b", set()),
        ("with c as (a, *b): a, b", {"c"}),
        ("try: a = c\nexcept E as e: e\na", {"a", "c", "E"}),
    ],
)
def test_the_names_that_a_cell_needs(code, required):
    assert cell_needs(code, "<cell>", {}).required == required
