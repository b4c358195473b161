"""A call's own variables: what is kept of a function's locals, under which names, and when it gives way."""

import textwrap

import pytest

from nbkit.group.controller import machine
from tests.kernel import LONG_S, Kernel

SET_UP = """
import gc, os, pathlib, time, weakref, torch, torch.distributed as dist, nbkit
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
group = nbkit.start(2, devices="cpu", start_method="forkserver")

def counter():
    "A model whose weight counts its steps, and its optimizer."
    model = DDP(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.module.weight)
    return model, torch.optim.SGD(model.parameters(), 1.0)

def one_step(model, optimizer):
    optimizer.zero_grad(); loss = -model(torch.ones(1)).sum(); loss.backward(); optimizer.step()
    return loss

def train(steps=5, lr=1.0):
    gc.collect()
    assert not [each for each in vars(torch).setdefault("_models", []) if each()], "two models at once"
    model, optimizer = counter()
    torch._models.append(weakref.ref(model.module))
    large = torch.zeros(1 << 20)
    torch._large = weakref.ref(large)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr
        loss = one_step(model, optimizer)
        if step == 3 and rank == 0: pathlib.Path("under way").touch()
        time.sleep(0.01 * (steps > 100))
    raise KeyError("typo")

def wait_for_run():
    while not os.path.exists("under way"): time.sleep(0.01)

def weight(expression="model"):
    first, second = (each.weight.item() for each in group.pull(expression))
    assert first == second
    return first
"""
SCRIPT = """
import gc, sys, time, pathlib, weakref, torch, torch.distributed as dist

def assert_no_model_lives():
    gc.collect()
    assert not [each for each in vars(torch).setdefault("_models", []) if each()], "two models at once"

def main(steps, bad=-1):
    assert_no_model_lives()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch._models.append(weakref.ref(model.module))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for step in range(steps):
        if step == bad and dist.get_rank() == 1: raise ValueError("bad batch")
        optimizer.zero_grad(); (-model(torch.ones(1))).sum().backward(); optimizer.step()
        if step == 3 and dist.get_rank() == 0: pathlib.Path("under way").touch()
        time.sleep(0.01 * (steps > 100))
    return {"steps": steps}

def cleanup():
    dist.destroy_process_group()

arguments = list(map(int, sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("scope")) as kernel:
        kernel.run(SET_UP)
        # A late rank is not cut short by a peer's fault, and a slow pause adds no note.
        kernel.assign(machine, GRACE_S=LONG_S, PAUSE_NOTE_S=LONG_S)
        yield kernel


@pytest.fixture
def notebook(started):
    (started.cwd / "under way").unlink(missing_ok=True)
    started.run("group.restart()\nfor name in list(group.snapshots): del group.snapshots[name]")
    return started


def script(notebook, ending="main(*arguments)"):
    (notebook.cwd / "train.py").write_text(SCRIPT + textwrap.dedent(ending))


def value(notebook, expression):
    return eval(notebook.run(expression).displays[-1]["text/plain"])


def fail(notebook, cell="%ranks train()", raises="RankError"):
    return notebook.run(cell, raises=raises).error["evalue"]


def test_a_functions_training_objects_outlive_its_error_and_other_locals_stay_in_scope(notebook):
    assert "`scope.model`, `scope.optimizer`" in fail(notebook)
    assert value(notebook, "weight(), weight('scope.model'), group.pull('scope.step')") == (5, 5, [4, 4])
    notebook.run("%ranks one_step(model, optimizer);")
    assert value(notebook, "weight()") == 6
    assert "'lr' is not defined" in fail(notebook, "%ranks lr")
    assert value(notebook, "group.pull('scope.lr'), group.pull('scope.loss.item()')") == ([1, 1], [-4, -4])


def test_tensors_last_until_a_call_that_does_not_mention_scope(notebook):
    fail(notebook)
    assert value(notebook, "group.pull('len(scope.large)')") == [1 << 20] * 2
    assert value(notebook, "group.pull('torch._large() is None')") == [True, True]
    assert "has been freed" in fail(notebook, "%ranks scope.large")
    assert value(notebook, "group.pull('scope.loss.grad_fn')") == [None, None]


@pytest.mark.parametrize("earlier", ["%ranks model = nn.Linear(3, 3)", "model = nn.Linear(3, 3)"])
def test_a_functions_model_replaces_neither_a_cells_nor_the_notebooks(notebook, earlier):
    notebook.run(earlier)
    fail(notebook)
    notebook.run("%ranks assert model.in_features == 3 and optimizer is scope.optimizer")
    assert value(notebook, "weight('scope.model')") == 5
    notebook.run("globals().pop('model', None);")


def test_a_later_mistake_does_not_cost_what_was_kept(notebook):
    fail(notebook)
    fail(notebook, "%ranks one_step(model, None)")
    message = fail(notebook, "%%ranks\ndef other():\n    model = nn.Linear(1, 1)\n    1 / 0\nother()")
    assert "`scope.model`" in message
    assert value(notebook, """weight('scope["train"].model')""") == 5


def test_an_outer_functions_model_is_named_when_an_inner_one_hides_it(notebook):
    cell = """%%ranks
