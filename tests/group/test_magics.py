"""The magics, the stop button and the debugger, in a real kernel."""

import os

import psutil
import pytest

from nbkit.group import completion
from nbkit.group.controller import hangs
from tests.group.conftest import eventually
from tests.kernel import LONG_S


@pytest.mark.usefixtures("long_hold")
def test_load_ext_registers_the_magics_and_two_notebooks_coexist(kernel, fresh_kernel):
    fresh_kernel.run("%load_ext nbkit")
    assert "nbkit.start" in fresh_kernel.run("%ranks 1", raises="GroupError").traceback
    fresh_kernel.run("import nbkit; nbkit.set_determinism(); a = nbkit.start(1, devices='cpu', name='a')")
    cell = fresh_kernel.run("import torch; b = nbkit.start(2, devices='cpu', name='b')")
    assert "set_determinism" in cell.stdout
    assert "--group" in fresh_kernel.run("%ranks 1", raises="GroupError").traceback
    cell = fresh_kernel.run("%%ranks 1 --group b\nworld_size, torch.are_deterministic_algorithms_enabled()")
    assert cell.text == "(2, True)\n"
    assert kernel.run("%ranks nbkit.all_reduce_mean(rank)").text == "0.5\n"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("1", "1\n"),
        ("[0]  # the first", "0\n"),
        *((each, "[rank 0] 0\n[rank 1] 1\n") for each in ("0 1", "0-1", "")),
    ],
)
@pytest.mark.usefixtures("long_hold")
def test_selecting_ranks(kernel, line, text):
    assert kernel.run(f"%%ranks {line}\nrank").text == text


def test_usage_mistakes(kernel):
    assert "no rank 5" in kernel.finish(kernel.send("%%ranks 5\nrank")).text
    assert "--fast is not understood" in kernel.finish(kernel.send("%%ranks --fast\nrank")).text


def test_line_magic(kernel):
    assert kernel.run("%ranks --ranks 1 f'{rank}$x'").text == "'1$x'\n"
    assert kernel.run("%ranks rank;").text == ""
    assert "2 ranks over gloo" in kernel.run("%ranks").displays[0]["text/html"]


def test_ipython_syntax_works_on_a_rank(kernel):
    kernel.run("timed = 41")
    cell = kernel.run("%%ranks 0\n!echo from-a-shell\n%time answer = timed + 1\nanswer")
    assert "from-a-shell" in cell.stdout
    assert cell.displays == [{"text/plain": "42"}]


@pytest.fixture
def patient_tab(kernel):
    """A rank's first answer imports jedi, and has it read torch's sources."""
    with kernel.patched(completion, _PATIENCE_S=LONG_S):
        yield


def rank_process(kernel, rank):
    return psutil.Process(int(kernel.run(f"group.pids[{rank}]").text))


def completed(kernel, code):
    reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
    return [code[: reply["cursor_start"]] + match for match in reply["matches"]]


RANKS_OWN = """%%ranks
import torch
only_on_ranks, table = torch.nn.Sequential(torch.nn.Linear(1, 1)), {"alpha": 1, "beta": 2}
layers = list(only_on_ranks)
def fit(data, learning_rate=0.1):
    "Fits the ranks' way."
if rank: only_on_1 = {"gamma": 3}"""


@pytest.mark.parametrize("magic", ["%%ranks\nx = ", "%ranks --now "])
@pytest.mark.parametrize(
    ("typed", "rest"),
    [
        ("only_on_r", "anks"),
        ("only_on_ranks.named_ch", "ildren"),
        ("torch.randperm", ""),
        ('table["al', "pha"),
        ('only_on_1["ga', "mma"),
        ("fit(1, learning_r", "ate="),
        ("layers[0].in_f", "eatures"),
        ("only_on_ranks[0].in_f", "eatures"),
        ("fit(in_the_notebook.bit_l", "ength"),
    ],
)
@pytest.mark.usefixtures("patient_tab")
def test_tab_offers_each_completion_once_and_nothing_else(kernel, magic, typed, rest):
    kernel.run(RANKS_OWN)
    kernel.run("in_the_notebook, table = 3, {'also stale': 1}")
    assert [each.rstrip('"]') for each in completed(kernel, magic + typed)] == [magic + typed + rest]


