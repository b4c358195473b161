import functools
import gc
import re
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import nbkit
from nbkit.monitor import memory_holders
from nbkit.monitor.memory.holders import NO_NAME, failed_allocation, holders_in

MIB = 2**20


def mib(count=1):
    return torch.zeros(count * MIB // 4)


def named(**variables):
    rows = holders_in([variables], None).rows
    return {(row.name, row.kind): row.nbytes for row in rows if row.name != NO_NAME}


def layer():
    return nn.Linear(512, 512, bias=False)  # one MiB


def test_a_healthy_run_has_parameters_gradients_and_state_and_no_graph():
    model = nn.Sequential(layer(), nn.ReLU(), layer())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss = model(torch.ones(512, 512)).sum()
    loss.backward()
    optimizer.step()
    assert named(optimizer=optimizer, head=model[2], model=model, loss=loss) == {
        ("model", "parameters"): 2 * MIB,
        ("model", "gradients"): 2 * MIB,
        ("optimizer", "optimizer state"): 2 * MIB,
        ("loss", "tensors"): 4,
    }


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x


@pytest.mark.parametrize(
    "forward",
    [torch.sin, torch.relu_, Square.apply, functools.partial(checkpoint, torch.sin, use_reentrant=False)],
    ids=["input", "output", "custom", "checkpoint"],
)
def test_a_leak_of_graphs_is_named(forward):
    shift = torch.ones(1, requires_grad=True)
    losses = [forward(mib() + shift).sum() for _ in range(5)]
    total = sum(forward(mib() + shift).sum() for _ in range(3))
    found = named(losses=losses, total=total, shift=shift)
    assert (found["losses", "graph"] // MIB, found["total", "graph"] // MIB) == (5, 3)


def test_shared_memory_counts_once_and_says_who_else_holds_it():
    whole, tied = mib(4), nn.Sequential(layer(), layer())
    tied[1].weight = tied[0].weight
    variables = {"whole": whole, "part": whole[:3], "array": whole.numpy(), "tied": tied}
    variables["state"] = tied.state_dict()
    assert named(**variables) == {("whole", "tensors"): 4 * MIB, ("tied", "parameters"): MIB}
    shared = {row.name: row.shared_with for row in holders_in([variables], None).rows}
    assert (shared["whole"], shared["tied"]) == (("array", "part"), ("state",))


def test_names_are_paths():
    hidden = mib(3)
    trainer = types.SimpleNamespace(net=layer(), cache={"images": mib(2), "labels": np.zeros(MIB // 8)})
    trainer.me = trainer
    assert named(trainer=trainer, closure=lambda: hidden) == {
        ("trainer.net", "parameters"): MIB,
        ("trainer.cache['images']", "tensors"): 2 * MIB,
        ("trainer.cache['labels']", "arrays"): MIB,
        ("closure", "tensors"): 3 * MIB,
    }


def test_tensors_that_no_name_reaches_are_one_row():
    def unnamed():
        (row,) = [row for row in holders_in([{}], None).rows if row.name == NO_NAME]
        return row.nbytes

    gc.collect()
    kept = [mib()]
    before = unnamed()
    kept += [mib(2), mib(3)]
    assert unnamed() - before == 5 * MIB


class Hostile:
    def __getattribute__(self, name):
        raise AssertionError("user code ran")


def test_odd_values_are_counted_or_passed_over():
    odd = {"meta": torch.empty(MIB, device="meta"), "lazy": nn.LazyLinear(3), "hostile": Hostile()}
    odd |= {"sparse": torch.eye(4).to_sparse(), "expanded": torch.ones(1).expand(MIB), "empty": mib(0)}
    assert named(**odd) == {("sparse", "tensors"): 4 * 4 + 2 * 4 * 8, ("expanded", "tensors"): 4}


def test_a_view_that_autograd_no_longer_vouches_for_is_counted():
    weight = mib().requires_grad_()
    part = weight.split(4)[0]
    with torch.no_grad():
        weight += 1
    assert named(part=part) == {("part", "tensors"): MIB}


def test_counting_keeps_nothing_alive_and_names_stay_text():
    batch = {"<b>": mib(300)}
    alive = weakref.ref(batch["<b>"])
    holders = memory_holders()
    assert holders.finding.startswith("The largest holder is `batch['<b>']`: 300.0 MiB")
    assert "<b>" not in holders.html()
    del batch
    assert alive() is None


def spread(kind):
    model = nn.Sequential(layer(), layer())
    model = DistributedDataParallel(model) if kind == "ddp" else nbkit.wrap_fsdp(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(1, 512)).sum().backward()
    optimizer.step()
    if dist.get_rank() == 1:  # alone, so that a collective would be found out
        return {row.kind: row.nbytes for row in memory_holders().rows if row.name in ("model", "optimizer")}


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2 * MIB), ("fsdp", MIB)])
def test_shards_count_as_local(group, kind, size):
    assert group.run(spread, kind)[1] == {"parameters": size, "gradients": size, "optimizer state": size}


def test_old_cell_results_are_named(kernel):
    kernel.run("torch.zeros(2**26)")
    text = kernel.run("nbkit.monitor.memory_holders()").text
    assert text.startswith("The largest holder is the old cell result `Out[")
    kernel.run("%xdel _" + re.findall(r"Out\[(\d+)\]", text)[0])
    assert "256.0 MiB" not in kernel.run("nbkit.monitor.memory_holders()").text


def test_running_out_of_memory_names_the_three_largest_holders(kernel):
    kernel.run("""%%ranks
hoard = {name: torch.empty(size * 2**26) for name, size in zip("abcd", [1, 4, 2, 3], strict=True)}
def greedy():
    local = torch.empty(5 * 2**26)
    torch.empty(2**50 if rank else 1)
""")
    try:
        error = kernel.run("%%ranks\ngreedy()", raises="RankError").traceback
        assert "largest holders" not in kernel.run("%%ranks\n1 / 0", raises="RankError").traceback
    finally:
        kernel.run("%%ranks\ndel hoard, greedy")
    assert (
        "The largest holders of memory on rank 1: the variables of the functions that raised, 1.2 GiB; "
        "`hoard['b']`, 1.0 GiB; `hoard['d']`, 768.0 MiB."
    ) in error


def test_only_a_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**50)
    wrapped = ValueError("the step failed")
    wrapped.__cause__ = raised.value
    assert failed_allocation(raised.value) is failed_allocation(wrapped) is raised.value
    assert not failed_allocation(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize("name", ["losses", "total"])
def test_graphs_that_are_kept_after_backward_are_named(name):
    model, kept = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), {"losses": [], "total": 0}
    for _ in range(300):
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        kept[name] += [loss] if name == "losses" else loss
    holders = holders_in([kept | {"model": model, "data": mib(64)}], None)
    (row,) = [row for row in holders.rows if row.kind == "graph nodes"]
    nodes = 300 * (4 if name == "losses" else 5) + 2  # t, addmm, tanh, sum, add, and one for each weight
    assert (row.name, row.nbytes) == (name, 700 * nodes)
    kept = {
        "losses": "the autograd graphs of 300 results",
        "total": "an autograd graph that uses one weight 300",
    }
    assert f"`{name}` keeps {kept[name]}" in holders.text()
    assert "loss.item()" in holders.text()


def test_memory_that_is_no_tensor_is_unexplained():
    before = holders_in([{}], None).unexplained_bytes
    text, tensor = b"x" * (200 * MIB), mib(300)
    holders = holders_in([{"text": text, "tensor": tensor}], None)
    assert 100 * MIB < holders.unexplained_bytes - before < 300 * MIB
    assert "is unexplained" in holders.text()
