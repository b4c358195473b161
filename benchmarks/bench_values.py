"""Moving and checking large values, beside a copy and a read of them on one thread."""

import pickle

import psutil
import torch

import nbkit
from benchmarks.bench_group import side_by_side
from benchmarks.report import report

tensor = torch.rand(64 << 20)


def moving(group):
    def push():
        tensor[0] += 1
        group.push(big=tensor)

    copy, ours, back = side_by_side(9, tensor.clone, push, lambda: group.pull("big", rank=0))
    report(
        f"push of 256 MiB to {group.size} ranks / clone",
        ours / copy,
        f"{ours:.3f} s, {copy:.3f} s",
        at_most=1.5,
    )
    report(f"pull of 256 MiB from 1 of {group.size} / clone", back / copy, f"{back:.3f} s", at_most=1.5)
    group.execute("del big")


def holding(group):
    def held():
        return sum(psutil.Process(pid).memory_full_info().pss for pid in group.pids)

    group.run(torch.sum, torch.ones(9))
    before = held()
    group.execute("tensor.sum();")
    report(
        f"copies that {group.size} ranks hold of what all read",
        (held() - before) / tensor.nbytes,
        "256 MiB",
        at_most=1.02,
    )


def checking(group):
    global words
    read, ours = side_by_side(9, tensor.sum, lambda: group.execute("tensor.shape;"))
    report(
        "a cell that names an unchanged 256 MiB / its sum",
        ours / read,
        f"{ours:.3f} s, {read:.3f} s",
        at_most=1,
    )
    words = [f"sample number {number}" for number in range(5_000_000)]
    group.execute("len(words);")
    plain, ours = side_by_side(3, lambda: pickle.dumps(words), lambda: group.execute("len(words);"))
    report(
        "a cell that names 5 million strings / pickling them",
        ours / plain,
        f"{ours:.2f} s, {plain:.2f} s",
        at_most=0.25,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in 8, 2:
        with nbkit.start(size, devices="cpu", start_method="forkserver") as ranks:
            moving(ranks)
            holding(ranks)
            if size == 2:
                checking(ranks)