def test_tab_knows_the_ranks_names_under_another_magic(kernel):
    kernel.run(RANKS_OWN)
    assert completed(kernel, code := "%%time\n%%ranks\nonly_on_r") == [code + "anks"]


@pytest.mark.usefixtures("patient_tab")
def test_tab_and_shift_tab_answer_during_a_background_run(kernel):
    kernel.run(RANKS_OWN)
    kernel.run(
        "%%ranks --background\nimport time\nmade_by_the_run = {'delta': 1}\nprint('go')\ntime.sleep(300)"
    )
    try:
        code = '%%ranks --now\nmade_by_the_run["de'
        kernel.until(lambda: [each.rstrip('"]') for each in completed(kernel, code)] == [code + "lta"])
        shown = kernel.client.inspect("%%ranks --now\nfit(", reply=True, timeout=60)["content"]
        assert "Fits the ranks' way." in shown["data"]["text/plain"]
        assert not kernel.client.inspect("fit(", reply=True, timeout=60)["content"]["found"]
        assert completed(kernel, "x = only_on_r") == []
    finally:
        kernel.run("group.interrupt(); group.futures[-1].exception(60);")


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "dist.barrier() if rank else time.sleep(600)",
        "list(torch.utils.data.DataLoader([600], None, collate_fn=time.sleep, num_workers=1))",
    ],
)
@pytest.mark.usefixtures("long_hold")
def test_the_stop_button_keeps_state(kernel, code):
    process = rank_process(kernel, 0)
    cell = kernel.send(f"%%ranks\nimport time\nsaved = {code!r}\nprint('running')\n{code}")
    kernel.until(lambda: "running" in cell.text)
    process.suspend()  # so that the cell cannot end between the clicks
    try:
        kernel.manager.interrupt_kernel()
        kernel.manager.interrupt_kernel()  # a double click is one request
    finally:
        process.resume()
    assert kernel.finish(cell).traceback.startswith("KeyboardInterrupt: The ranks stopped.")
    assert kernel.run("%ranks print(saved, nbkit.all_reduce_mean(rank))").stdout == f"{code} 0.5\n"


@pytest.mark.usefixtures("long_hold")
def test_an_interrupt_while_idle_harms_nothing(kernel):
    kernel.manager.interrupt_kernel()
    eventually(lambda: kernel.finish(kernel.send("pass")).error is None)
    assert kernel.run("%ranks nbkit.all_reduce_mean(rank)").text == "0.5\n"


def test_a_rank_stuck_in_c_is_named_and_a_second_interrupt_ends_it(kernel):
    process = rank_process(kernel, 1)
    with kernel.patched(hangs, ANSWER_S=LONG_S):  # the note is given once, with the answers to one poll
        cell = kernel.send(
            "%%ranks\nimport hashlib\nspared = rank\ndist.barrier()\n"
            "if rank: print('running'); hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"
        )
        kernel.until(lambda: "running" in cell.text)
        before = process.cpu_times().user
        eventually(lambda: process.cpu_times().user > before + 0.2)  # it has got from the print into C
        kernel.manager.interrupt_kernel()
        kernel.until(lambda: "stuck in C code: rank 1 (at cell" in cell.text)
        kernel.manager.interrupt_kernel()
    assert "ended rank 1 on your second interrupt" in kernel.finish(cell).traceback
    assert kernel.run("print(group.pull('spared', rank=0)); group.restart()").stdout == "0\n"


def test_a_slow_rank_is_named_but_not_failed(kernel):
    flag = kernel.cwd / "go-on"
    cell = kernel.send(
        f"%%ranks\nimport os, time\n"
        f"while rank and not os.path.exists({str(flag)!r}): time.sleep(0.05)\ndist.barrier()"
    )
    kernel.until(lambda: "rank 0 waits in barrier (cell" in cell.text)
    assert "line 4) for rank 1; rank 1 runs at cell" in cell.text
    flag.touch()
    assert kernel.finish(cell).error is None
    assert cell.text.strip() == ""