def evaluate(model): 1 / 0
def outer():
    model, optimizer = counter(); one_step(model, optimizer)
    evaluate(nn.Linear(1, 1))
outer()"""
    assert '`scope["outer"].model`' in fail(notebook, cell)
    assert value(notebook, """weight('scope["outer"].model')""") == 1


def test_what_holds_a_model_is_kept_with_it(notebook):
    cell = """%%ranks
class Trainer:
    def __init__(self): self.parts = {"data": list(range(100_000)), "pair": counter()}
    def fit(self): one_step(*self.parts["pair"]); 1 / 0
def go():
    trainer = Trainer(); trainer.fit()
go()"""
    assert "`scope.trainer`" in fail(notebook, cell)
    assert value(notebook, """weight('trainer.parts["pair"][0]')""") == 1
    assert "'self' is not defined" in fail(notebook, "%ranks self")


def test_del_frees_a_kept_model_and_scope_does_not_pin_a_variables(notebook):
    is_freed = "group.pull('gc.collect() >= 0 and torch._models[-1]() is None')"
    fail(notebook)
    notebook.run("%ranks del model, optimizer")
    assert value(notebook, is_freed) == [True, True]
    notebook.run("%ranks net, _ = counter(); torch._models.append(weakref.ref(net))")
    assert "Kept" not in fail(notebook, "%ranks one_step(net, None)")
    notebook.run("%ranks assert model is scope.model is net")
    notebook.run("%ranks del net")
    assert value(notebook, is_freed) == [True, True]


@pytest.mark.parametrize(
    "again", ["%ranks train(2)", "group.run(train, 2)", "group.submit(lambda: train(2)).result()"]
)
def test_the_last_attempt_is_saved_and_gives_way_when_its_code_runs_again(notebook, again):
    notebook.run("%ranks x = 1")
    notebook.run("good = group.snapshot()")
    fail(notebook)
    assert "typo" in fail(notebook, again)
    assert value(notebook, "weight()") == 2
    assert "typo" in fail(notebook, "%ranks train(1)")
    steps = value(
        notebook, "{name: each.step for name, each in group.snapshots.items() if 'attempt' in name}"
    )
    assert steps == {"longest attempt": 5, "last attempt": 2}
    assert value(notebook, "group.restore('longest attempt') or (weight(), group.pull('scope.step'))") == (
        5,
        [4, 4],
    )
    notebook.run("%ranks one_step(model, optimizer);")
    assert value(notebook, "weight()") == 6
    notebook.run("group.restore()")  # still the user's own
    assert "'model' is not defined" in fail(notebook, "%ranks model")


def test_nothing_gives_way_to_code_that_uses_it_or_only_defines_a_function(notebook):
    fail(notebook)
    notebook.run("%ranks def later(): train()")
    assert "two models at once" in fail(notebook, "%ranks train(int(model.module.weight.item()))")
    assert value(notebook, "weight(), 'last attempt' in group.snapshots") == (5, False)


def test_nothing_gives_way_if_it_cannot_be_saved(notebook):
    fail(notebook)
    notebook.run("%ranks import nbkit.group.snapshot.draft as module; module.host_headroom = lambda: 0")
    cell = notebook.run("%ranks train()", raises="RankError")
    assert "could not be saved" in cell.stderr
    assert value(notebook, "weight()") == 5


def test_a_pause_reaches_the_runs_own_objects_and_can_set_its_locals(notebook):
    notebook.run("%ranks model = nn.Linear(3, 3)")
    notebook.run("run = group.submit(train, 100_000); wait_for_run()")
    cell = notebook.run("%ranks --now scope.lr = 0.0; then, at = model.module.weight.item(), scope.step")
    assert "`model`, `optimizer`" in cell.stderr
    notebook.run("group.pause()")
    completions = notebook.client.complete("%ranks optimi", reply=True, timeout=60)["content"]["matches"]
    assert "optimizer" in completions
    notebook.run("group.resume(); time.sleep(0.1)")
    assert (
        notebook.run("%ranks --now assert model.module.weight.item() == then and scope.step > at").text == ""
    )
    notebook.run("group.interrupt(); assert 'scope.model' in str(error := run.exception(60)), error")
    notebook.run("%ranks assert model.in_features == 3 and scope.model.module.weight.item() == then")


def test_a_pause_makes_no_local_live_longer(notebook):
    notebook.run("""
