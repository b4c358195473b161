"""Runs the Python of the tutorial and of each guide, block by block, in a real kernel. `make docs` calls it.

A comment before a block says what else to do: `raises NAME`, `not run` or `restart the kernel`.
"""

import re
import shutil

import pytest

from tests.docs import DOCS
from tests.kernel import Kernel

PAGES = [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]
BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```python\n((?s:.*?))```")
SHOWN = {
    "tutorial": ["[rank 1] I am rank 1\nThe sum is 3.0", "your variables are intact", "hold the best trial"],
    "run-a-script": ["0.05", "parameters"],
    "steer-a-run": ["set_lr(optimizer, 1e-3)'", "weight_decay"],
    "loss-spiked": ["training state is back at step", "on rank 1 at step 3"],
    "rank-died": ["SIGKILL", "the ranks are back at step"],
    "try-several-rates": ["3 of 3", "by hand, 0.03"],
    "run-is-slow": ["for rank 0"],
    "out-of-memory": ["graphs kept alive by `losses`"],
    "repeat-a-result": ["Not repeatable", "Drifted"],
    "hand-it-on": ["Wrote first_group.py", "[0.5, 0.5]"],
}
"""What a page's text says that its cells will show."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    shutil.copytree(DOCS.parent / "examples", tmp_path / "examples")
    shutil.copytree(DOCS.parent / "notebooks", tmp_path / "notebooks", ignore=lambda *_: ["outputs"])
    blocks, cells = BLOCK.findall(page.read_text()), []
    assert blocks[0][0] == "", "A guide opens with code that works."
    with Kernel(tmp_path, {"CUDA_VISIBLE_DEVICES": ""}) as kernel:
        for note, code in blocks:
            if note == "restart the kernel":
                kernel.manager.restart_kernel()
                kernel.client.wait_for_ready(120)
            if note != "not run":
                error = note.removeprefix("raises ") if note.startswith("raises ") else None
                cells.append(kernel.run(code, raises=error))
    shown = "\n".join(cell.text + (cell.traceback if cell.error else "") for cell in cells)
    assert [words for words in SHOWN.get(page.stem, ()) if words not in shown] == [], shown
    assert "nbkit could not" not in shown
