"""An exported script, under torchrun, leaves what its notebook leaves in a real kernel."""

import json
from pathlib import Path

import pytest
import torch

from tests.export.notebooks import ONE_THREAD, exported, torchrun
from tests.kernel import Kernel

COURSE = Path(__file__).parents[2] / "notebooks"
SAVE = "%ranks nbkit.training.save_weights(model, 'weights.pt')"


@pytest.fixture(scope="module")
def own_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("export"), ONE_THREAD) as kernel:
        yield kernel


def run_both(kernel, folder, cells):
    """The folders in which the notebook and its script have run, the report, and the script's output."""
    notebook, script = folder / "notebook", folder / "script"
    notebook.mkdir()
    script.mkdir()
    report, _ = exported(script, cells)
    kernel.run(f"%reset -f\n%cd {notebook}")
    for cell in cells:
        kernel.run(cell)
    return notebook, script, report, torchrun(script)


def assert_same_weights(notebook, script):
    want, got = (torch.load(folder / "weights.pt") for folder in (notebook, script))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["01_first_group", "04_video_grids", "08_toolbox"])
def test_the_courses_training_notebooks_give_the_same_weights(own_kernel, tmp_path, name):
    cells = json.loads((COURSE / f"{name}.ipynb").read_text())["cells"]
    cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    notebook, script, report, _ = run_both(own_kernel, tmp_path, [*cells[:-1], SAVE, cells[-1]])
    assert "Not carried over" not in report
    assert_same_weights(notebook, script)


TRAIN_PY = '''%%writefile train.py
import sys, torch, torch.distributed as dist
"""It joins and leaves the group, and ends with sys.exit."""
dist.init_process_group("gloo")
from_script = float(sys.argv[2]) + dist.get_rank(), "lr" in globals(), __name__
dist.destroy_process_group()
sys.exit(0)
'''
AS_PEOPLE_WRITE = [
    "%matplotlib inline\nimport functools, json, os, tempfile, time\nimport numpy as np, torch\n"
    "import nbkit as nk\nimport nbkit\nos.environ['FLAVOUR'] = 'mint'\nnk.set_determinism()",
    "with open('before_start.txt', 'a') as file:\n    file.write('once')",
    "group = nk.start(2, start_method='forkserver')\nlr, rank, seen = 0.5, 8, {}\nlora = rank * 2",
    "%%ranks\nseen = {'lora': lora, 'rank': rank, 'flavour': os.environ['FLAVOUR']}\n"
    "torch.manual_seed(rank); lr = lr / 2  # the ranks' own from here on",
    # The notebook draws numbers between two of the ranks' draws, and some only for itself.
    "torch.manual_seed(7)\nunused = torch.randn(3)\nnet = torch.nn.Linear(2, 2)\nnotebooks_lr = lr\nlr = 9.0",
    "def scaled(by):\n    return by * scale\nlater = functools.partial(scaled, 2)",
    "scale = int('3')\nsize = nbkit.get_world_size()",
    "folder = tempfile.mkdtemp(dir='.')\nnoise = np.random.default_rng().random(3)\nkept = {'noise': noise}",
    "log = open('log.txt', 'w')\nlog.write(f'{lr} {scale}')\nlog.close()\nprint('said once')",
    "%%time\n%%ranks --background\nmodel = nbkit.wrap_fsdp(net)\n"
    "sgd = torch.optim.SGD(model.parameters(), lr)\n"
    "seen |= {'lr': (lr, notebooks_lr), 'size': size, 'later': later(), 'draw': torch.rand(1).item()}\n"
    "seen['alike'] = len(set(nbkit.distributed.all_gather((folder, kept['noise'].sum())))) == 1\n"
    "seen['deterministic'] = torch.are_deterministic_algorithms_enabled()",
    "group.futures[-1].result()",
    "def train(steps, data):\n    global taken\n    data += rank\n    for taken in range(steps):\n"
    "        model(data * torch.rand(2)).sum().backward(); sgd.step(); sgd.zero_grad()\n    return rank",
    "data, taken = torch.ones(2), 'mine'\nfor steps in (1, 2):\n    ranks = group.run(train, steps, data)\n"
    "    %ranks seen['taken'] = taken\n    open('loop.txt', 'a').write(f'{ranks} {data} {taken};')",
    "group.push(lr=lr + 1)\ngroup.execute('seen[\"pushed\"] = lr')\ngroup.submit(train, 1, data).result()",
    "%%ranks 1\ntime.sleep(0.5)\nopen('slow.txt', 'a').write('''one\nrank''')",
    "%%ranks\n%time seen['read'] = open('slow.txt').read()\n"
    "for group in sgd.param_groups: seen['group'] = group['lr']",
    TRAIN_PY,
    "%%ranks\n%run train.py --rate {lr}\nseen['script'] = from_script",
    "!echo {scale} >> shell.txt",
    "model = group.pull('model', rank=0)\ntorch.save(model.state_dict(), 'weights.pt')",
    "with open('seen.txt', 'a') as file:\n    json.dump([group.pull('seen'), seen, group.size], file)",
    "group",
    "group.close()\nnk.set_determinism(False)",
]


def test_a_notebook_as_people_write_them_gives_the_same_files(own_kernel, tmp_path):
    notebook, script, report, output = run_both(own_kernel, tmp_path, AS_PEOPLE_WRITE)
    assert_same_weights(notebook, script)
    want, got = ({path.name: path.read_text() for path in each.glob("*.txt")} for each in (notebook, script))
    assert got == want
    assert len(want) == 6
    assert output.count("said once") == 1
    assert [line[:9] for line in report.splitlines()[2:]] == ["- Cell 23"]  # the late set_determinism


def test_the_model_inside_a_scripts_main_is_there_for_later_cells(own_kernel, tmp_path):
    program = """%%writefile train.py
import sys, torch
def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(2)).sum().backward(); optimizer.step()
sys.exit(main())
"""
    start = "import nbkit\ngroup = nbkit.start(2, start_method='forkserver')"
    cells = [start, program, "%ranks model = None", "%%ranks\n%run train.py", "%ranks optimizer.step()"]
    notebook, script, report, _ = run_both(own_kernel, tmp_path, [*cells, SAVE, "group.close()"])
    assert "Not carried over" not in report
    assert_same_weights(notebook, script)


def test_a_group_in_a_with_block_gives_the_same_weights(own_kernel, tmp_path):
    cell = """
from nbkit import start
import torch
def train(rate):
    torch.manual_seed(0)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    net(torch.ones(2) * rank).sum().backward()
    torch.optim.SGD(net.parameters(), rate).step()
    return net
with start(2, start_method="forkserver") as ranks:
    torch.save(ranks.run(train, 0.5)[1].state_dict(), "weights.pt")
"""
    notebook, script, report, _ = run_both(own_kernel, tmp_path, [cell])
    assert "Not carried over" not in report
    assert_same_weights(notebook, script)
