"""Records the README's GIF in real JupyterLab: ``python -m docs.record_gif``."""

import io
import tempfile
import time
from pathlib import Path

from PIL import Image

from tests.lab import open_lab

SET_UP = """import time, nbkit, torch
group = nbkit.start(2)
def train(steps):
    for x in log.log_every(torch.randn(steps, 64, 8, device=device), header="train"):
        miss = model(x) - x.sum(1, keepdim=True)
        loss = miss.square().mean()
        loss.backward(); optimizer.step(); optimizer.zero_grad()
        log.update(loss=loss, accuracy=(miss.abs() < 1).float().mean())
        time.sleep(0.01)
group.execute("model = nbkit.wrap_fsdp(torch.nn.Linear(8, 1))")
group.execute("optimizer = torch.optim.SGD(model.parameters(), 2e-3)")
group.execute("log = nbkit.MetricLogger()")"""
CELLS = [
    SET_UP,
    "%%ranks\ntrain(300)\nif rank == 1: optimizer.zero_grads()   # a typo on one rank",
    "%%ranks\ntrain(300)                             # the same model goes on",
]


def record(lab):
    lab.run(0)
    lab.page.add_style_tag(content=".jp-cell-toolbar, .jp-Notebook-footer { display: none }")
    for index in (1, 2):
        others = f".jp-Cell:not(:nth-child({index + 1} of .jp-Cell)) {{ display: none }}"
        style = lab.page.add_style_tag(content=others)
        box = lab.page.locator(".jp-CodeCell").nth(index).bounding_box() | {"height": 660}
        lab.start(index)
        linger = None
        while linger is None or time.monotonic() < linger:
            yield Image.open(io.BytesIO(lab.page.screenshot(clip=box))).convert("RGB"), time.monotonic()
            lab.page.wait_for_timeout(150)
            if linger is None and lab.page.evaluate("window.cellDone"):
                linger = time.monotonic() + 2.5
        style.evaluate("style => style.remove()")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), CELLS, 920, 1000) as session:
        frames, times = zip(*record(session), strict=True)
    durations = [
        1000 * (after - before) for before, after in zip(times, [*times[1:], times[-1] + 2], strict=True)
    ]
    path = Path(__file__).with_name("nbkit.gif")
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=True)
