"""The CUDA and NCCL paths."""

import queue

import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.distributed import all_gather
from nbkit.errors import DeadlockError, RankError
from nbkit.group.daemon import listing
from tests import stand_in
from tests.doctor.test_doctor import doctor, rows
from tests.gpu.conftest import TORCHRUN_PAIR
from tests.group import training

pytestmark = pytest.mark.gpu


SETUPS = {
    "nccl-1": ([0], None, "nccl"),
    "gloo-shared": ([0, 0], None, "gloo"),
    "nccl-shared": ([0, 0], "nccl", "nccl"),
    "nccl-2": ([0, 1], None, "nccl"),
}


@pytest.fixture(scope="module", params=SETUPS.values(), ids=SETUPS)
def cards(request):
    devices, asked, backend = request.param
    if max(devices) >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    with nbkit.start(devices=devices, backend=asked, name="cards", start_method="forkserver") as group:
        yield group, backend


def test_backend_and_where_values_arrive(cards):
    group, backend = cards
    assert set(group.run(dist.get_backend)) == {backend}
    for on_own_card, result in group.run(
        lambda x: (x.device == nbkit.get_device(), x + 1), torch.ones(2).cuda()
    ):
        assert on_own_card
        assert torch.equal(result, torch.full((2,), 2.0))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("how", ["raise", "interrupt"])
def test_training_goes_on_after_a_fault_in_backward(cards, kind, how, tmp_path):
    group, _ = cards
    group.run(training.set_up, kind)
    group.run(training.step, 0)
    error = training.submit_fault(group, 1, "backward", how, tmp_path / "flag").exception(200)
    assert isinstance(error, RankError if how == "raise" else KeyboardInterrupt)
    group.run(training.step, 1)
    torch.testing.assert_close(
        group.pull("model", rank=0).state_dict(), training.reference(2), atol=1e-5, rtol=0
    )


def test_reconnecting_gives_working_communicators(cards):
    group, _ = cards
    code = "import torch; x = torch.ones(1, device=device); torch.distributed.all_reduce(x); x = x.item()"
    if group.size > 1:
        with pytest.raises(DeadlockError, match="all_reduce"):
            group.execute(code, ranks=0)
    else:  # one rank cannot deadlock, but an interrupt that it is slow to obey forces the same repair
        future = group.submit(exec, "import time\ntry: time.sleep(60)\nfinally: time.sleep(1)")
        while "<string>" not in group.stacks()[0]:
            pass
        group.interrupt()
        assert "The group was repaired" in str(future.exception(200))
    group.execute(code)
    assert group.pull("x") == [group.size] * group.size


def test_memory_returns_after_running_out(cards):
    group, _ = cards

    def hog():
        held = torch.empty(1 << 28, device="cuda")
        return held, torch.empty(1 << 45, device="cuda")

    before = group.run(torch.cuda.memory_allocated)
    with pytest.raises(RankError, match="out of memory"):
        group.run(hog)
    assert all(now <= then for now, then in zip(group.run(torch.cuda.memory_allocated), before, strict=True))


def test_a_fault_before_a_new_groups_first_collective_is_repaired(cards):
    group, _ = cards
    group.execute("import torch; pair = torch.distributed.new_group(); x = torch.ones(1, device=device)")
    with pytest.raises(RankError, match="AssertionError"):
        group.execute("assert rank < world_size - 1; torch.distributed.all_reduce(x, group=pair); x.item()")
    group.execute("torch.distributed.all_reduce(x.fill_(1), group=pair); assert x.item() == world_size")


@pytest.mark.real_gpu("CUDA graphs")
def test_a_graph_that_holds_a_collective_does_not_hold_up_a_repair(cards):
    group, backend = cards
    if backend != "nccl" or group.size == 1:
        pytest.skip("only NCCL is captured, and only with a peer")
    group.execute(
        """
import torch
x, graph = torch.ones(1, device=device), torch.cuda.CUDAGraph()
torch.distributed.all_reduce(x); torch.cuda.synchronize()
with torch.cuda.graph(graph, capture_error_mode="thread_local"):
    torch.distributed.all_reduce(x)
"""
    )
    with pytest.raises(RankError, match="The group was repaired"):
        group.execute("assert rank == 0; graph.replay(); torch.distributed.all_reduce(x); x.item()")
    with pytest.raises(RankError, match="replay"):
        group.execute("graph.replay()")


def test_a_split_group_works(cards):
    group, _ = cards
    group.execute(
        "import torch; part = torch.distributed.split_group(split_ranks=[list(range(world_size))])\n"
        "x = torch.ones(1, device=device); torch.distributed.all_reduce(x, group=part)"
    )
    assert group.pull("x.item()") == [group.size] * group.size


@pytest.mark.timeout(900)  # It starts many groups, while the suite's other parts use the cores.
def test_the_full_examination_passes():
    result = doctor("--full")
    verdicts = {name: verdict for name, (verdict, _) in rows(result.stdout).items()}
    problems = [name for name, verdict in verdicts.items() if verdict == "PROBLEM"]
    # The stand-in has no CUPTI, and the doctor must notice.
    assert problems == ["profile"] * stand_in.IS_ACTIVE, result.stdout + result.stderr
    assert ("needs CUPTI" in result.stdout) == stand_in.IS_ACTIVE
    assert verdicts["device assert"] == verdicts["restart"] == "ok"
    assert result.returncode == len(problems)


@pytest.mark.parametrize("kind", ["DDP", "FSDP"])
def test_a_snapshot_returns_to_the_card_also_on_fresh_ranks(cards, kind):
    from nbkit.doctor import training as run

    group, _ = cards
    group.run(run.begin, kind, 2)
    group.snapshot("trained")
    group.run(run.train, 2)
    expected = group.run(run.weights)[0]
    for on_fresh_ranks in (False, True):
        group.restore()  # which recover() then prefers to any automatic snapshot of the later steps
        if on_fresh_ranks:
            group.recover()
        assert all(group.run(lambda: next(run.current_run().model.parameters()).is_cuda))
        group.run(run.train, 2)
        torch.testing.assert_close(group.run(run.weights)[0], expected, atol=0, rtol=0)


def test_gathered_objects_bring_their_tensors_by_way_of_the_host(pair):
    gathered = pair.run(lambda: [each["x"].is_cpu for each in all_gather({"x": torch.ones(1).cuda()})])
    assert gathered == [[True, True]] * 2


def device_in_a_callback():
    import ipywidgets

    from nbkit.group.protocol.widgets import WidgetEvent
    from nbkit.group.worker import widgets

    slider, seen = ipywidgets.IntSlider(), queue.SimpleQueue()
    slider.observe(lambda _: seen.put(torch.empty(1, device="cuda").device), "value")
    widgets._Input({"id": slider}).take(WidgetEvent("update", "id", {"value": 3}))
    return seen.get(timeout=30) == nbkit.get_device()


def test_a_widgets_callback_runs_on_the_ranks_card(pair):
    pytest.importorskip("ipywidgets")
    assert pair.run(device_in_a_callback) == [True, True]


def test_ranks_that_join_through_a_launcher_take_a_card_each():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torchrun = [*TORCHRUN_PAIR, "--no-python"]
    with nbkit.start(2, launcher=torchrun, address="127.0.0.1", name="joined") as group:
        assert group.run(lambda: (str(nbkit.get_device()), dist.get_backend())) == [
            ("cuda:0", "nccl"),
            ("cuda:1", "nccl"),
        ]
        assert group.run(listing._memory)[0][1] == group.run(torch.cuda.memory_reserved)[0] > 0
