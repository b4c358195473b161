"""The same notebook under papermill and nbconvert."""

import subprocess
import sys

import nbformat
import pytest

START = "import time, nbkit\ngroup = nbkit.start(2, devices='cpu')"
TRAIN = """%%ranks --background
logger = nbkit.MetricLogger()
for step in logger.log_every(range(10**6)):
    logger.update(loss=1 / (1 + step))
    time.sleep(0.01)
    if step >= globals().get("last", step + 1):
        break
assert not (rank and fails), "planted"
open(f"ended-{rank}", "w").close()
"""
STEER = "%%ranks --now\nlast = step + 200"


def write_notebook(path, *cells):
    parameters = nbformat.v4.new_code_cell("fails = False", metadata={"tags": ["parameters"]})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    code = [parameters, *map(nbformat.v4.new_code_cell, cells), nbformat.v4.new_markdown_cell("The end.")]
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), path)


def job(folder, *words):
    return subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True)


def test_nbconvert_waits_for_a_run_that_later_cells_have_steered(tmp_path):
    write_notebook(tmp_path / "run.ipynb", START, TRAIN, STEER)
    ended = job(tmp_path, "nbconvert", "--execute", "--to", "notebook", "run.ipynb")
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("ended-*"))) == 2
    assert "loss" in ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("last", "complaint"), [(STEER, "rank 1 raised AssertionError: planted"), ("group.pause()", "run paused")]
)
def test_papermill_fails_with_a_background_run(tmp_path, last, complaint):
    write_notebook(tmp_path / "run.ipynb", START, TRAIN, last)
    ended = job(tmp_path, "papermill", "run.ipynb", "out.ipynb", "-p", "fails", "True", "--no-progress-bar")
    assert ended.returncode == 1
    assert complaint in ended.stderr


def test_a_notebook_that_is_only_in_memory_waits_in_its_background_cell(tmp_path):
    from nbclient import NotebookClient

    cells = [START, "%%ranks --background\ntime.sleep(1); open(f'ended-{rank}', 'w').close()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(list(tmp_path.glob("ended-*"))) == 2