def spin():
    for step in nbkit.MetricLogger().log_every(range(100_000)):
        activation = torch.zeros(3)
        ref = weakref.ref(activation)
        time.sleep(0.01)
        if step: assert last() is None
        last = ref
        pathlib.Path("under way").touch()
run = group.submit(spin); wait_for_run()""")
    for _ in range(2):
        notebook.run("%ranks --now assert scope.activation is scope.ref()")
    notebook.run("group.interrupt(); assert isinstance(run.exception(60), KeyboardInterrupt)")


def test_a_script_that_fails_leaves_mains_objects_in_place_of_a_cells(notebook):
    script(notebook)
    notebook.run("%ranks model = nn.Linear(99, 99)")
    assert "`model`, `optimizer`" in fail(notebook, "%ranks %run train.py 10 5")
    assert value(notebook, "weight(), group.pull('scope.step', rank=1)") == (5, 5)
    notebook.run("%ranks nbkit.save_checkpoint('saved', model=model, optimizer=optimizer);")
    assert notebook.run("%ranks %run 'train.py' 3").text == ""
    assert value(notebook, "weight(), group.restore('last attempt') or weight()") == (3, 5)


@pytest.mark.parametrize(
    "ending",
    [
        "main(*arguments)",
        "sys.exit(main(*arguments) and 0)",
        "began = time.time()\nmain(*arguments)\nprint(time.time() - began)\ncleanup()",
        "for name, figure in main(*arguments).items(): print(name, figure)",
        "if arguments: main(*arguments)\nelse: assert_no_model_lives()",
        "def cli():\n    try: main(*arguments)\n    finally: cleanup()\ncli()",
        "main(1)\nassert_no_model_lives()\nmain(*arguments)",
        "for steps in (1, 2):\n    main(steps)\n    assert_no_model_lives()\nmain(*arguments)",
    ],
)
def test_a_script_that_ends_leaves_its_last_model_and_no_other_lives_longer(started, ending):
    script(started, ending)
    started.run("%ranks torch._models = []")
    started.run("%%ranks\nfor steps in (6, 7):\n    %run train.py {steps}")
    assert value(started, "weight(), group.pull('scope.step')") == (7, [6, 6])


def test_a_function_that_only_builds_is_not_held(notebook):
    ending = """
    class Job:
        def fit(self): assert_no_model_lives()
    def build():
        teacher = torch.nn.Linear(1, 1)
        torch._models = [weakref.ref(teacher)]
        return Job()
    job = build()
    job.fit()
    """
    script(notebook, ending)
    notebook.run("%ranks %run train.py")


def test_a_scripts_own_variables_give_way_too_but_not_to_another_script(notebook):
    script(
        notebook,
        "assert_no_model_lives()\nnet = torch.nn.Linear(1, 1)\ntorch._models.append(weakref.ref(net))",
    )
    (notebook.cwd / "other.py").write_text("answer = 42")
    for name in ("train", "train", "other", "train"):
        notebook.run(f"%ranks %run {name}.py")
    notebook.run("%ranks assert net is torch._models[-1]()")


def test_a_snapshot_of_a_paused_script_brings_mains_model_back_after_a_death(notebook):
    script(notebook)
    notebook.run("%%ranks --background\n%run train.py 100000")
    notebook.run("wait_for_run(); group.pause(); then = weight(); group.snapshot()")
    # An automatic snapshot before the death would be the latest, and so the one to come back.
    notebook.run("group._owner.state().health.snapshot_index.due_at = float('inf'); group.resume()")
    notebook.run("os.kill(group.pids[1], 9); error = group.futures[-1].exception(60)")
    assert 'group.pull("model", rank=0)' in notebook.run("print(error)").stdout
    notebook.run("assert group.pull('model', rank=0).weight.item() >= then; group.recover()")
    notebook.run("%ranks one_step(model, optimizer);")
    assert value(notebook, "weight() - then") == 1


def test_advice_after_a_death_names_a_model_that_exists(notebook):
    notebook.run("%ranks net, _ = counter()")
    message = fail(notebook, "%ranks os.kill(os.getpid(), 9) if rank else dist.barrier()", "RankDiedError")
    assert 'group.pull("net", rank=0)' in message


def test_a_librarys_frames_count_when_only_they_hold_the_model(notebook):
    library = notebook.cwd / "site-packages" / "runner.py"
    library.parent.mkdir(exist_ok=True)
    library.write_text(
        "def fit(build, step):\n    model, optimizer = build()\n    step(model, optimizer)\n    1 / 0\n"
    )
    notebook.run("%ranks import sys; sys.path.append(os.path.abspath('site-packages')); import runner")
    assert "`scope.model`" in fail(notebook, "%ranks runner.fit(counter, one_step)")
    assert value(notebook, "weight()") == 1


@pytest.mark.parametrize(
    "use", ["step = closure(); step()", "steps = generator(); next(steps)", "for loss in generator(): pass"]
)
def test_a_model_that_only_a_closure_or_a_generator_holds_is_kept(notebook, use):
    cell = f"""%%ranks
