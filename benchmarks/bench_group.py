"""The cost of a group of 2 CPU ranks, beside a bare spawn, ipyparallel and Ray."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nbkit
from benchmarks import workloads
from benchmarks.report import report
from tests.kernel import Kernel


def side_by_side(rounds, *contenders):
    """The median seconds of each, taking turns so that drift hits all alike."""
    times = [[] for _ in contenders]
    for _ in range(rounds):
        for seconds, contender in zip(times, contenders, strict=True):
            began = time.perf_counter()
            own_time = contender()
            seconds.append(own_time if isinstance(own_time, float) else time.perf_counter() - began)
    return [statistics.median(seconds) for seconds in times]


def bare_spawn():
    with tempfile.TemporaryDirectory() as folder, workloads.as_main():
        done = torch.multiprocessing.get_context("spawn").SimpleQueue()
        began = time.perf_counter()
        ranks = torch.multiprocessing.spawn(workloads.first_all_reduce, (folder, done), 2, join=False)
        done.get()
        done.get()
        seconds = time.perf_counter() - began
        while not ranks.join():
            pass
    return seconds


def nbkit_start():
    began = time.perf_counter()
    with nbkit.start(2, devices="cpu"):
        return time.perf_counter() - began


def starting():
    with nbkit.start(2, devices="cpu", name="warm", start_method="forkserver") as warm:
        bare, ours, again = side_by_side(9, bare_spawn, nbkit_start, warm.restart)
    report("start / bare spawn", ours / bare, f"{ours:.2f} s, {bare:.2f} s", at_most=1.2)
    report("start / forkserver restart", ours / again, f"restart {again * 1e3:.0f} ms", at_least=10)


def calling(group):
    import ipyparallel

    def trivial():
        return 1

    def many(call):
        return lambda: side_by_side(50, call)[0]

    with ipyparallel.Cluster(n=2, log_level=40) as client:
        view = client[:]
        view.execute("import torch", block=True)
        theirs, ours = side_by_side(
            7, many(lambda: view.apply_sync(trivial)), many(lambda: group.run(trivial))
        )
        report(
            "ipyparallel apply / run",
            theirs / ours,
            f"{theirs * 1e3:.2f} ms, {ours * 1e3:.2f} ms",
            at_least=15,
        )

        tensor = torch.rand(64 << 20)
        theirs, ours = side_by_side(
            5, lambda: view.push({"big": tensor}, block=True), lambda: group.push(big=tensor)
        )
        report("ipyparallel push / push, 256 MiB", theirs / ours, f"{theirs:.2f} s, {ours:.2f} s", at_least=6)
        group.execute("del big")


def against_ray(group):
    """Each takes the tensor to both workers, which touch it. Ray's is read-only there."""
    # Keep Ray on loopback. Without that file it asks the cloud's metadata service, even with statistics off.
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local = {"HOME": home.name, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= local
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def trivial(self):
            return 1

        def take(self, references):
            self.held = ray.get(references[0])
            return float(self.held[-1])

    def trivial():
        return 1

    def with_ray():
        tensor[0] += 1
        reference = ray.put(tensor.numpy())  # as an array, which is what its store shares
        ray.get([worker.take.remote([reference]) for worker in workers])

    def with_nbkit():
        tensor[0] += 1
        group.push(big=tensor)

    with ray.init(num_cpus=2, object_store_memory=2 << 30, include_dashboard=False, logging_level=40):
        workers, tensor = [Worker.remote() for _ in range(2)], torch.rand(64 << 20)
        theirs, ours = side_by_side(
            200, lambda: ray.get([w.trivial.remote() for w in workers]), lambda: group.run(trivial)
        )
        report("Ray call / run", theirs / ours, f"{theirs * 1e3:.2f} ms, {ours * 1e3:.2f} ms")
        for rounds, which in (1, "the first"), (9, "later ones"):
            theirs, ours = side_by_side(rounds, with_ray, with_nbkit)
            detail = f"{theirs:.3f} s, {ours:.3f} s"
            report(f"Ray put and get / push, 256 MiB, {which}", theirs / ours, detail, at_least=1)
    group.execute("del big")


def empty_cells():
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(
            "import ipyparallel, nbkit\ngroup = nbkit.start(2, devices='cpu')\n"
            "client = ipyparallel.Cluster(n=2, log_level=40).start_and_connect_sync(); client.activate()"
        )
        cells = ["%%px\npass", "%%ranks\npass", "pass"]
        theirs, ours, plain = side_by_side(100, *(lambda code=code: kernel.run(code) for code in cells))
        kernel.run("client.cluster.stop_cluster_sync()")
    detail = f"{ours * 1e3:.1f} ms, {theirs * 1e3:.1f} ms; a plain cell {plain * 1e3:.1f} ms"
    report("empty %%ranks cell / %%px", ours / theirs, detail, at_most=0.5)


def idling(group):
    def used():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in group.pids)

    group.run(dist.barrier)
    before = used()
    time.sleep(10)
    report("share of a core that an idle rank uses", (used() - before) / 20, "over 10 s", at_most=0.005)


if __name__ == "__main__":
    starting()
    with nbkit.start(2, devices="cpu") as ranks:
        calling(ranks)
        idling(ranks)
    empty_cells()
    with nbkit.start(2, devices="cpu") as ranks:
        against_ray(ranks)
