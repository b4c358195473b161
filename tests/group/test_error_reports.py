"""How a rank's errors, warnings and stops read in a notebook."""

import re

import pytest

import nbkit
from nbkit.errors import RankError


def next_number(kernel):
    return int(kernel.run("len(In)").text)


def test_a_traceback_is_coloured_and_keeps_its_words(kernel):
    cell = kernel.run(
        "%%ranks\ndef f(x):\n    return x / 0  # <b>\nif rank: f('a' and 1)", raises="RankError"
    )
    (coloured,) = cell.error["traceback"]
    for part in ("ZeroDivisionError", "cell ", "return", "f\x1b"):
        assert re.search(rf"\x1b\[3\dm{part}", coloured), part
    assert cell.traceback == f"RankError: {cell.error['evalue']}"


def test_warnings_and_printed_tracebacks_name_cells_as_the_notebook_does(kernel):
    number = next_number(kernel)
    kernel.run("import warnings\ndef careful():\n    warnings.warn('from the notebook')")
    cell = kernel.run("""%%ranks 0
import traceback
warnings.warn("from the ranks")
careful()
try: 1 / 0
except Exception: traceback.print_exc()""")
    assert f"cell {number + 1}, line 3: UserWarning: from the ranks" in cell.stderr
    assert f"cell {number}, line 3: UserWarning: from the notebook" in cell.stderr
    assert f'File "cell {number + 1}", line 5' in cell.stderr


def test_stop_says_where_each_rank_was(kernel):
    number = next_number(kernel)
    cell = kernel.send(
        "%%ranks\nimport time\nif rank: print('one'); time.sleep(600)\nprint('zero'); time.sleep(500)"
    )
    kernel.until(lambda: "one" in cell.text and "zero" in cell.text)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).traceback.splitlines()[:7] == [
        "KeyboardInterrupt: The ranks stopped.",
        "rank 0 was at",
        f"  cell {number}, line 4",
        "    print('zero'); time.sleep(500)",
        "rank 1 was at",
        f"  cell {number}, line 3",
        "    if rank: print('one'); time.sleep(600)",
    ]


@pytest.mark.parametrize("code", ["x = (", "if rank:\nx = 1", "return 1", "x = 'open"])
def test_a_cell_that_is_not_python_shows_its_line_alone(group, code):
    with pytest.raises(RankError, match=r"(Syntax|Indentation)Error") as caught:
        group.execute(code)
    assert not re.search(r"repaired|intact|\.py|<ranks", str(caught.value))
    assert len(str(caught.value).splitlines()) <= 4


def test_a_syntax_error_from_running_code_is_an_ordinary_error(group):
    with pytest.raises(RankError, match=r"(?s)SyntaxError.*eval\('\('\).*intact"):
        group.execute("eval('(')")


def test_an_error_at_an_instruction_without_a_line_costs_no_rank(group):
    """An interrupt can land on such a jump."""

    def fail():
        raise KeyError("planted")

    def call_without_lines():
        fail.__code__ = fail.__code__.replace(co_linetable=b"\xff" * 8)
        fail()

    with pytest.raises(nbkit.errors.RankError, match=r"(?s)planted.* line \d+, in fail"):
        group.run(call_without_lines)