def closure():
    model, optimizer = counter()
    return lambda: one_step(model, optimizer)
def generator():
    model, optimizer = counter()
    while True: yield one_step(model, optimizer)
def go():
    {use}; 1 / 0
go()"""
    assert "`scope.model`, `scope.optimizer`" in fail(notebook, cell)
    assert value(notebook, "weight()") == 1


def test_a_generators_model_is_kept_if_it_is_updated_by_hand(notebook):
    cell = """%%ranks
def generator():
    by_hand = torch.nn.Linear(1, 1)
    while True: yield by_hand(torch.ones(1)).sum().backward()
for _ in generator(): 1 / 0"""
    fail(notebook, cell)
    assert value(notebook, "group.pull('by_hand.bias.grad.item()')") == [1, 1]


def test_a_paused_script_shows_the_ranks_variables_and_can_be_pulled_from_and_stopped(notebook):
    (notebook.cwd / "job").mkdir(exist_ok=True)
    (notebook.cwd / "job/layers.py").write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    source = SCRIPT.replace("torch.nn.Linear", "__import__('layers').Net") + "main(100_000)"
    (notebook.cwd / "job/train.py").write_text(source)
    notebook.run("%ranks mine = 10")
    for _ in range(4):
        notebook.run("%%ranks --background\n%run job/train.py")
        notebook.run("wait_for_run(); group.pause(); os.remove('under way'); then = weight()")
        assert value(notebook, "group.pull('mine + rank')") == [10, 11]
        message = value(notebook, "group.interrupt(); str(group.futures[-1].exception(60))")
        assert "Kept from the script: `model`, `optimizer`." in message
        assert value(notebook, "weight() - then") == 0


def test_a_mistyped_rerun_says_where_the_model_is_and_asking_for_help_leaves_it(notebook):
    script(notebook, "main(*arguments)")
    notebook.run("%ranks %run train.py 4")
    fail(notebook, "%ranks %run train.py --help")
    assert value(notebook, "weight()") == 4
    assert "of step 4, is in the snapshot 'last attempt'" in fail(notebook, "%ranks %run train.py four")


def test_a_holder_that_cannot_be_saved_does_not_keep_the_saved_model_alive(notebook):
    source = """
    class Handler:
        def __reduce__(self): raise TypeError("no")
    def with_handler():
        assert_no_model_lives()
        model, handler = torch.nn.Linear(1, 1), Handler()
        handler.model = model
        torch._models.append(weakref.ref(model))
    with_handler()
    """
    script(notebook, source)
    notebook.run("%ranks %run train.py")
    notebook.run("%ranks assert handler.model is model")
    notebook.run("%ranks %run train.py")


def test_neither_a_graphs_node_nor_generated_code_is_kept(notebook):
    notebook.run("""%%ranks
net = nn.Linear(1, 1); freed = weakref.ref(net.weight)
def go():
    node, forward, weights = net(torch.ones(1)).grad_fn, net.forward, list(net.parameters())
    torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))(torch.ones(3))""")
    assert "Kept" not in fail(notebook, "%ranks go()")
    notebook.run("%ranks del net; gc.collect(); assert freed() is None")
