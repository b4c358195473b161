"""Neither a look at a paused run nor an edit of the notebook beside it changes that run by accident."""

import pytest

from nbkit.group.controller import machine
from tests.kernel import LONG_S, Kernel

SET_UP = """
import contextlib, os, pathlib, time, torch, torch.distributed as dist, nbkit
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
group = nbkit.start(2, devices="cpu", start_method="forkserver")

def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.0), nn.Linear(8, 8))

def batch(number):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * dist.get_rank() + number))

def one_step(model, optimizer):
    optimizer.zero_grad(); loss = model(batch(0)).square().mean(); loss.backward(); optimizer.step()
    return loss.item()

def until_told():
    "A loop with step boundaries, which takes three more steps once the notebook has called finish()."
    ticker = torch.optim.SGD([torch.zeros(1)])
    while not nbkit.all_reduce_mean(float(os.path.exists("finish"))):
        yield ticker.step()
    yield from range(3)

def finish(run):
    pathlib.Path("finish").touch()
    try: return run.result(60)
    finally: os.remove("finish")
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("visits")) as kernel:
        kernel.run(SET_UP)
        # A late rank is not cut short by a peer's fault, and a slow pause adds no note.
        kernel.assign(machine, GRACE_S=LONG_S, PAUSE_NOTE_S=LONG_S)
        yield kernel


@pytest.fixture
def notebook(started):
    started.run("group.restart()")
    return started


def test_a_run_keeps_the_values_that_it_began_with_and_a_visit_sees_the_present_ones(notebook):
    notebook.run("""LR, config, model = 0.1, {"decay": 0, "stop": False}, mlp()
def train():
    return {(LR, config["decay"], model[2].p, model[0].weight.requires_grad) for _ in until_told()}, config
run = group.submit(train)
LR, config["decay"], model[2].p = 0.5, 1, 0.3; model[0].requires_grad_(False);""")
    present = (
        "assert (LR, config['decay'], model[2].p, model[0].weight.requires_grad) == (0.5, 1, 0.3, False)"
    )
    for _ in range(2):
        notebook.run(f"%ranks --now {present}; config['stop'] = True")
    notebook.run("assert finish(run) == [({(0.1, 0, 0, True)}, {'decay': 0, 'stop': True})] * 2")
    notebook.run(f"%ranks {present}")


def test_a_queued_sweep_keeps_its_rates_and_an_assignment_reaches_the_run(notebook):
    notebook.run("""def train(): return [LR for _ in until_told()]
runs = []
for LR in (0.1, 0.01): runs.append(group.submit(train))
LR = 7""")
    notebook.run("%ranks --now assert LR == 7")
    notebook.run(
        "pathlib.Path('finish').touch(); assert [set(run.result(60)[0]) for run in runs] == [{0.1}, {0.01}]"
    )
    notebook.run("os.remove('finish'); run = group.submit(train); LR = 8")
    notebook.run("%ranks --now LR = LR")
    notebook.run("assert finish(run)[0][-1] == 8")


def test_a_snapshot_in_a_pause_is_of_the_run_and_the_edit_still_arrives_afterwards(notebook):
    notebook.run("LR = 0.1; run = group.submit(lambda: [LR for _ in until_told()]); LR = 0.5")
    notebook.run("with group.paused(): assert group.pull('LR') == [0.5] * 2; group.snapshot()")
    notebook.run("assert set(finish(run)[0]) == {0.1}; group.restore(); assert group.pull('LR') == [0.5] * 2")


@pytest.mark.parametrize(
    ("visit", "is_level", "words"),
    [
        ("%ranks --now for step in range(10**6): pass", True, ""),
        ("%ranks --now step = 10**6", True, "global step"),
        ("%ranks --now global step; step = 10**6", False, ""),
        ("%ranks --now --keep step = 10**6", False, ""),
        ("group.pause(); group.execute('step = 0'); group.push(step=10**6); group.resume()", False, "global"),
    ],
)
def test_the_loops_own_names_are_the_visits_own_but_a_flag_is_shared(notebook, visit, is_level, words):
    notebook.run("""%%ranks --background
