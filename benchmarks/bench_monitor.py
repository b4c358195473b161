"""What watching a run costs: logging, redrawing, the dashboard, and summarising a large model."""

import inspect
import random
import statistics
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

import torch

import nbkit
from benchmarks.report import report
from tests.kernel import Kernel


class DetrMeter:
    """The update path of the SmoothedValue that DETR, DeiT and MAE share."""

    def __init__(self):
        self.deque, self.total, self.count = deque(maxlen=20), 0.0, 0

    def update(self, value, n=1):
        self.deque.append(value)
        self.count += n
        self.total += value * n


class DetrLogger:
    def __init__(self):
        self.meters = defaultdict(DetrMeter)

    def update(self, **kwargs):
        for k, v in kwargs.items():
            if isinstance(v, torch.Tensor):
                v = v.item()
            assert isinstance(v, (float, int))
            self.meters[k].update(v)


class Nowhere:
    """A sink that drops frames."""

    def frame(self, key, view, *, final):
        pass

    def end_cell(self):
        pass


def cpu_seconds(fn, *args):
    start = time.process_time()
    fn(*args)
    return time.process_time() - start


def log_steps(log, steps):
    for step in range(steps):
        log.update(loss=1 / (step + 1), lr=0.001, accuracy=0.5, norm=2.0, scale=1024.0)


def bench_update(steps=50_000):
    """Both figures include the work that nbkit defers, which falls due every 1,024 steps."""
    nbkit.display.set_sink(Nowhere())
    theirs, inside, outside = [], [], []
    for _ in range(9):
        theirs.append(cpu_seconds(log_steps, DetrLogger(), steps))
        outside.append(cpu_seconds(log_steps, nbkit.MetricLogger(), steps))
        log = nbkit.MetricLogger()
        inside.extend(cpu_seconds(log_steps, log, steps) for _ in log.log_every([0]))
    for where, ours in (("in log_every", inside), ("in a bare loop", outside)):
        detail = f"{min(ours) / steps * 1e6:.2f} us against {min(theirs) / steps * 1e6:.2f} us"
        report(f"update, 5 floats, {where} / DETR-style", min(ours) / min(theirs), detail, at_most=0.6)
    nbkit.display.set_sink(None)


def noisy_log(steps):
    log = nbkit.MetricLogger()
    for step in range(steps):
        log_noise(log, step)
    return log


def log_noise(log, step):
    noise = random.random()
    log.update(loss=1 / (step + 1) + noise, lr=0.001, accuracy=noise, norm=2 * noise, scale=1024.0)


def redraw_table(log):
    frame = log._frame()
    return frame.text(), nbkit.display.Page(*frame.parts()[0]).html()


def bench_redraw():
    logs = [noisy_log(steps) for steps in (1_000, 1_000_000)]
    times = defaultdict(list)
    for _ in range(60):
        for index, log in enumerate(logs):
            log_noise(log, 0)
            times["table", index].append(cpu_seconds(redraw_table, log))
            times["all", index].append(cpu_seconds(log.bundle))
    ms = {key: statistics.median(each) * 1e3 for key, each in times.items()}
    report("redraw of the table at step 1,000,000, ms", ms["table", 1], "text and HTML", at_most=2)
    detail = f"{ms['all', 1]:.1f} ms against {ms['all', 0]:.1f} ms, with five charts"
    report("whole redraw, step 1,000,000 / step 1,000", ms["all", 1] / ms["all", 0], detail, at_most=1.1)
    theirs = min(cpu_seconds(lambda: logs[1].history.plot()._repr_png_()) for _ in range(3)) * 1e3
    report("whole redraw, speed / matplotlib", theirs / ms["all", 1], f"against {theirs:.0f} ms")
    frame = logs[1]._frame()
    for size in (8, 256):
        frames = dict.fromkeys(range(size), frame)
        seconds = min(cpu_seconds(lambda f: type(frame).merge(f).bundle(), frames) for _ in range(10))
        report(f"merge and redraw {size} ranks, ms", seconds * 1e3, "in the kernel")


def train(watched, steps):
    """The CPU time that a process's threads spend on anything but the 5 ms steps, and the time in those.

    A step waits, as for a GPU. Views are drawn by the clock, so a step that computed would be charged for
    more of them whenever other work shares its core.
    """
    log, in_steps, start = nbkit.MetricLogger(), 0.0, time.process_time()
    for step in log.log_every(range(steps)) if watched else range(steps):
        began = time.thread_time()
        torch.ones(64, 64).sum()
        time.sleep(0.005)
        in_steps += time.thread_time() - began
        if watched:
            log_noise(log, step)
    return time.process_time() - start - in_steps, steps * 0.005


def bench_in_a_kernel(steps=4000):
    """With the live table, its charts and the memory widget, as a page gets them."""

    def share(code):
        """The percentages that the training process and the kernel add to the steps."""
        timed = f"began = time.process_time()\nextra, in_steps = {code}\nown = time.process_time() - began"
        cell = kernel.run(timed + "\nprint(extra / in_steps * 100, own / in_steps * 100)")
        return [float(word) for word in cell.stdout.split()]

    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(
            "\n".join(["import random, time, nbkit, torch", *map(inspect.getsource, (log_noise, train))])
        )
        kernel.run("train(True, 10)")
        bare, watched = share(f"train(False, {steps // 4})"), share(f"train(True, {steps})")
        report(
            "logger and charts in the kernel, % of a 5 ms step",
            watched[0] - bare[0],
            "all threads",
            at_most=2,
        )

        kernel.run("group = nbkit.start(1, devices='cpu')\ngroup.run(train, True, 10)")
        bare = share(f"group.run(train, False, {steps // 4})[0]")
        kernel.run("dashboard = nbkit.watch_memory(group)\ndashboard")
        watched = share(f"group.run(train, True, {steps})[0]")
        report(
            "logger and dashboard, % of a rank's 5 ms step", watched[0] - bare[0], "all threads", at_most=2
        )
        report("drawing that in the kernel, % of a core", watched[1] - bare[1], "not the rank's process")

        cell, waits = kernel.send(f"group.run(train, True, {steps})"), []
        kernel.until(lambda: "loss" in cell.text)
        for _ in range(20):
            began = time.perf_counter()
            kernel.act("reset peaks")
            waits.append(time.perf_counter() - began)
            time.sleep(0.07)
        report("a click's answer while ranks train, s", max(waits), "the slowest of 20", at_most=1)
        kernel.act("stop", near="pause")
        kernel.finish(cell)


def bench_summary():
    import torchinfo
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    ours = min(cpu_seconds(lambda: repr(nbkit.summarize(model))) for _ in range(15))
    theirs = min(cpu_seconds(lambda: repr(torchinfo.summary(model, verbose=0))) for _ in range(5))
    detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms; {nbkit.summarize(model).total:,} parameters"
    report("summarize a 7B meta model, speed / torchinfo", theirs / ours, detail, at_least=10)


if __name__ == "__main__":
    bench_update()
    bench_redraw()
    bench_summary()
    bench_in_a_kernel()
