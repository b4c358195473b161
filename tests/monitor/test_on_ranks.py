import functools
import math
import socket
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit.monitor import StragglerDetector, StragglerError, track_memory
from nbkit.monitor.memory import gauges
from tests.group.conftest import eventually
from tests.kernel import LONG_S


def log_unevenly():
    log = nbkit.MetricLogger()
    if dist.get_rank() == 0:
        log.add("a", 1.0, n=3)
        log.update(b=2.0)
    else:
        log.update(only_here=7.0, b=4.0)
        log.add("a", 5.0, n=1)
    results = []
    for _ in range(2):
        log.synchronize_between_processes()
        log.a.synchronize_between_processes()
        results.append({name: (meter.global_avg, meter.count) for name, meter in log.meters.items()})
    return results


def test_syncing_is_weighted_by_name_and_repeatable(group):
    expected = {"a": (2.0, 4), "b": (3.0, 2), "only_here": (7.0, 1)}
    assert group.run(log_unevenly) == [[expected] * 2] * 2


def log_to(path):
    log = nbkit.MetricLogger(log_file=path)
    for _ in log.log_every(range(200 * (1 + dist.get_rank())), header="shared file"):
        log.update(loss=3.0 * dist.get_rank())


def test_ranks_share_a_log_file_that_agrees_with_the_history(group, tmp_path):
    group.run(log_to, tmp_path / "log.jsonl")
    for history in (group.metrics, nbkit.monitor.MetricHistory.read(tmp_path / "log.jsonl")):
        run = history["shared file"]
        assert (run.ranks, run.steps, run.averages) == ([0, 1], 400, {"loss": 2.0})
        assert run["loss"].values.tolist() == [1.5] * 200 + [3.0] * 200


def test_one_live_table_for_all_ranks_and_epochs(kernel):
    cell = kernel.run("""%%ranks
import time
log = nbkit.MetricLogger()
for epoch in range(3):
    for i in log.log_every(range(4), header=f"epoch {epoch}"):
        time.sleep(0.05)
        log.update(loss=rank + 1.0, **{"<b>": float("nan") if (rank, epoch, i) == (1, 1, 2) else 0.0})
""")
    (table,) = cell.displays
    assert cell.updates
    assert "4/4  ranks 0, 1" in table["text/plain"]
    assert "1 … 2" in table["text/plain"]
    assert "<b> was nan on rank 1 at step 6" in table["text/plain"]
    assert "<b>" not in table["text/html"]


PATIENT_DASHBOARD = f"""import functools, pathlib, threading, time
group.probe = functools.partial(group.probe, timeout={LONG_S})
dashboard = nbkit.watch_memory(group, interval=0.05)
def readings():
    return dashboard.snapshot().gauges["rank 1"].timeline
def report_a_rise(flag):
    while readings()[-1] - min(readings()) < 3 * 2**25:
        time.sleep(0.01)
    pathlib.Path(flag).touch()
dashboard"""


@pytest.fixture
def long_timeline(kernel):
    with kernel.patched(gauges, TIMELINE_POINTS=10_000):
        yield


def test_the_dashboard_updates_during_a_cell_and_leaves_a_static_view(kernel, long_timeline, tmp_path):
    shown, flag = kernel.run(PATIENT_DASHBOARD), str(tmp_path / "seen")
    assert shown.widgets
    assert "text/html" in shown.displays[0]
    kernel.run(f"threading.Thread(target=report_a_rise, args=[{flag!r}], daemon=True).start()")
    kernel.run(f"""%%ranks
import os, time
ballast = torch.ones(2**25 * rank)
while not os.path.exists({flag!r}): time.sleep(0.01)
del ballast
""")
    kernel.run("dashboard.stop(); del group.probe; assert max(readings()) - readings()[-1] > 2**26")
    assert not shown.widgets
    assert "resident" in shown.displays[0]["text/plain"]


def test_the_dashboard_stops_with_its_group(monkeypatch):
    with nbkit.start(1, devices="cpu", name="watched", start_method="forkserver") as group:
        monkeypatch.setattr(group, "probe", functools.partial(group.probe, timeout=LONG_S))
        dashboard = nbkit.watch_memory(group, interval=0.05)
        group.run(lambda: torch.ones(2**25).sum())
        dashboard.refresh()
        peak = dashboard.samples[0].peak_bytes
        dashboard.reset_peaks()
        dashboard.empty_cache()
        assert dashboard.samples[0].peak_bytes < peak - 2**26
    eventually(lambda: "the group was closed" in repr(dashboard))
    assert not dashboard.running