step = taken = 0; enough = False
for _ in until_told():
    step += 1; taken += 1
    if enough: break""")
    notebook.run("with group.paused(): pass")  # the first pause says what can be reached
    said = notebook.run(visit).stderr
    assert words in said if words else said == ""
    notebook.run("%ranks --now enough = True")
    notebook.run(f"group.futures[-1].result(60); assert group.pull('step == taken') == [{is_level}] * 2")


def test_a_cell_that_only_sets_a_mode_is_told_of_keep(notebook):
    notebook.run("%%ranks --background\nnet = mlp()\nfor _ in until_told(): pass")
    assert "--keep" in notebook.run("%ranks --now net.eval();").stderr
    assert notebook.run("%ranks --now assert net.training; net.eval(); net(batch(0));").text == ""
    assert notebook.run("%ranks --now --keep net.eval(); torch.manual_seed(7); net(batch(0));").text == ""
    notebook.run("finish(group.futures[-1])")
    notebook.run("%ranks assert not net.training and torch.initial_seed() == 7")


ACCUMULATE = """
def accumulate(most):
    net = DDP(mlp()); sgd = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(most):
        for part in range(2):
            with contextlib.nullcontext() if part else net.no_sync():
                net(batch(2 * step + part)).square().mean().backward()
        sgd.step(); sgd.zero_grad()
        if step == 2: pathlib.Path("under way").touch()
        if nbkit.all_reduce_mean(float(os.path.exists("finish"))): break
    return step + 1, [each.tolist() for each in net.state_dict().values()]
pathlib.Path("under way").unlink(missing_ok=True)
run = group.submit(accumulate, 10**6)
while not os.path.exists("under way"): time.sleep(0.01)
"""


@pytest.mark.parametrize("ranks", ["0", "0,1"])
def test_a_look_with_gradients_leaves_an_accumulating_run_exact(notebook, ranks):
    notebook.run(ACCUMULATE)
    notebook.run(f"%%ranks {ranks} --now\nnet.eval(); net(batch(0));")
    notebook.run(
        "with group.paused(): pass\ngot = finish(run); assert got == group.run(accumulate, got[0][0])"
    )


@pytest.mark.parametrize("pull", ["group.pull('model', rank=0)", "group.pull('model')[1]"])
def test_a_pulled_model_that_comes_back_is_the_ranks_own(notebook, pull):
    notebook.run("model = mlp(); sgd = torch.optim.SGD(model.parameters(), 0.1)")
    notebook.run("%ranks one_step(model, sgd);")
    notebook.run(f"model = {pull}")
    assert notebook.run("%ranks assert one_step(model, sgd) > one_step(model, sgd)").text == ""


def test_a_deep_edit_spares_what_the_ranks_have_written_beside_it(notebook):
    notebook.run("state = {'w': torch.zeros(2), 'a': {'b': [{'c': {'d': {'step': 0, 'lr': 0.1}}}]}}")
    notebook.run("state['a']['again'] = state; inner = state['a']['b'][0]['c']['d']")
    notebook.run("%ranks state['a']['b'][0]['c']['d']['step'] = 7")
    notebook.run("inner['lr'] = 0.5")
    notebook.run("%ranks assert state['a']['b'][0]['c']['d'] == {'step': 7, 'lr': 0.5}")


def test_a_value_that_is_read_through_globals_follows_the_notebook(notebook):
    notebook.run("config = {'lr': 0.1}\ndef setting(name): return globals()[name]")
    notebook.run("%ranks config; assert setting('config')['lr'] == 0.1")
    notebook.run("config['lr'] = 0.5")
    notebook.run("%ranks assert setting('config')['lr'] == 0.5")


@pytest.mark.parametrize(
    ("visit", "mend"),
    [
        ("%%ranks 0 --now\nnbkit.training.set_lr(sgd, 0.01)", "%%ranks 1\nnbkit.training.set_lr(sgd, 0.01)"),
        ("%ranks --now if rank == 0: sgd.param_groups[0]['lr'] = 0.01", "group.align(1)"),
        ("%%ranks 0 --now\nnet.module[0].weight.data.zero_();", "group.align(0)"),
    ],
)
def test_a_run_whose_replicas_would_part_stays_paused_until_that_is_mended(notebook, visit, mend):
    notebook.run("""%%ranks --background
