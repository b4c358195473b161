"""Scripts written for torchrun, under `%run` or pasted into a cell."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

from nbkit.errors import RankError
from nbkit.group.controller import machine
from tests.kernel import LONG_S

pytestmark = pytest.mark.usefixtures("long_hold")

TRAIN = """
import argparse, json, os, sys
import torch, torch.distributed as dist
from layers import Net

def predict():
    return model(torch.ones(1, 4)).item() * scale

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int)
    parser.add_argument("--out")
    args = parser.parse_args()
    inherited = sorted({"leftover", "device", "model"} & set(globals()))
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, scale = torch.nn.parallel.DistributedDataParallel(Net()), 1
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(args.steps):
        sgd.zero_grad()
        model(torch.full((1, 4), 0.1 + int(os.environ["LOCAL_RANK"]) / 5)).square().sum().backward()
        sgd.step()
    if os.environ["RANK"] == "0":
        with open(args.out, "w") as file:
            json.dump([predict(), inherited, __file__, sys.argv[:3], sys.path[0]], file)
    dist.destroy_process_group()
    sys.exit(0)
"""
LAYERS = "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(4, 1)\n"


@pytest.fixture
def write(kernel):
    def write(name, source):
        path = kernel.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    yield write
    kernel.run("%ranks model = leftover = args = 0; del model, leftover, args")


def shown(kernel, code):
    return kernel.run(code).text.strip()


def test_a_script_does_what_it_does_under_torchrun_and_leaves_its_variables(kernel, write):
    write("my job/train.py", TRAIN)
    write("my job/layers.py", LAYERS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "my job/train.py", "--steps", "3", "--out", "want.json"]
    subprocess.run(command, cwd=kernel.cwd, check=True, capture_output=True)
    kernel.run("%ranks leftover = 'mine'")
    for out in "first.json", "again.json":
        assert kernel.run(f"%%ranks\n%run 'my job/train.py' --steps 3 --out {out}  # quick").text == ""
        assert (kernel.cwd / out).read_text() == (kernel.cwd / "want.json").read_text()
    want = json.loads((kernel.cwd / "want.json").read_text())[0]
    assert shown(kernel, "%ranks scale = 2; leftover, device.type, predict()") == str(
        ("mine", "cpu", 2 * want)
    )
    assert shown(kernel, "group.pull('model', rank=1)(torch.ones(1, 4)).item()") == str(want)


def test_each_run_imports_the_modules_beside_its_own_script_afresh(kernel, write):
    for folder in "one", "two":
        write(f"{folder}/main.py", "import options\nseen = options.SEEN")
        write(f"{folder}/options.py", f"import sys\nSEEN = {folder!r}, sys.argv[1:]")
    write("options.py", "SEEN = 'the notebook'")
    kernel.run("%ranks import options")
    for folder, word in ("one", "a"), ("one", "b"), ("two", "c"):
        assert shown(kernel, f"%%ranks\n%run {folder}/main {word}\nseen") == str((folder, [word]))
    assert shown(kernel, "%ranks __import__('options').SEEN") == "'the notebook'"


def test_a_module_runs_with_its_package(kernel, write):
    write("pack/__init__.py", "")
    write("pack/parts.py", "NUMBER = 1")
    write("pack/__main__.py", "import sys\nfrom .parts import NUMBER\nfound = NUMBER, __name__, sys.argv[1:]")
    assert shown(kernel, "%%ranks\n%run -m pack -i pack/p*.py '*'\nfound") == str(
        (1, "__main__", ["-i", "pack/parts.py", "*"])
    )
    write("pack/parts.py", "NUMBER = 22")
    assert shown(kernel, "%%ranks\n%run -m pack\nfound[0]") == "22"
    assert "No module named absent" in kernel.run("%ranks %run -m absent", raises="RankError").traceback


@pytest.mark.parametrize("option", ["", "-i", "-t"])
def test_a_scripts_error_is_a_rank_error(kernel, write, option):
    write(
        "fails.py", "import os\nreached = os.environ['RANK']\nif reached == '1':\n    raise KeyError('typo')"
    )
    with kernel.patched(machine, GRACE_S=LONG_S):
        report = kernel.run(f"%ranks %run {option} fails.py", raises="RankError").traceback
    assert "rank 1 raised KeyError: 'typo'" in report
    assert "fails.py, line 4" in report
    assert shown(kernel, "group.pull('reached', rank=0)") == "'0'"


def test_a_bad_exit_status_a_missing_file_and_bad_syntax_are_errors(kernel, write):
    write("quits.py", "raise SystemExit(2)")
    write("broken.py", "x = = 1")
    for name, words in (
        ("quits.py", "SystemExit: 2"),
        ("absent.py", "absent.py"),
        ("broken.py", "SyntaxError"),
    ):
        assert words in kernel.run(f"%ranks %run {name}", raises="RankError").traceback


def test_a_script_leaves_the_process_fit_for_the_next_cell(kernel, write):
    write(
        "rude/main.py",
        """
        import builtins, multiprocessing, os, sys, torch
        multiprocessing.set_start_method("spawn")
        builtins.print = lambda *args, **options: None
        os.chdir("/")
        os.environ.update(RANK="9", RUDE="1")
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        """,
    )
    look = """%%ranks 1
import os, sys
print(os.getcwd(), os.environ["RANK"], os.environ.get("RUDE"), sys.argv, sys.path[0], "__file__" in globals())
torch.ones(1, requires_grad=True) * 2"""
    before = shown(kernel, look)
    kernel.run("%%ranks\n%run rude/main.py\n%run rude/main.py")
    assert shown(kernel, look) == before


def test_a_script_with_a_byte_order_mark_and_windows_line_ends_runs(kernel):
    (kernel.cwd / "saved.py").write_bytes("\ufeffword = 'é'\r\n".encode())
    assert shown(kernel, "%%ranks\n%run saved.py\nword") == "'é'"


def test_a_pasted_script_parses_no_arguments_and_may_exit(kernel):
    cell = kernel.run("""%%ranks
import argparse, sys
print(argparse.ArgumentParser().parse_args())
sys.exit(0)
print("never")""")
    assert cell.text == "Namespace()\n"


@pytest.mark.usefixtures("long_grace")
def test_init_process_group_joins_and_says_once_what_it_ignored(group, capsys):
    def join():
        dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=dist.get_rank(), world_size=2)
        dist.all_reduce(total := torch.ones(1))
        dist.destroy_process_group()
        return total.item()

    assert group.run(join) == group.run(join) == [2, 2]
    assert capsys.readouterr().err.count("asked for backend 'nccl' and another address") == 1
    with pytest.raises(RankError, match="world_size=8, but this is rank 0 of 2"):
        group.run(lambda: dist.init_process_group("gloo", world_size=8))