def test_breakpoint_while_a_peer_waits(kernel):
    cell = kernel.send(
        "%%ranks\ndef inspect_me(secret):\n    if rank: breakpoint()\n    dist.barrier()\ninspect_me(6)"
    )
    assert kernel.answer("p secret * 7") == "(Pdb rank 1) "
    kernel.answer("continue")
    assert kernel.finish(cell).error is None
    assert "42" in cell.stdout


@pytest.mark.usefixtures("long_hold")
def test_leaving_the_debugger_is_no_error(kernel):
    cell = kernel.send("%%ranks\nif rank: breakpoint()\ndist.barrier()\nprint('went on')")
    kernel.answer("q")
    assert kernel.finish(cell).error is None
    assert "you left the debugger" in cell.stdout
    assert "went on" not in cell.stdout.rpartition("\n->")[2].partition("\n")[2]
    assert kernel.run("%ranks nbkit.all_reduce_mean(rank)").text == "0.5\n"


def test_debug_after_an_error(kernel):
    assert "nothing to debug" in kernel.run("group.run(int)\ngroup.debug()", raises="GroupError").traceback
    kernel.run("def divide(by):\n    return 1 / by")
    kernel.run("%ranks divide(1 - rank); dist.barrier()", raises="RankError")
    cell = kernel.send("group.debug()")
    assert kernel.answer("p 'by is', by") == "(Pdb rank 1) "
    kernel.answer("quit")
    assert kernel.finish(cell).error is None
    assert "('by is', 0)" in cell.stdout
    assert "return 1 / by" in cell.stdout


def test_percent_debug_opens_the_users_frame_on_the_rank(kernel):
    kernel.run("def reduce_badly(tensor):\n    dist.all_reduce(tensor if rank == 0 else 'no tensor')")
    kernel.run("%ranks reduce_badly(torch.ones(1) * rank)", raises="RankError")
    cell = kernel.send("%debug")
    assert kernel.answer("p 'tensor is', tensor") == "(Pdb rank 1) "
    kernel.answer("where")
    kernel.answer("quit")
    assert kernel.finish(cell).error is None
    assert "('tensor is', tensor([1.]))" in cell.stdout
    assert "nbkit/group" not in cell.stdout
    kernel.run("(lambda mine: 1 / 0)(7)", raises="ZeroDivisionError")
    cell = kernel.send("%debug")
    assert kernel.answer("quit") == "ipdb> "
    kernel.finish(cell)


def test_a_background_cell_leaves_the_kernel_free_and_keeps_its_own_output(kernel):
    cell = kernel.run(
        """%%ranks --background
import time
print("<b>begun</b>")
log = nbkit.MetricLogger()
for step in log.log_every(range(10_000), header="behind"):
    log.update(loss=step)
    time.sleep(0.02)"""
    )
    kernel.run("job = Out[max(Out)]")
    kernel.until(lambda: len({u["text/plain"] for u in cell.updates if "loss" in u["text/plain"]}) > 2)
    assert (
        kernel.run(
            "print(job.done(), 'log_every' in str(group.stacks()) or 'sleep' in str(group.stacks()))"
        ).stdout
        == "False True\n"
    )
    assert "busy" in kernel.run("group.execute('1')", raises="GroupError").traceback
    assert (
        kernel.run("group.interrupt(); print(type(job.exception(60)).__name__)").text == "KeyboardInterrupt\n"
    )
    kernel.until(lambda: "KeyboardInterrupt" in cell.text)
    assert "&lt;b&gt;begun" in cell.displays[0]["text/html"]


def test_a_rank_that_holds_the_gil_is_named_while_others_wait(kernel):
    os.mkfifo(gate := kernel.cwd / "gate")
    cell = kernel.send(
        f"%%ranks\nimport ctypes\nif rank: ctypes.PyDLL(None).open({bytes(gate)}, 0)\ndist.barrier()"
    )
    kernel.until(lambda: "rank 1 gives no answer" in cell.text)
    gate.open("w").close()
    assert kernel.finish(cell).error is None


def test_using_the_group_on_a_rank_says_what_to_use(kernel):
    message = kernel.run("%%ranks\ngroup.size", raises="TypeError").traceback
    assert "group (Group) cannot be sent" in message
    assert "use torch.distributed" in message
