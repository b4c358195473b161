import copy
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit import MetricLogger, SmoothedValue
from nbkit.tensors import readback


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.integers(1, 64)), min_size=1), st.integers(1, 8))
def test_statistics_agree_with_numpy(entries, window):
    meter = SmoothedValue(window)
    for value, n in entries:
        meter.update(value, n)
    values, weights = np.array(entries).T
    recent = values[-window:]
    assert (meter.median, meter.max, meter.value) == (np.median(recent), recent.max(), values[-1])
    assert meter.avg == pytest.approx(recent.mean(), abs=1e-6)
    assert meter.global_avg == pytest.approx(np.average(values, weights=weights), abs=1e-6)
    assert meter.count == weights.sum()


def test_every_way_in_keeps_the_order():
    log, expected = MetricLogger(window=5000), []
    held = log.meters["x"]
    for step in range(3000):
        expected.append(float(step))
        if step % 1400 == 0:
            held.update(step)
        elif step % 7:
            log.update(x=float(step))
            log.update(other=1.0)
        else:
            log.update(x=torch.tensor(step))
    assert list(held.deque) == expected
    assert log.other.count == 3000 - 429


def test_an_empty_meter_is_nan_and_prints():
    meter = SmoothedValue()
    assert all(map(math.isnan, (meter.median, meter.avg, meter.global_avg, meter.max, meter.value)))
    assert (meter.count, meter.total, str(meter)) == (0, 0, "nan (nan)")


def test_an_empty_batch_does_not_spoil_the_average():
    meter = SmoothedValue()
    meter.update(2.0, n=torch.tensor(3))
    meter.update(math.nan, n=0)
    assert (meter.global_avg, meter.count) == (2.0, 3)


@pytest.mark.parametrize(
    "value",
    [1, True, np.float32(1), np.float64(1), np.int64(1), np.ones(1), torch.ones(1, 1, dtype=torch.bfloat16)],
)
def test_any_scalar_is_taken(value):
    log = MetricLogger()
    log.update(x=value, skipped=None)
    assert type(log.x.value) is float
    assert log.x.value == 1
    assert "skipped" not in str(log)


@pytest.mark.parametrize(
    "value", [torch.ones(3), np.ones(0), "0.5", [1.0], 1j, torch.ones((), device="meta")]
)
def test_a_non_scalar_is_refused_by_name(value):
    with pytest.raises((TypeError, ValueError), match="'accuracy'"):
        MetricLogger().update(accuracy=value)


def test_bad_counts_and_windows_are_refused():
    with pytest.raises(ValueError, match="n=-1 for 'x'"):
        MetricLogger().add("x", 1.0, n=-1)
    with pytest.raises(ValueError, match="window of 0"):
        MetricLogger(window=0)


def test_the_graph_is_not_kept():
    log, loss = MetricLogger(), torch.ones(3, requires_grad=True).sum()
    log.update(loss=loss)
    alive = weakref.ref(loss)
    del loss
    assert alive() is None


def restored(log):
    other = MetricLogger()
    other.load_state_dict(log.state_dict())
    return other


@pytest.mark.parametrize("clone", [lambda log: pickle.loads(pickle.dumps(log)), copy.deepcopy, restored])
def test_a_saved_logger_carries_on_alike(clone):
    log = MetricLogger(on_log=lambda _: None)
    log.add_meter("lr", SmoothedValue(1, "{value:.1e}"))
    for step in range(30):
        log.update(loss=1 / (step + 1), lr=1e-7)
    other = clone(log)
    for one in (log, other):
        one.update(loss=5.0)
        one.meters["lr"].update(2e-7, n=3)
    assert other.state_dict() == log.state_dict()
    assert "lr: 2.0e-07" in str(other)


def test_values_on_an_accelerator_are_waited_for_only_when_read(monkeypatch, sink):
    class Event:
        done, waits = False, 0

        def query(self):
            return Event.done

        def synchronize(self):
            Event.waits += not Event.done
            Event.done = True

    monkeypatch.setattr("nbkit.monitor.metrics.meter.is_on_accelerator", lambda tensor: True)
    monkeypatch.setattr(readback, "start_copy", lambda tensor: (tensor, Event()))
    records, loss = [], torch.zeros(())
    log = MetricLogger(on_log=records.append)
    for step in log.log_every(range(1500)):
        log.update(loss=loss.add_(1) if step % 3 else loss.add_(1).item())
        assert Event.waits == 0
    assert list(log.loss.deque) == list(range(1481, 1501))
    assert [record["loss"] for record in records] == list(range(1, 1501))
