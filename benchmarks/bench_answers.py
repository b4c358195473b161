"""What asking costs: watching layers, profiling, and counting memory. All in CPU time, on one thread."""

import statistics
import time

import torch
from torch import nn

from benchmarks.report import report
from nbkit.display.muting import muted
from nbkit.monitor import memory_holders, profile, track_memory, watch_layers
from nbkit.monitor.memory.gauges import empty_cache


def transformer(width=512, batch=8, depth=2):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, depth), torch.randn(batch, 64, width)


def convolutions(width=128, batch=32):
    blocks = [[nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)] for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(batch, width, 16, 16)


def perceptron(width=1024, batch=512):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(batch, width)


class Run:
    def __init__(self, build):
        torch.manual_seed(0)
        self.model, self.x = build()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.seconds(3)

    def seconds(self, steps):
        began = time.process_time()
        for _ in range(steps):
            self.optimizer.zero_grad()
            (self.model(self.x) - self.x).square().mean().backward()
            self.optimizer.step()
        return (time.process_time() - began) / steps


def compare(name, pairs, **target):
    ours, plain = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    report(name, ratio, f"{ours:.2f} ms against {plain:.2f} ms", **target)


def bench_watch(name, build, **target):
    """The two take turns step by step. Each ten steps have one reading."""
    pairs, runs = [], [Run(build), Run(build)]
    for watched, plain in (runs, runs[::-1]):  # two alike models differ by where their memory lies
        with watch_layers(watched.model):
            watched.seconds(1)  # the first pass looks for GradScalers
            for _ in range(5):
                turns = [(watched.seconds(1), plain.seconds(1)) for _ in range(10)]
                pairs.append(tuple(map(statistics.mean, zip(*turns, strict=True))))
    compare(f"watch_layers, {name} / unwatched", pairs, **target)


def bench_profile():
    run, pairs = Run(lambda: transformer(256, 4, 4)), []
    for _ in range(7):
        with profile():
            ours = run.seconds(8)
        pairs.append((ours, run.seconds(8)))
    compare("a step while profile() records / otherwise", pairs)


def bench_long_profile():
    run, extra = Run(lambda: perceptron(32, 8)), {}
    for seconds in (3, 30):
        empty_cache()
        with track_memory(device="cpu") as used, profile():
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                run.seconds(10)
        extra[seconds] = used.extra_bytes
    detail = f"{extra[30] / 2**20:.0f} MiB against {extra[3] / 2**20:.0f} MiB"
    report("profile()'s memory, 30 s of tiny steps / 3 s", extra[30] / extra[3], detail, at_most=2)


def bench_holders():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(1000)))
    losses = [model(torch.ones(8)).sum() for _ in range(10)]
    began = time.process_time()
    assert memory_holders().rows
    report("memory_holders(), seconds", time.process_time() - began, f"1,000 layers and {len(losses)} graphs")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with muted():
        bench_holders()
        for build in (transformer, convolutions, perceptron):
            bench_watch(build.__name__, build, at_most=1.05)
        bench_watch("a small transformer", lambda: transformer(256, 4, 4), at_most=1.05)
        bench_watch("small convolutions", lambda: convolutions(64, 16), at_most=1.05)
        bench_watch("a tiny perceptron", lambda: perceptron(64, 32), at_most=1.05)
        bench_profile()
        bench_long_profile()
