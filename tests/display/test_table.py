import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from nbkit.display import Cell, Line, Page, Table, format_bytes, format_number, progress, sinks, sparkline
from nbkit.display.view import View


def test_user_text_is_inert_in_html_and_in_a_terminal():
    name = "<script>[bold red]x[/]\x1b[2J\n"
    page = Page(Line(Cell(name, "strong")), Table([name], [[name]], "<"))
    console = Console(file=io.StringIO(), width=200)
    console.print(page.terminal())
    assert "<script>" not in page.html()
    assert console.file.getvalue().count("[bold red]x[/]\\x1b[2J\\n") == 3
    assert len(page.text().splitlines()) == 3


def test_wide_characters_keep_columns_aligned():
    assert Page(Table(["a", "b"], [["損失", "1"], ["loss", "2"]], "<>")).text() == "a     b\n損失  1\nloss  2"


@given(st.lists(st.floats(), max_size=200))
def test_a_sparkline_takes_any_floats(values):
    cell = sparkline(values)
    assert len(cell.text) == min(sum(map(math.isfinite, values)), 16)
    assert "nan" not in cell.html()


@given(st.floats(-1e300, 1e300))
def test_a_number_keeps_four_digits(value):
    assert math.isclose(float(format_number(value).replace(",", "")), value, rel_tol=6e-4)


def test_a_size_that_rounds_up_moves_to_the_next_unit():
    assert format_bytes(2**20 - 1) == "1.0 MiB"


def test_a_log_file_gets_periodic_lines_and_the_final_frame(monkeypatch, capsys):
    class Progress(View):
        def text(self):
            return "table"

        def log_line(self):
            return f"line at {progress.monotonic()}"

    monkeypatch.setenv("NBKIT_LIVE", "1")
    sink = sinks.StreamSink()
    for now in (0, 5, 11, 12, 22):
        monkeypatch.setattr(progress, "monotonic", lambda now=now: now)
        sink.frame("key", Progress(), final=now == 22)
    assert capsys.readouterr().out == "line at 11\ntable\n"


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({}, [10, 20, 1000, 1010, 1200, 9000, 9599]),
        ({"first_at_once": True}, [0, 10, 20, 1000, 1010, 1200, 9000, 9599]),
        ({"slows_down": True}, [10, 20, 1000, 1200, 9000, 9600]),
    ],
)
def test_lines_of_progress_keep_their_interval(monkeypatch, options, written):
    now, lines = [0], []
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    log = progress.ProgressLog(lines.append, **options)
    for now[0] in (0, 9, 10, 19, 20, 1000, 1010, 1200, 9000, 9599, 9600):
        log.offer(lambda: str(now[0]))
    assert list(map(int, lines)) == written


def test_a_forced_line_of_progress_comes_at_once_but_is_not_repeated():
    lines = []
    log = progress.ProgressLog(lines.append)
    for line in ("a", "a", None, "b"):
        log.offer(lambda line=line: line, force=True)
    assert lines == ["a", "b"]