def train_with_a_slow_rank(one_section):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    detector = StragglerDetector(every=3, patience=2, min_seconds=0.04, raises=True, quiet=True)
    try:
        for _ in range(6):
            with detector.section("step" if one_section else "data"):
                time.sleep(0.1 * (dist.get_rank() == 1))
                if one_section:
                    model(torch.ones(4)).sum().backward()
            if not one_section:
                with detector.section("backward"):
                    model(torch.ones(4)).sum().backward()
            detector.step()
    except StragglerError as error:
        return str(error), [(one.rank, one.section) for one in error.report.stragglers]


@pytest.mark.parametrize("one_section", [False, True])
def test_the_slow_rank_is_named_and_not_the_one_that_waits(group, one_section):
    first, second = group.run(train_with_a_slow_rank, one_section)
    assert first == second
    assert first[1] == [(1, "step" if one_section else "data")]
    assert f"rank 1 on {socket.gethostname()}" in first[0]


def many_collectives(count, slow_section, subgroup):
    detector = StragglerDetector(every=8, min_seconds=0.04, quiet=True)
    peers, value = dist.new_group() if subgroup else None, torch.zeros(1)
    collectives_s = 0.0  # A slow section takes half as long again, and on a busy machine these take long.
    for _ in range(8):
        for section in ("data", "step"):
            with detector.section(section):
                if dist.get_rank() == 1 and section == slow_section:
                    time.sleep(0.1 + collectives_s * (section == "step"))
                if section == "step":
                    began = time.monotonic()
                    for _ in range(count):
                        dist.all_reduce(value, group=peers)
                    collectives_s = time.monotonic() - began
        detector.step()
    if subgroup:
        dist.destroy_process_group(peers)
    return detector.last_report


@pytest.mark.parametrize("slow_section", ["data", "step"])
def test_a_subgroup_whose_steps_overflow_the_recorder_is_measured(group, slow_section):
    report, _ = group.run(many_collectives, 70, slow_section, True)
    assert [(one.rank, one.section) for one in report.stragglers] == [(1, slow_section)]
    assert report.unmeasured == []
    assert "TORCH_FR_BUFFER_SIZE" not in repr(report)


@pytest.mark.parametrize("subgroup", [False, True])
def test_a_section_that_overflows_the_recorder_is_shown_as_not_measured(group, subgroup):
    first, second = group.run(many_collectives, 150, "step", subgroup)
    assert first == second
    assert (first.unmeasured, list(first.seconds), first.slow_ranks) == (["step"], ["data"], [])
    assert "not measured" in repr(first)
    assert "TORCH_FR_BUFFER_SIZE" in repr(first)


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8)))


def summarize_shards():
    model = nbkit.wrap_fsdp(blocks())
    if dist.get_rank() == 0:  # alone, so that a collective would fail the call
        return nbkit.summarize(model, torch.ones(2, 1024))


def test_a_sharded_model_needs_no_collective(group):
    summary, whole = group.run(summarize_shards)[0], nbkit.summarize(blocks())
    assert (summary.total, summary.nbytes) == (whole.total, whole.nbytes)
    assert (summary.local_total, summary.local_nbytes) == (whole.total // 2, whole.nbytes // 2)
    assert [(row.kind, row.output) for row in summary.rows[:2]] == [("Sequential", "[2, 1024]")] * 2


def describe_dtensors():
    from torch.distributed.tensor import DTensor, Partial

    weight = nbkit.wrap_fsdp(nn.Linear(2, 3), strategy="ddp").weight
    partial = DTensor.from_local(torch.ones(2), dist.init_device_mesh("cpu", (2,)), [Partial()])
    if dist.get_rank() == 0:  # alone, so that a collective would fail the call
        return [row.note for row in nbkit.describe([weight, partial]).rows[1:]]


def test_describe_shows_placements(group):
    assert group.run(describe_dtensors)[0] == [
        "requires grad; Replicate() over replicate=2, Shard(dim=0) over shard=1; "
        "figures are of this rank's [3, 2]",
        "Partial(sum) over 2 ranks; figures are of this rank's [2]",
    ]


def measure_training(strategy):
    def train(model, batch):
        model = nn.parallel.DistributedDataParallel(model) if strategy == "ddp" else nbkit.wrap_fsdp(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(batch).sum().backward()
            optimizer.step()

    train(
        nn.Sequential(nn.Linear(1024, 64)), torch.ones(512, 1024)
    )  # loads the code, which is not the model's
    with track_memory(device="cpu") as used:
        train(blocks(), torch.ones(512, 1024))
    return used.extra_bytes


def test_the_estimate_is_near_a_measured_run():
    estimate = nbkit.summarize(blocks(), torch.ones(512, 1024)).estimate_memory(2)
    # With this, glibc returns each tensor's memory when it is freed, so resident memory follows the tensors.
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with nbkit.start(2, devices="cpu", name="measured", env=env) as group:
        for strategy in ("ddp", "fsdp"):
            measured = max(group.run(measure_training, strategy))
            assert math.isclose(getattr(estimate, strategy).total, measured, rel_tol=0.2), strategy
