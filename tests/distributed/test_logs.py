import re
import sys

import nbkit
from nbkit.distributed import log_to_files


def test_prints_reach_the_files_at_once_and_calls_do_not_stack(tmp_path, capsys):
    streams = sys.stdout, sys.stderr
    log_to_files(tmp_path)
    print("first")
    with log_to_files(tmp_path):
        print("second")
        print("oops", file=sys.stderr)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
            "000-rank0.out": "first\n",
            "000-rank0.err": "",
            "001-rank0.out": "second\n",
            "001-rank0.err": "oops\n",
        }
    assert (sys.stdout, sys.stderr) == streams
    assert capsys.readouterr() == ("first\nsecond\n", "oops\n")


def test_numbers_go_on_from_the_highest_and_each_line_gets_one_timestamp(tmp_path):
    (tmp_path / "041-rank0.out").touch()
    with log_to_files(tmp_path, timestamps=True):
        print("a", "b\nc")
    assert re.fullmatch(r"\[[\d :-]{19}\] a b\n\[[\d :-]{19}\] c\n", (tmp_path / "042-rank0.out").read_text())


def test_other_ranks_are_quiet_unless_forced(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with log_to_files(tmp_path, quiet_others=True) as logs:
        print("quiet")
        logs.print("forced")
    assert capsys.readouterr().out == "forced\n"
    assert (tmp_path / "000-rank1.out").read_text() == "quiet\nforced\n"


def test_it_lasts_from_call_to_call_on_ranks(group, tmp_path):
    group.run(lambda: log_to_files(tmp_path) and None)
    group.run(lambda: print("rank", nbkit.get_rank()))
    group.run(lambda: log_to_files(tmp_path).close())
    assert [(tmp_path / f"000-rank{rank}.out").read_text() for rank in (0, 1)] == ["rank 0\n", "rank 1\n"]
