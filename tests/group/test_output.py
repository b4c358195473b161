"""Rule 3: output goes to the cell that asked."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit.errors import RankError
from nbkit.group.caller import _WAITING
from nbkit.group.output.console import Console
from nbkit.group.output.merge import Merger
from nbkit.group.output.screen import Screen


def ordered(kernel, code):
    """Run a cell as nbval would, so that the result does not depend on timing."""
    kernel.run("import os; os.environ['NBKIT_LIVE'] = '0'")
    try:
        return kernel.run(code)
    finally:
        kernel.run("os.environ['NBKIT_LIVE'] = '1'")


def test_what_is_alike_is_shown_once(kernel):
    cell = ordered(
        kernel, "%%ranks\nprint('start é')\nprint('a', rank)\nprint('b', rank)\nprint('end', end='')"
    )
    assert cell.stdout == "start é\n[rank 0] a 0\n[rank 0] b 0\n[rank 1] a 1\n[rank 1] b 1\nend\n"


def test_warnings_logging_and_c_level_writes_arrive(kernel):
    cell = ordered(
        kernel,
        """%%ranks
import ctypes, logging, os, warnings
warnings.warn("careful")
logging.getLogger("mine").warning("logged")
os.write(1, b"raw \\xff\\n")
ctypes.CDLL(None).printf(b"from C");""",
    )
    assert cell.stdout == "raw \ufffd\nfrom C\n"
    assert cell.stderr.count("UserWarning: careful") == cell.stderr.count("logged") == 1


def test_a_half_written_line_is_shown_until_it_is_whole(kernel, tmp_path):
    flag = tmp_path / "seen"
    cell = kernel.send(
        f"""%%ranks 0
import os, time
print("half", end="")
while not os.path.exists({str(flag)!r}): time.sleep(0.02)
print(" and whole")"""
    )
    kernel.until(lambda: "half" in cell.text)
    flag.touch()
    assert kernel.finish(cell).text == "half and whole\n"
    assert cell.displays == []


def test_output_arrives_while_the_cell_runs(kernel):
    flag = kernel.cwd / "seen"
    cell = kernel.send(
        f"""%%ranks
import os, time, tqdm.auto
if rank: print("early")
for _ in tqdm.auto.trange(2, desc="bar", disable=bool(rank)):
    while not os.path.exists({str(flag)!r}): time.sleep(0.02)"""
    )
    kernel.until(lambda: "[rank 1] early" in cell.stdout and "[rank 0] bar:   0%" in cell.text)
    flag.touch()
    kernel.finish(cell)
    assert cell.text.count("bar:") == 1
    assert "bar: 100%" in cell.stdout
    assert cell.stderr == ""


def test_displays_and_figures_keep_their_place(kernel):
    cell = ordered(
        kernel,
        """%%ranks
import matplotlib.pyplot as plt
from IPython.display import HTML
print("before")
display(HTML("<i>same</i>"))
print("after")
plt.plot([0, rank]);""",
    )
    kinds = [o["text"] if "text" in o else sorted(o["data"])[0] for o in cell.outputs]
    assert "".join(kinds) == "before\ntext/htmlafter\n[rank 0]\nimage/png[rank 1]\nimage/png"


def test_display_handles_and_clear_output(kernel):
    assert kernel.run("%ranks display('old', display_id=True).update('new')").text == "'new'\n"
    code = "%%ranks\nfrom IPython.display import clear_output\nprint('gone'); clear_output(); print('kept')"
    assert ordered(kernel, code).text == "kept\n"


def test_a_flood_keeps_the_notebook_small_and_loses_nothing(kernel):
    cell = kernel.run("%%ranks\nfor line in range(100_000): print('line', line, 'of', rank)")
    assert len(json.dumps(cell.outputs)) < 30_000
    assert len(cell.messages) < 500
    assert "line 0 of" in cell.stdout
    assert "line 99999 of" in cell.displays[-1]["text/plain"]
    lines = Path(cell.text.partition("all output is in ")[2].split()[0]).read_text().splitlines()
    for rank in (0, 1):
        own = [line for line in lines if line.startswith(f"[rank {rank}]")]
        assert own == [f"[rank {rank}] line {number} of {rank}" for number in range(100_000)]


def test_one_table_for_all_ranks_and_its_last_frame_after_an_error(kernel):
    cell = kernel.run(
        """%%ranks
