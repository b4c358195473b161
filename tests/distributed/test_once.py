import pytest
import torch

import nbkit
from nbkit.distributed import is_main_process, rank_zero_only, rank_zero_print, save_on_master


@rank_zero_only
def answer():
    """The docstring."""
    return 42


@pytest.mark.parametrize(("rank", "is_main"), [("0", True), ("1", False)])
def test_the_launchers_variable_counts_before_a_group_exists(monkeypatch, capsys, rank, is_main):
    monkeypatch.setenv("RANK", rank)
    rank_zero_print("a", "b", sep="-")
    assert (is_main_process(), answer()) == (is_main, 42 if is_main else None)
    assert capsys.readouterr().out == "a-b\n" * is_main
    assert (answer.__name__, answer.__doc__) == ("answer", "The docstring.")


def save_rank(path):
    save_on_master({"rank": nbkit.get_rank()}, path)
    sharded = nbkit.wrap_fsdp(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"model\.weight is sharded"):
        save_on_master({"model": sharded.state_dict()}, path)


def test_save_on_master(group, tmp_path):
    path = tmp_path / "new" / "x.pt"
    group.run(save_rank, path)
    with pytest.raises(Exception, match="pickle"):
        save_on_master({"unpicklable": lambda: None}, path)
    assert torch.load(path) == {"rank": 0}
    assert list(path.parent.iterdir()) == [path]
