"""The memory widget on four cards, through pynvml. NVML numbers the stand-in's cards in reverse."""

import pytest
import torch

import nbkit
from nbkit.monitor.memory import nvml
from nbkit.runtime import set_numa_affinity
from tests.programs import require

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]
MIB = 2**20
FILL = """
import torch
kept = torch.empty((rank + 1) * 2**30, dtype=torch.uint8, device=device)
torch.empty(3 * 2**30, dtype=torch.uint8, device=device); None
"""


@pytest.fixture(scope="module")
def four():
    with nbkit.start(name="four", start_method="forkserver") as group:
        yield group


def test_each_rank_is_shown_with_its_own_card(four):
    others = [card.used_bytes for card in reversed(nvml.all_cards())]
    four.execute(FILL)
    with nbkit.watch_memory(four) as dashboard:
        dashboard.refresh()
        for rank, sample in enumerate(dashboard.samples):
            held = (rank + 1) * 1024 * MIB
            assert sample.allocated_bytes == pytest.approx(held, abs=MIB)
            assert sample.peak_bytes == pytest.approx(held + 3072 * MIB, abs=MIB)
            assert sample.card.used_bytes - others[rank] == held + 3072 * MIB
        busy = [line.split()[-1] for line in dashboard.snapshot().text().splitlines()[2:]]
        assert busy == ["20%", "40%", "60%", "unavailable"]

        dashboard.empty_cache()
        dashboard.reset_peaks()
        for rank, sample in enumerate(dashboard.samples):
            assert sample.peak_bytes == sample.allocated_bytes
            assert sample.card.used_bytes - others[rank] == (rank + 1) * 1024 * MIB
    four.execute("del kept; torch.cuda.empty_cache()")


def test_a_rank_opens_no_context_on_another_card(four):
    four.snapshot()
    four.restore()
    has_context = four.run(lambda: [torch._C._cuda_hasPrimaryContext(index) for index in range(4)])
    assert has_context == torch.eye(4, dtype=torch.bool).tolist()


def test_a_rank_is_pinned_to_the_cores_near_its_card(four):
    pinned = four.run(lambda: set_numa_affinity().cores)
    assert [{core % 2 for core in cores} for cores in pinned] == [{0}, {1}, {0}, {1}]


def test_in_a_browser_and_with_no_context_in_the_kernel(tmp_path):
    require("chromium")
    from playwright.sync_api import expect

    from tests.lab import open_lab
    from tests.test_browser import CUT_OFF

    with open_lab(tmp_path, ["import nbkit, torch; group = nbkit.start()"], height=900) as lab:
        lab.run(0)
        lab.do("%%ranks" + FILL)
        view = lab.do("nbkit.watch_memory(group, interval=0.2)")
        rows = view.locator("tr:visible", has_text="cuda:")
        expect(rows).to_have_count(4, timeout=60_000)
        expect(rows.nth(3)).to_contain_text("4.0 GiB7.0 GiB7.0 GiB")
        assert view.evaluate(CUT_OFF) == []
        view.screenshot(path=tmp_path / "four-cards.png")
        view.get_by_role("button", name="Empty cache").click()
        expect(rows.nth(3)).to_contain_text("4.0 GiB4.0 GiB7.0 GiB", timeout=60_000)
        machine = lab.do("nbkit.watch_memory()")
        expect(machine.locator("tr:visible", has_text="Stand-in GPU")).to_have_count(4, timeout=60_000)
        machine.screenshot(path=tmp_path / "machine.png")
        contexts = lab.do("print(sum(map(torch._C._cuda_hasPrimaryContext, range(4))), 'contexts')")
        expect(contexts).to_have_text("0 contexts")