log = nbkit.MetricLogger()
for step in log.log_every(range(9), header="train"):
    log.update(score=1000.0 * (rank + 1))
    dist.barrier()
    assert step < 5""",
        raises="RankError",
    )
    (table,) = cell.displays
    assert "1500" in table["text/plain"].replace(",", "")


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=8), min_size=1, max_size=4))
def test_merging_keeps_each_ranks_lines_in_order(streams):
    merger = Merger(range(len(streams)))
    for rank, lines in enumerate(streams):
        for line in lines:
            merger.add(rank, line, None, now=0)
    merged = list(merger.take())
    assert [[line for line, ranks in merged if rank in ranks] for rank in range(len(streams))] == streams


def test_nested_progress_bars_leave_only_their_last_state():
    screen, lines = Screen(), []
    for step in range(3):
        for piece in (f"\router {step}", "\n", f"\rinner {step}", "\x1b[A"):
            lines += screen.feed(piece, now=0)
    assert (lines, screen.unfinished()) == ([], ["outer 2", "inner 2"])
    assert screen.finish() == ["outer 2", "inner 2"]


def watch(screen, pieces, gap_s):
    """The lines that are finished while these pieces arrive, with a gap after each."""
    lines = []
    for index, piece in enumerate(pieces):
        lines += screen.feed(piece, index * gap_s) + screen.settle((index + 1) * gap_s)
    return lines


@pytest.mark.parametrize("gap_s", [0.001, 10])
def test_each_epochs_bar_is_finished_while_the_next_one_runs(gap_s):
    pieces = [f"\repoch {epoch}: {done}" for epoch in range(20) for done in ("0%", "50%", "100%\n")]
    screen = Screen()
    assert watch(screen, pieces[:-1], gap_s) == [f"epoch {epoch}: 100%" for epoch in range(19)]
    assert screen.unfinished() == ["epoch 19: 50%"]


@pytest.mark.parametrize("gap_s", [0.001, 10])
@pytest.mark.parametrize("piece_length", [7, 1000])
def test_a_display_of_several_rows_is_never_finished_in_part(gap_s, piece_length):
    erase = "\r\x1b[2K" + "\x1b[1A\x1b[2K" * 2
    frames = [erase + "printed\n" * (step == 2) + f"a {step}\nb {step}\nc {step}" for step in range(1, 6)]
    pieces = [each[at : at + piece_length] for each in frames for at in range(0, len(each), piece_length)]
    screen = Screen()
    screen.feed("a 0\nb 0\nc 0", now=0)  # nothing tells the first frame from plain lines
    assert watch(screen, pieces, gap_s) == ["printed"]
    assert screen.unfinished() == ["a 5", "b 5", "c 5"]


def test_output_that_cannot_be_shown_does_not_cost_the_run(group, capsys):
    with mock.patch.object(Console, "display", side_effect=OSError("disk full")):
        group.execute("import time; display(1); time.sleep(0.3); display(2); finished = True")
    assert capsys.readouterr().err.count("could not show some output: OSError('disk full')") == 1
    assert group.pull("finished") == [True, True]


def test_a_display_that_is_not_json_is_an_ordinary_error(group):
    code = "from IPython.display import JSON\nclass Odd: pass\ndisplay(JSON({'odd': Odd()}))"
    with pytest.raises(RankError, match="cannot be displayed, as it is not JSON"):
        group.execute(code)
    assert group.alive


def test_a_notebook_bar_is_drawn_as_text(kernel):
    cell = kernel.run("%%ranks 0\nfrom tqdm.notebook import trange\nfor _ in trange(10, display=True): pass")
    assert "10/10" in cell.text


def test_a_preview_from_one_rank_never_goes_back_in_time(kernel):
    cell = kernel.run(
        """%%ranks
import time
for step in range(30):
    if rank == 0:
        nbkit.show_video(torch.zeros(1, 3, 1, 4, 4), key="live", title=f"step={step}")
    time.sleep(0.06)"""
    )
    steps = [int(re.search(r"step=(\d+)", update["text/plain"])[1]) for update in cell.updates]
    assert steps == sorted(steps)
    assert "step=29" in cell.text


@pytest.mark.usefixtures("long_hold")
def test_a_background_cell_keeps_its_text_and_does_not_resend_pictures_with_a_table(kernel):
    cell = kernel.run(
        """%%ranks --background
