"""What a user sees and clicks in JupyterLab."""

import time

from playwright.sync_api import expect

from tests.lab import open_lab
from tests.programs import require

CELLS = [
    "import itertools, time, nbkit, torch\ngroup = nbkit.start(2, devices='cpu')",
    "dashboard = nbkit.watch_memory(group, interval=0.3)\ndashboard",
    """%%ranks
log, held = nbkit.MetricLogger(), []
for step in log.log_every(itertools.count(), header="endless"):
    if step < 400:
        held.append(torch.ones(1 << 17))
    log.update(loss=1 / (1 + step))
    torch.distributed.barrier()
    time.sleep(0.05)""",
    "%ranks 'sum', nbkit.all_reduce_mean(rank) * world_size, len(held) > 0",
    "%%ranks\nsecret = 6\nif rank: breakpoint()\ntorch.distributed.barrier()",
    "%ranks --ranks 0 nbkit.show_video(torch.rand(2, 3, 32, 16, 16), format='mp4')",
    "dashboard.stop()",
]


def changes(page, read, times=3):
    seen, deadline = set(), time.monotonic() + 60
    while len(seen) < times and time.monotonic() < deadline:
        seen.add(read())
        page.wait_for_timeout(100)
    return len(seen) >= times


def test_a_session_in_jupyterlab(tmp_path):
    require("chromium")
    expect.set_options(timeout=60_000)
    with open_lab(tmp_path, CELLS) as lab:
        page = lab.page
        lab.run(0)
        memory = lab.run(1)
        expect(memory.get_by_role("button", name="Reset peaks")).to_be_visible()

        table = lab.start(2)
        expect(table).to_contain_text("loss")
        assert changes(page, table.inner_text)
        resident = memory.locator("th").all_inner_texts().index("resident")
        assert changes(page, memory.locator("tbody tr").first.locator("td").nth(resident).inner_text)
        assert table.locator("table").count() == 1

        page.locator("[data-command='notebook:interrupt-kernel']").first.click()
        lab.finish()
        expect(table).to_contain_text("The ranks stopped.")
        expect(lab.run(3)).to_contain_text("('sum', 1.0, True)")

        debugger = lab.start(4)
        prompt = debugger.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
        for command in ("p secret * 7", "continue"):
            prompt.fill(command)
            prompt.press("Enter")
            expect(debugger).to_contain_text("42")
        lab.finish()

        video = lab.run(5).locator("video")
        assert changes(page, lambda: video.evaluate("video => video.currentTime"))

        lab.run(6)
        final = table.locator("table").inner_text()
        lab.save_and_reload()
        assert lab.output(2).locator("table").inner_text() == final
        expect(lab.output(1)).to_contain_text("rank 1")
        expect(lab.output(5).locator("video")).to_be_attached()