net = DDP(mlp()); sgd = torch.optim.SGD(net.parameters(), 0.1)
for _ in until_told(): one_step(net, sgd)""")
    assert "stays paused" in notebook.run(visit, raises="GroupError").error["evalue"]
    notebook.run("group.resume()", raises="GroupError")
    notebook.run(mend)
    notebook.run("run = group.futures[-1]; group.resume(); finish(run); zero, one = group.pull('net')")
    notebook.run("assert all(map(torch.equal, zero.parameters(), one.parameters()))")


def test_pause_moves_a_foreground_run_to_the_background_with_its_table(notebook):
    notebook.run("""def train():
    log = nbkit.MetricLogger()
    for _ in log.log_every(until_told(), header="going"): log.update(loss=rate); time.sleep(0.01)
    return rate""")
    for code, ending in (
        ("%%ranks\nprint('ended at', train())", None),
        ("with contextlib.suppress(Exception): group.run(train)", [2, 2]),
        ("group.submit(train).result()", [2, 2]),
    ):
        notebook.run("group.push(rate=1)")
        notebook.models.clear()
        cell = notebook.send(code, stop_on_error=True)
        behind = notebook.send("group.close()")
        notebook.act("pause")
        notebook.finish(cell), notebook.finish(behind)
        assert "moved the run to the background" in (cell.traceback if ending else cell.stdout)
        assert bool(cell.error) == bool(ending)
        notebook.run("%ranks --now rate = 2")
        notebook.run("assert group.futures[-1].state == 'paused'; group.resume()")
        notebook.run(f"assert finish(group.futures[-1]) == {ending}")
        notebook.until(lambda cell=cell: "Done." in cell.text)
        assert cell.text.count("smoothed") == 1
        assert ending or "ended at 2" in cell.text


def test_pause_leaves_a_run_in_its_cell_if_ending_that_would_close_the_group(notebook):
    notebook.models.clear()
    cell = notebook.send("""def train():
    log = nbkit.MetricLogger()
    for _ in log.log_every(until_told()): log.update(loss=1); time.sleep(0.01)
    return "trained"
print(nbkit.launch(train, devices="cpu", start_method="forkserver")); os.remove("finish")""")
    notebook.act("pause")
    notebook.until(lambda: ">Paused<" in notebook.live_html(cell))
    (notebook.cwd / "finish").touch()
    notebook.act("resume")
    assert "['trained', 'trained']" in notebook.finish(cell).stdout


def test_edits_to_the_users_modules_reach_the_ranks_and_nothing_else_does(notebook):
    (notebook.cwd / "settings.py").write_text("""
import os
lr, decay, own_rank = 0.1, 0.0, int(os.environ.get("RANK", -1))
width, table, gone = 2 * 4, dict(a=dict(b=1, c=1)), 1
class Net: dropout = 0.0
def load(): global width; width = 32
""")
    read = (
        "settings.lr, settings.decay, settings.width, settings.table, settings.Net.dropout, settings.own_rank"
    )

    def check(*values):
        notebook.run(f"got = group.pull({read!r}); assert got == [(*{values}, 0), (*{values}, 1)], got")

    notebook.run("import settings; settings.width = 16; setattr(settings, 'decay', 0.5)")
    check(0.1, 0.5, 16, {"a": {"b": 1, "c": 1}}, 0.0)
    notebook.run("%ranks settings.table['a']['b'] = 7")
    notebook.run("settings.lr = 0.001; settings.Net.dropout = 0.2; settings.load(); del settings.gone")
    notebook.run("settings.table['a']['c'] = 2")
    check(0.001, 0.5, 32, {"a": {"b": 7, "c": 2}}, 0.2)
    notebook.run("%ranks assert not hasattr(settings, 'gone')")
    notebook.run("group.restart()")
    check(0.001, 0.5, 32, {"a": {"b": 1, "c": 2}}, 0.2)
    notebook.run("run = group.submit(lambda: {settings.lr for _ in until_told()}); settings.lr = 5")
    notebook.run("%ranks --now assert settings.lr == 5")
    notebook.run("assert finish(run) == [{0.001}] * 2")
    notebook.run("%ranks assert settings.lr == 5")
    notebook.run("import importlib; importlib.reload(settings);")
    check(0.1, 0.0, 8, {"a": {"b": 1, "c": 1}}, 0.0)


@pytest.mark.parametrize("seeding", ["torch.manual_seed", "nbkit.seed_everything"])
def test_seeding_the_notebook_says_once_that_the_ranks_are_not_seeded(notebook, seeding):
    notebook.run("nbkit.runtime.seeds._has_told = False")
    said = [notebook.run(f"{seeding}({seed}); group.run(int);").stderr for seed in (5, 6)]
    assert [each.count("does not seed the ranks") for each in said] == [1, 0]


def test_only_a_value_that_is_slow_to_check_is_named_as_such(notebook):
    notebook.run("""class Slow:
    def __getstate__(self): time.sleep(0.6); return {}