import time
from IPython.display import HTML, Markdown
for epoch in range(25):
    print("epoch", epoch)
    display(Markdown(f"*note {epoch}*"))
    if epoch < 3:
        display(HTML(f"<i>picture {epoch}</i>" + " " * 3_000_000))
log = nbkit.MetricLogger()
for step in log.log_every(range(40)):
    log.update(loss=step)
    time.sleep(0.05)
print("the end")"""
    )
    kernel.run("Out[max(Out)].result(120)")
    kernel.until(lambda: "the end" in cell.text and "40/40" in cell.text)
    assert all(f"epoch {epoch}\n*note {epoch}*" in cell.text for epoch in range(25))
    log = cell.displays[0]["text/html"]
    assert re.findall(r"picture \d|was dropped", log) == ["was dropped", "picture 1", "picture 2"]
    assert max(len(update["text/html"]) for update in cell.updates if "loss" in update["text/plain"]) < 20_000


@pytest.mark.usefixtures("long_hold")
def test_odd_keys_and_broken_text_are_shown_as_a_kernel_would(kernel):
    cell = kernel.run(
        "%%ranks\nimport numpy\nfrom IPython.display import HTML, JSON\n"
        "display(JSON({numpy.int64(1): numpy.ones(1)}), HTML('a\\ud800'))"
    )
    assert cell.displays[0]["application/json"] == {"1": [1.0]}
    assert cell.displays[1]["text/html"] == "a?"


@given(cuts=st.lists(st.integers(0, 120), max_size=6).map(sorted))
def test_control_codes_never_show_wherever_the_text_is_cut(cuts):
    text = (
        "\x1b[?25l\x1b]0;title\x07\x1b(Bone\x1b[K\n\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\x1b7\n"
        "\x1b[31mred\x1b[0m\x1b[2J\x1b[1;1H\x07\n\x1b[?25h"
    )
    screen, lines = Screen(), []
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        lines += screen.feed(text[start:end], 0)
    assert lines + screen.finish() == ["one", "link", "\x1b[31mred\x1b[0m"]


def test_a_rich_progress_display_leaves_only_its_last_frame(kernel):
    cell = kernel.run("""%%ranks 0
import rich.console, rich.progress, time
terminal = rich.console.Console(force_terminal=True, color_system=None)
with rich.progress.Progress(console=terminal, auto_refresh=False) as progress:
    tasks = [progress.add_task(name, total=5) for name in ("alpha", "beta", "gamma")]
    for step in range(5):
        for task in tasks:
            progress.advance(task)
        progress.refresh()
        time.sleep(step == 1)  # a slow step
""")
    assert "\x1b" not in cell.text
    assert re.findall(r"(\w+) .* (\d+)%", cell.stdout)[-3:] == [
        (name, "100") for name in ("alpha", "beta", "gamma")
    ]
    assert " 40%" not in cell.stdout


def test_a_call_within_a_call_leaves_its_table_and_figure_alone(kernel):
    cell = ordered(
        kernel,
        """%%ranks 0
import matplotlib.pyplot as plt
displays, log = nbkit.display.get_sink(), nbkit.MetricLogger()
plt.plot([0, 1])
for epoch in range(2):
    for step in log.log_every(range(2), header=f"epoch {epoch}"):
        log.update(loss=10 * epoch + step)
        with displays.set_aside():
            assert not plt.get_fignums()
            displays.end_call()
assert len(plt.gca().lines) == 1""",
    )
    assert sum("image/png" in each for each in cell.displays) == 1
    assert re.search(r"epoch 0 +0.50*\nepoch 1 +10.50*\n", cell.text)


TABLES = {
    "print": "print(f'metric value\\nsamples 256\\nloss {rank}\\nend')",
    "pandas": "import pandas; print(pandas.DataFrame({'value': [256, rank, 3]}, ['samples', 'loss', 'end']))",
    "rich": """import rich.table
table = rich.table.Table("metric", "value")
table.add_row("samples", "256"); table.add_row("loss", str(rank)); rich.print(table)""",
}


@pytest.mark.parametrize("code", TABLES.values(), ids=TABLES)
def test_a_printed_table_stays_whole_where_ranks_differ(kernel, code):
    lines = ordered(kernel, f"%%ranks\nprint('same\\ntoo')\n{code}\nprint('after')").stdout.splitlines()
    assert (lines[:2], lines[-1]) == (["same", "too"], "after")
    half = len(table := lines[2:-1]) // 2
    assert [line[:8] for line in table] == ["[rank 0]"] * half + ["[rank 1]"] * half
    assert sum("samples" in line for line in table) == sum("loss" in line for line in table) == 2


def test_a_program_that_redirects_its_descriptor_gets_its_own_text(group, tmp_path):
    group.execute(
        f"""import os
