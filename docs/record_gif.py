"""Records the README's GIF in real JupyterLab: ``python -m docs.record_gif``."""

import io
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image

from tests.lab import open_lab

CELLS = [
    "import nbkit\ngroup = nbkit.start(2)",
    "%%ranks --background\n%run examples/train.py --lr 20  # a plain torchrun script",
    "group.pause(step=1200)    # the loss has spiked\ngroup.restore(step=600)   # rewind the running script",
    "%ranks nbkit.training.set_lr(optimizer, 2e-3)   # main()'s own optimizer\ngroup.resume()",
]
SECONDS_AFTER = {1: 0, 2: 2.5, 3: 7}
HIDDEN = ".jp-cell-toolbar, .jp-Notebook-footer, .jp-Cell:nth-child(1 of .jp-Cell) { display: none }"


def record(lab):
    lab.run(0)
    lab.page.add_style_tag(content=HIDDEN)
    box = lab.page.locator(".jp-CodeCell").nth(1).bounding_box() | {"height": 740}
    for index, seconds in SECONDS_AFTER.items():
        lab.start(index)
        until = None
        while until is None or time.monotonic() < until:
            yield Image.open(io.BytesIO(lab.page.screenshot(clip=box))).convert("RGB"), time.monotonic()
            lab.page.wait_for_timeout(300)
            if until is None and lab.page.evaluate("window.cellDone"):
                until = time.monotonic() + seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(__file__).parents[1] / "examples", Path(folder, "examples"))
        with open_lab(Path(folder), CELLS, 980, 1100) as session:
            frames, times = zip(*record(session), strict=True)
    # It plays at twice the speed, and rests on the last frame.
    durations = [
        500 * (after - before) for before, after in zip(times, [*times[1:], times[-1] + 6], strict=True)
    ]
    path = Path(__file__).with_name("nbkit.gif")
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=True)
