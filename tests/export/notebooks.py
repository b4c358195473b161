"""Writing, exporting and running notebooks."""

import json
import os
import subprocess
import sys

from nbkit.export.command import export

ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "NBKIT_LIVE": "0"}


def write_notebook(path, cells):
    """A cell is a text of code, or a dict of the fields that differ from such a cell's."""
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [code | ({"source": cell} if isinstance(cell, str) else cell) for cell in cells]
    path.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    return path


def exported(folder, cells):
    """The report and the script."""
    report = export(write_notebook(folder / "a.ipynb", cells), folder / "job.py")
    return report, (folder / "job.py").read_text()


def torchrun(folder):
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run(
        [sys.executable, *command, "job.py"],
        cwd=folder,
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{done.stderr[-6000:]}\n{(folder / 'job.py').read_text()}"
    return done.stdout
