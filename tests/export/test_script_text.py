"""What the script says, what the report names, and which files the command refuses."""

import ast
import subprocess
import sys

import pytest

from nbkit.export.command import export
from tests.export.notebooks import exported, write_notebook

START = "import nbkit, torch\ngroup = nbkit.start(2)"


def code_of(script):
    return ast.unparse(ast.parse(script))


def test_a_simple_notebook_becomes_a_plain_script(tmp_path):
    cells = [
        {"cell_type": "markdown", "source": ["# Title\n", "Some words."]},
        f"{START}\nLR = 0.25  # tuned",
        "def train(steps):\n    pass",
        "group.run(train, 3)",
        "%%ranks 0\nprint(LR)",
        *("group.metrics", "%ranks", "%%ranks\nLR", "print(LR)", "!nvidia-smi", "train?", "group.close()"),
    ]
    report, script = exported(tmp_path, cells)
    assert code_of(script).split("\n") == [
        "import nbkit, torch",
        "import nbkit",
        "rank, world_size, _, device, _ = nbkit.init_distributed()",
        "LR = 0.25",
        "",
        "def train(steps):",
        "    pass",
        "train(3)",
        "nbkit.distributed.barrier()",
        "if rank == 0:",
        "    print(LR)",
        "nbkit.distributed.barrier()",
    ]
    assert "# # Title\n# Some words.\n" in script
    assert "# tuned" in script
    assert report.endswith(f"torchrun --standalone --nproc-per-node=2 {tmp_path / 'job.py'}")


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("group.restore(step=3, name='b')", "group.restore"),
        ("sweep = group.sweep(print, {'lr': [1]})", "group.sweep"),
        ("for lr in (1, 2):\n    group.restore()\n    group.run(print, lr)", "group.restore"),
        ("group.snapshot().save('out')", "group.snapshot"),
        ("group.metrics.export('a.csv')", "group.metrics"),
        ("%%ranks --now\nlr = 1", "visited a run"),
        ("%ranks --now lr = 1", "visited a run"),
        ("!pip install timm", "Install the packages"),
        ("%pip install -q timm", "Install the packages"),
        ("!python -m nbkit export a.ipynb job.py", "each rank would do again"),
        ("import subprocess as sp; subprocess.run(['torchrun', 'job.py'])", "each rank would do again"),
        ("%%bash\nrm x", "%%bash"),
        ("%%ranks\n%timeit print()", "%timeit"),
        ("%%ranks\nfor x in", "not valid"),
        ("await thing()", "not valid"),
        ("%%ranks first\nprint()", "not a choice of ranks"),
        ("torch.set_grad_enabled(False)", "did not reach the ranks"),
        ("nbkit.set_determinism()", "did not reach the ranks"),
        ({"source": "1 / 0", "metadata": {"tags": ["raises-exception"]}}, "raises-exception"),
    ],
)
def test_what_cannot_be_carried_over_is_named_and_left_out(tmp_path, cell, reason):
    report, script = exported(tmp_path, [START, cell])
    (line,) = report.splitlines()[2:]
    assert line.startswith("- Cell 2, ")
    assert "is left out" in line
    assert reason in line
    assert f"# {line}\n" in script
    assert "# LEFT OUT." in script
    assert code_of(script).replace("\nimport subprocess as sp", "").endswith("nbkit.init_distributed()")


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["best = group.sweep(print, []).best", "%%ranks\nprint(best)"], "It needs `best`, from cell 2"),
        (["%%ranks\nprint(scope.loss)"], "`scope`, which no cell assigns"),
        (["%%ranks\nfor _ in range(2): pass\n5", "%ranks lr = _ / 100"], "`_`, which in a notebook"),
        (["group = nbkit.start(4)"], "started other ranks"),
        (["w = torch.ones(1)", "%ranks w.add_(1)", "group.push(w=w)"], "no longer resets it"),
        (
            ["def get():\n    open('a', 'a').write('x')\nx = get()", "%ranks print(x)"],
            "repeats its writes",
        ),
        ([{"source": "%ranks print()", "outputs": [{"ename": "KeyboardInterrupt"}]}], "KeyboardInterrupt"),
        ([{"source": "a = 1", "execution_count": 5}, {"source": "b = 1", "execution_count": 2}], "run after"),
    ],
)
def test_what_may_go_differently_is_named(tmp_path, cells, reason):
    assert reason in exported(tmp_path, [START, *cells])[0].splitlines()[-1]


def test_an_optimizers_group_is_not_the_notebooks(tmp_path):
    cell = "def rates(sgd):\n    return [group.get('lr') for group in sgd.param_groups]"
    report, script = exported(tmp_path, [START, cell])
    assert "Not carried over" not in report
    assert "def rates" in code_of(script)


def test_the_folder_and_variables_are_set_on_every_rank(tmp_path):
    _, script = exported(tmp_path, ["%cd -q 'my runs'\n%env SEED=1"])
    assert code_of(script) == "import os\nos.chdir('my runs')\nos.environ.update({'SEED': '1'})"


def test_markdown_stays_a_comment(tmp_path):
    text = 'a\rraise SystemExit\x0cb\x00 """ \\\n中文 \ud83d\u2028c\r\n-*- coding: nonsense -*-'
    _, script = exported(
        tmp_path, [{"cell_type": "markdown", "source": text}, {"cell_type": "raw", "source": "?"}]
    )
    assert ast.parse((tmp_path / "job.py").read_bytes()).body == []
    assert "# 中文" in script


def test_future_imports_come_first(tmp_path):
    _, script = exported(tmp_path, [START, "%%ranks\nfrom __future__ import annotations\nx: Unknown = 1"])
    compile(script, "job.py", "exec")
    assert code_of(script).startswith("from __future__ import annotations")


def test_a_bom_and_crlf_change_nothing(tmp_path):
    cells = [START, "%%ranks 0\ntext = '''a\nb'''"]
    _, script = exported(tmp_path, cells)
    path = write_notebook(tmp_path / "a.ipynb", [cell.replace("\n", "\r\n") for cell in cells])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    export(path, tmp_path / "job.py")
    assert (tmp_path / "job.py").read_text() == script
    assert "text = 'a\\nb'" in code_of(script)


def test_only_an_unedited_export_is_replaced(tmp_path):
    _, script = exported(tmp_path, ["a = 1"])
    assert "a = 2" in exported(tmp_path, ["a = 2"])[1]
    for text in ("print('mine')\n", script.replace("a = 1", "a = 3")):
        (tmp_path / "job.py").write_text(text)
        with pytest.raises(FileExistsError, match="--force"):
            exported(tmp_path, ["a = 2"])
        assert (tmp_path / "job.py").read_text() == text
    export(tmp_path / "a.ipynb", tmp_path / "job.py", force=True)
    assert "a = 2" in (tmp_path / "job.py").read_text()
    with pytest.raises(ValueError, match=r"such as train\.py"):
        export(tmp_path / "a.ipynb", tmp_path / "a.ipynb", force=True)


def test_the_command_refuses_what_is_no_notebook(tmp_path):
    (tmp_path / "job.py").write_text("print()")
    command = [sys.executable, "-m", "nbkit", "export", "job.py", "other.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("job.py is not a Jupyter notebook")
    assert not (tmp_path / "other.py").exists()