slow = Slow()""")
    said = "".join(notebook.run("%ranks slow, nn, torch;").stderr for _ in range(3))
    assert said.count("nbkit: checking whether") == 1
    assert "`slow`" in said


@pytest.mark.parametrize(
    ("value", "on_ranks", "in_notebook", "merged"),
    [
        ("dict(step=0, lr=1)", "v['step'] = 7", "v['lr'] = 2", "dict(step=7, lr=2)"),
        ("dict(step=0)", "v['step'] = 7", "v['step'] = 2", "dict(step=2)"),
        ("[dict(a=0)]", "v.append(5)", "v[0]['a'] = 1", "[dict(a=1), 5]"),
        ("[dict(a=0)]", "v[0]['a'] = 1", "v.append(5)", "[dict(a=1), 5]"),
        ("dict(n=[], lr=1)", "v['n'].extend([1] * 2000)", "v['lr'] = 2", "dict(n=[1] * 2000, lr=2)"),
        ("dict(n=[0] * 10**6, lr=1)", "v['n'][0] = 1", "v['lr'] = 2", "dict(n=[1] + [0] * 999_999, lr=2)"),
    ],
)
def test_edits_on_both_sides_merge(started, value, on_ranks, in_notebook, merged):
    started.run(f"v = {value}; group.execute({on_ranks!r}); {in_notebook}")
    started.run(f"assert group.pull('v') == [{merged}] * 2")


@pytest.mark.parametrize(
    ("value", "edit"),
    [
        ("[0]", "v['it'].append({})"),
        ("{0}", "v['it'].add({})"),
        ("[dict(n=3), dict(n=4)]", "v['it'].reverse() if {} == 2 else v['it'][0].update(lr=5)"),
        ("bytearray(4)", "v['it'][{}] = 1"),
        ("dict.fromkeys(range(2000))", "v['it'][{}] = 1"),
        ("[dict.fromkeys(range(900)) for _ in range(30)]", "v['it'][-1][{}] = 1"),
    ],
)
def test_edits_that_cannot_be_merged_are_refused_and_both_ways_out_work(started, value, edit):
    started.run(f"v = dict(it={value}, lr=1); group.execute({edit.format(1)!r}); theirs = group.pull('v')[0]")
    started.run(f"{edit.format(2)}; v['lr'] = theirs['lr'] = 2")
    refused = started.run("%ranks ran = v", raises="RankError").traceback
    assert "`v['it']" in refused
    assert "group.push(v=v)" in refused
    started.run("assert group.pull('v') == [theirs] * 2")
    started.run("group.push(v=v); assert group.pull('v') == [v] * 2; group.execute('del v')")


def test_a_fault_names_what_it_has_left_apart_and_align_mends_only_that(notebook):
    cell = notebook.run(
        """%%ranks
class Trainer: pass
model, trainer, state, step, seen = DDP(mlp()), Trainer(), {"epoch": 0}, 0, 0
sgd, trainer.step = torch.optim.SGD(model.parameters(), 0.1), 0
average, by_hand, ticks = torch.optim.swa_utils.AveragedModel(model.module), mlp(), torch.tensor(0)
while step < 10:
    loss = one_step(model, sgd); seen += rank
    if rank == 0 and step == 3: model.module.eval(); raise KeyError("typo")
    by_hand[0].weight.data.lerp_(model.module[0].weight.data, 0.5); ticks += 1
    average.update_parameters(model.module); step += 1; trainer.step += 1; state["epoch"] += 1""",
        raises="RankError",
    )
    for name in ("step", "trainer.step", "state['epoch']", "model", "average", "by_hand", "ticks"):
        assert f"`{name}` differs" in cell.traceback
    assert not any(words in cell.traceback for words in ("intact", "`seen`", "`loss`"))
    assert "group.align(1)" in cell.traceback
    notebook.run("%ranks 1 / 0", raises="RankError")
    notebook.run("group.align(1)")
    notebook.run("""%%ranks
assert (step, trainer.step, state["epoch"], average.n_averaged, seen) == (4, 4, 4, 4, 4 * rank)
assert all(each.training for each in model.modules()) and ticks == 4""")
    notebook.run("assert torch.equal(*group.pull('by_hand[0].weight'))")


def test_a_fault_clears_only_the_gradients_that_its_call_has_made(notebook):
    notebook.run("""%%ranks
kept, cut = mlp(), mlp()
adam, sgd = torch.optim.Adam(kept.parameters()), torch.optim.SGD(cut.parameters())
for each in (kept, cut): each(batch(0)).sum().backward()""")
    cell = notebook.run("%ranks cut(batch(1)).sum().backward(); kept(batch(1)); 1 / rank", raises="RankError")
    assert "left in `sgd` were cleared" in cell.traceback
    notebook.run("%ranks assert cut[0].weight.grad is None and kept[0].weight.grad is not None")


def test_using_a_tokenizer_on_both_sides_is_no_edit(started):
    started.run("""import tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a"); del words
group.execute("tokenizer(['a'], truncation=True, max_length=3); tokenizer.add_tokens(['new']);")
tokenizer(["a"], padding=True)
assert group.pull("len(tokenizer)") == [2, 2]; del tokenizer""")