kept = os.dup(1)
with open({str(tmp_path / "out")!r}, "w") as file:
    os.dup2(file.fileno(), 1); print("a\\nb"); os.dup2(kept, 1); os.close(kept)
del file""",
        ranks=0,
    )
    assert (tmp_path / "out").read_text() == "a\nb\n"


@pytest.mark.parametrize(("postfix", "label"), [("1", ""), ("rank", "[rank 0, one of 2] ")])
def test_nested_bars_leave_one_line_each_for_all_ranks(kernel, postfix, label):
    cell = ordered(
        kernel,
        f"""%%ranks
import time, tqdm.auto
for epoch in tqdm.auto.trange(2, desc="outer"):
    for _ in tqdm.auto.trange(3, desc=f"inner {{epoch}}", postfix={{"loss": {postfix}}}):
        time.sleep(0.01 + 0.02 * rank)""",
    )
    titles = [line.partition(": 100%")[0] for line in cell.text.strip().splitlines()]
    assert titles == [f"{label}inner 0", f"{label}inner 1", "outer"]


def test_a_rank_clears_only_its_own_output(kernel):
    cell = kernel.run("""%%ranks
import time
from IPython.display import clear_output
for step in range(2 if rank else 4):
    clear_output(wait=True); print("rank", rank, "step", step); display(f"shown {rank} {step}")
    time.sleep(0 if rank else 0.3)""")
    assert sorted(re.findall(r"step \d|shown \d \d", cell.text)) == [
        "shown 0 3",
        "shown 1 1",
        "step 1",
        "step 3",
    ]


@pytest.mark.usefixtures("long_hold")
def test_capture_gets_all_of_a_long_output(kernel):
    cell = kernel.run(
        "%%capture caught\n%%ranks\nfor line in range(900): print(line, end='\\n' * (line < 899))"
    )
    assert cell.text == ""
    kernel.run("assert (caught.stdout.split(), caught.stderr) == (list(map(str, range(900))), '')")


@pytest.mark.usefixtures("long_hold")
def test_the_last_result_is_the_ranks_own(kernel):
    kernel.run("%%ranks\nfor _ in range(3): pass\n[rank + 40]")
    kernel.run("'the notebook has one too'")
    assert ordered(kernel, "%ranks print(_[0] - rank)").stdout == "40\n"
    kernel.run("%ranks import weakref; big = torch.ones(3); gone = weakref.ref(big); big")
    assert kernel.run("%ranks del big; gone() is None").text == "True\n"


@pytest.mark.parametrize("option", ["", "--background"])
def test_a_display_handle_is_updated_from_a_later_cell(kernel, option):
    first = kernel.run(f"%%ranks {option}\nhandle = display('old', display_id=True)")
    second = kernel.run("%%ranks\nhandle.update(f'new {rank}'); display('other', display_id=True);")
    kernel.until(lambda: "new 0" in first.text and "new 1" in first.text)
    assert "old" not in first.text
    assert second.text.removeprefix(f"{_WAITING}\n") == "'other'\n"


@pytest.mark.parametrize("option", ["", "--background"])
def test_a_queued_cell_updates_a_display_that_is_slow_to_be_drawn(kernel, option):
    kernel.run("""import time, unittest.mock
from nbkit.group.output.cell import CellOutput
def slowly(self, *args, draw=CellOutput._draw, **options): time.sleep(0.5); draw(self, *args, **options)
slow = unittest.mock.patch.object(CellOutput, "_draw", slowly); slow.start();""")
    try:
        first = kernel.run("%%ranks --background\ntime.sleep(0.5); handle = display('old', display_id=True)")
        second = kernel.run(f"%%ranks {option}\nhandle.update('new')")
        kernel.run("group.futures[-1].result();")
    finally:
        kernel.run("slow.stop();")
    kernel.until(lambda: "new" in first.text + second.text)
    assert ("old" in first.text, "new" in first.text, "new" in second.text) == (False, True, False)
