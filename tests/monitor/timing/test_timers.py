import pytest
import torch

from nbkit.monitor import StepTimer, StragglerDetector, Streak, profile_range, timer
from nbkit.monitor.timing import stragglers, timers


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def time_ns(self):
        return round(self.now * 1e9)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers, "perf_counter", clock)
    monkeypatch.setattr(stragglers, "time", clock)
    return clock


def test_a_recursive_function_is_timed_once(clock, sink):
    @timer()
    def countdown(n):
        clock.now += 1
        return n and countdown(n - 1)

    assert (countdown(2), countdown.__name__) == (0, "countdown")
    (line,) = sink.shown
    assert line.text().endswith("countdown  3.00 s")


def test_sync_charges_queued_work_to_the_block(clock, monkeypatch):
    queued = [5.0]

    def synchronize():
        clock.now += queued.pop()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with timer(sync=True) as timed:
        queued.append(2.0)
    assert timed.seconds == 2


def test_nested_sections_average_over_the_steps_since_reset(clock):
    steps = StepTimer()
    for cost in (100, 1, 3):
        with steps.section("forward"):
            for _ in range(2):
                with steps.section("block"):
                    clock.now += cost
        with steps.section("update"):
            clock.now += 1
        steps.step()
        if cost == 100:
            steps.reset()
    assert steps.averages == {"forward": 4, "forward/block": 4, "update": 1}
    assert steps.text().splitlines()[3].split()[4:] == ["80%", "2", "3.00", "s"]


def test_a_section_that_raises_is_closed(clock):
    steps = StepTimer()
    with pytest.raises(KeyError), steps.section("a"):
        raise KeyError
    with steps.section("b"):
        clock.now += 1
    assert steps.averages == {"a": 0, "b": 1}


def test_a_new_name_in_every_step_is_refused():
    steps = StepTimer()
    for step in range(1000):
        with steps.section(f"step {step}"):
            pass
    with pytest.raises(ValueError, match="same few names"), steps.section("step 1000"):
        pass


def test_a_range_appears_in_the_profiler():
    with torch.profiler.profile() as trace:
        assert profile_range("my range")(torch.ones)(2).sum() == 2
    assert "my range" in {event.name for event in trace.events()}


def test_a_streak_calls_back_once_for_each_run():
    calls = []
    streak = Streak(2, lambda: calls.append(streak.count))
    for value in ("x", [0], 1, None, 1, torch.tensor(1.0)):
        streak.update(value)
    assert calls == [2, 2]


def test_a_rank_is_compared_with_its_own_past(clock, sink):
    called = []
    detector = StragglerDetector(every=2, patience=2, on_slow=called.append)
    for cost in [0.1] * 4 + [0.3] * 8:
        with detector.section("data"):
            clock.now += cost
        detector.step()
    assert [report.step for report in called] == [8]
    assert "slow in data: 300.0 ms against 100.0 ms earlier" in sink.outputs["stragglers"].text()
