import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

import nbkit
from nbkit.monitor import memory_stats, track_memory
from nbkit.monitor.memory import gauges, nvml

MIB = 2**20
GIB = 2**30


def touch(mebibytes):
    torch.ones(mebibytes * MIB, dtype=torch.uint8)


def test_blocks_nest_and_keep_the_overall_peak():
    with track_memory(device="cpu") as outer:
        touch(160)
        with track_memory(device="cpu") as inner:
            touch(64)
    assert inner.extra_bytes == pytest.approx(64 * MIB, abs=16 * MIB)
    assert outer.extra_bytes == pytest.approx(160 * MIB, abs=16 * MIB)
    assert memory_stats("cpu").peak_bytes >= outer.peak_bytes


def test_a_tracked_function_reports_resident_memory(sink):
    track_memory(device="cpu")(touch)(64)
    (line,) = sink.shown
    assert line.extra_bytes > 48 * MIB
    assert line.text().startswith("touch  peak +")
    assert "resident" in line.text()


def test_a_device_without_figures_is_refused():
    with pytest.raises(ValueError, match="'meta'"):
        memory_stats("meta")


@pytest.fixture
def driver(monkeypatch):
    """A driver with two cards and a MIG slice, which like real slices has no utilisation."""
    used = {"GPU-aaa": 1 * GIB, "GPU-bbb": 2 * GIB, "MIG-ccc": 3 * GIB}

    def fail(code):
        raise pynvml.NVMLError(code)

    library = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=list(used).__getitem__,
        nvmlDeviceGetHandleByUUID=lambda uuid: uuid if uuid in used else fail(pynvml.NVML_ERROR_NOT_FOUND),
        nvmlDeviceGetUUID=str,
        nvmlDeviceGetName=lambda _: b"Card <1>",
        nvmlDeviceGetMemoryInfo=lambda uuid: SimpleNamespace(used=used[uuid], total=8 * GIB),
        nvmlDeviceGetUtilizationRates=lambda uuid: (
            SimpleNamespace(gpu=40) if uuid.startswith("GPU") else fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        ),
    )
    monkeypatch.setattr(nvml, "_nvml", lambda: library)


@pytest.mark.parametrize(
    ("visible", "reported", "found"),
    [
        ("1,0", "bbb", "GPU-bbb"),
        ("GPU-bb", "bbb", "GPU-bbb"),
        ("MIG-ccc", "aaa", "MIG-ccc"),
        ("0", "ccc", "MIG-ccc"),
        ("MIG-gone", "aaa", None),
    ],
)
def test_cards_are_matched_by_uuid(driver, monkeypatch, visible, reported, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert nvml.find_card(0, reported).uuid == found


def test_a_figure_that_the_driver_lacks_is_unavailable(driver):
    gauge = gauges.Gauge()
    gauge.record(gauges.MemorySample("cuda:0", GIB, 2 * GIB, GIB, nvml.find_card(0, "ccc")))
    row = gauges.MemoryView("Memory", {"rank 0": gauge}).text().splitlines()[-1]
    assert "unavailable" in row
    assert "0%" not in row


def test_of_many_ranks_the_fullest_are_shown():
    rows = {f"rank {rank}": gauges.Gauge() for rank in range(256)}
    for rank, gauge in enumerate(rows.values()):
        gauge.record(gauges.MemorySample("cuda:0", rank, rank, rank, nvml.Card(total_bytes=256)))
    lines = gauges.MemoryView("Memory", rows).text().splitlines()
    assert [line.split()[1] for line in lines[2:]] == [str(rank) for rank in range(240, 256)]


def test_without_a_group_it_watches_this_process_and_the_cards(driver, sink):
    earlier = nbkit.watch_memory()
    with nbkit.watch_memory() as dashboard:
        assert not earlier.running
        touch(128)
        dashboard.refresh()
        peak = dashboard.samples[0].peak_bytes
        dashboard._received(dashboard, {"action": "reset peaks"}, [])
        assert dashboard.samples[0].peak_bytes < peak - 64 * MIB
        assert "Card &lt;1&gt;" in dashboard.get_state()["table"]["html"]
    for thread in threading.enumerate():
        if thread.name == "nbkit-memory":
            thread.join()
    assert not dashboard.running
    assert all(part in sink.shown[0].text() for part in ("resident", "card 1", "2.0 GiB", "40%", "stopped"))


def test_watching_opens_no_context_on_a_card(driver, sink, monkeypatch):
    opened = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: opened.append("a context"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", opened.append)
    with nbkit.watch_memory() as dashboard:
        dashboard.reset_peaks()
        dashboard.empty_cache()
    assert [sample.device for sample in dashboard.samples] == ["cpu", "Card <1>", "Card <1>"]
    assert memory_stats("cuda").free_bytes is None
    assert opened == []
