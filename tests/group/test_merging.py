"""Rule 2: what the ranks have trained is never overwritten by accident."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbkit
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.sync.merger import MOST_OBJECTS


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    optimizer.zero_grad()
    (model(torch.eye(4)) - torch.eye(4)).square().mean().backward()
    optimizer.step()


def trained(steps=1):
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), 0.1, fused=True)
    for _ in range(steps):
        train(model, optimizer)
    return model.state_dict()


def disown_all():
    """Other tests leave a `model` on the shared ranks, which would hide the notebook's."""
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__") and name not in PREDEFINED]:
        del names[name]


@pytest.fixture
def notebook(group):
    """Runs code as a plain cell would, in the namespace that the ranks take their names from."""
    namespace = vars(sys.modules["__main__"])
    before = dict(namespace)
    namespace.update(mlp=mlp, train=train, torch=torch, nn=nn, nbkit=nbkit, SimpleNamespace=SimpleNamespace)
    group.run(disown_all)
    yield lambda code: exec(code, namespace)
    namespace.clear()
    namespace.update(before)
    group.run(disown_all)


def weights(group, expression):
    return group.pull(expression, rank=1).state_dict()


@pytest.mark.parametrize(
    ("made", "model", "edit", "afterwards", "hidden"),
    [
        ("model = mlp()", "model", "model.eval()", "model", True),
        ("model = mlp()", "model", "model[0].weight.data.zero_()", "model", True),
        ("box = {'model': mlp(), 'note': 1}", "box['model']", "box['note'] = 2", "box['model']", False),
        ("box = SimpleNamespace(model=mlp(), note=1)", "box.model", "box.note = 2", "box.model", False),
        ("box = [mlp()]", "box[0]", "box = {'other': box[0]}", "box['other']", False),
        ("model = mlp()", "model", "larger = nn.Sequential(model, nn.ReLU())", "larger[0]", False),
        ("model = mlp()", "model", "model = nn.Sequential(*model)", "model", False),
        ("model = mlp()", "model", "best, model = model, None", "best", False),
    ],
)
def test_an_edit_around_a_trained_model_keeps_its_weights(
    group, notebook, capsys, made, model, edit, afterwards, hidden
):
    notebook(made)
    group.execute(f"train({model})")
    notebook(edit)
    group.execute("pass")  # the ranks drop the names that have gone
    group.execute(f"{afterwards};")
    torch.testing.assert_close(weights(group, afterwards), trained())
    assert capsys.readouterr().err.count("the ranks have trained their copy") == hidden
    if "note" in edit:
        assert group.pull(edit.removesuffix(" = 2")) == [2, 2]


@pytest.mark.parametrize(
    "write", ["box['w'].data.add_(1)", "box['w'].numpy()[:] += 1", "box['w'] = box['w'] + 1"]
)
def test_a_bare_tensor_is_kept_however_it_was_changed(group, notebook, write):
    notebook("box = {'w': torch.zeros(2), 'a': torch.zeros(2).numpy(), 'note': 1}")
    group.execute(f"{write}; box['a'] += 2")
    notebook("box['note'] = 2")
    assert group.pull("box['w'].tolist(), box['a'].tolist()") == [([1, 1], [2, 2])] * 2


def test_both_sides_edits_of_a_trainer_count(group, notebook, capsys):
    notebook(
        "trainer = SimpleNamespace(model=mlp(), teacher=mlp(), epochs=1, step=0, dice=torch.Generator())"
    )
    group.execute("""
trainer.adam = torch.optim.AdamW(trainer.model.parameters(), 0.1); train(trainer.model, trainer.adam)
trainer.teacher.eval().requires_grad_(False); trainer.step += 1; trainer.dice.manual_seed(5);""")
    notebook("trainer.epochs = 2")
    group.execute("train(trainer.model, trainer.adam)")
    torch.testing.assert_close(weights(group, "trainer.model"), trained(2))
    got = group.pull("trainer", rank=0)
    assert (got.epochs, got.step, got.dice.initial_seed()) == (2, 1, 5)
    assert not got.teacher.training
    assert not got.teacher[0].weight.requires_grad
    assert capsys.readouterr().err == ""


def test_tensors_that_cannot_be_carried_over_keep_their_container(group, notebook, capsys):
    notebook("box = {'note': 1, 'cache': {}}")
    group.execute("box['cache']['w'] = torch.ones(1)")
    notebook("box['note'] = 2")
    assert group.pull("box['cache']['w'].item(), box['note']") == [(1, 2)] * 2
    assert capsys.readouterr().err == ""
    notebook("box['cache'] = None")
    assert group.pull("box['cache']['w'].item()") == [1, 1]
    assert "group.push(box=box)" in capsys.readouterr().err


def test_a_rebuilt_container_keeps_what_stands_in_a_tensors_place(group, notebook):
    notebook("box = {'w': torch.zeros(1), 'lr': 1}")
    group.execute("box['w'] = box['w'] + 1")
    notebook("box = {**box, 'lr': 2}")
    assert group.pull("box['w'].item(), box['lr']") == [(1, 2)] * 2


def test_a_new_head_arrives_on_a_trained_model(group, notebook):
    notebook("model = mlp()")
    group.execute("train(model)")
    notebook(
        "model[2] = nn.Linear(4, 7); model[0].requires_grad_(False); larger = nn.Sequential(model.eval())"
    )
    (got,) = group.pull("larger", rank=0)
    assert (got[2].out_features, got.training, got[0].weight.requires_grad) == (7, False, False)
    torch.testing.assert_close(got[0].weight, trained()["0.weight"])


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_a_later_scheduler_sets_the_rates_that_it_would_in_one_process(group, notebook, optimizer):
    notebook("box = SimpleNamespace(model=mlp(), note=1)")
    notebook(f"box.o = torch.optim.{optimizer}(box.model.parameters(), 1)")
    group.execute("train(box.model, box.o)")
    notebook("box.warm = torch.optim.lr_scheduler.LinearLR(box.o, 0.2, 1, 4)")
    rates = []
    for _ in range(3):
        rates.append(group.pull("box.o.param_groups[0]['lr']")[0])
        group.execute("train(box.model, box.o); box.warm.step()")
        notebook("box.note += 1")
    assert rates == pytest.approx([0.2, 0.4, 0.6])


def test_a_part_named_later_is_the_ranks_own_part(group, notebook):
    notebook("box = {'model': mlp(), 'note': 1}")
    group.execute("box['model'][2].bias.data += 1")
    notebook("box['note'] = 2")
    group.execute("box;")
    notebook("first = box['model'][0]")
    assert group.pull("first is box['model'][0]") == [True, True]


def test_a_model_pushed_under_another_name_is_a_copy(group, notebook):
    notebook("model = mlp(); adam = torch.optim.AdamW(model.parameters(), 0.1)")
    for name in "early", "late":
        group.push(**{name: sys.modules["__main__"].model})
        group.execute("train(model, adam)")
    torch.testing.assert_close(weights(group, "model"), trained(2))
    for name in "early", "late":
        torch.testing.assert_close(weights(group, name), mlp().state_dict())
    group.execute("del early, late")


def test_edited_buffers_and_new_parametrizations_arrive_but_spare_a_buffer_that_was_moved(group, notebook):
    notebook("model = mlp()")
    group.execute("model[1].running_var = model[1].running_var + 6; model[2].bias.data.fill_(3);")
    notebook("model[1].running_mean += 5; nn.utils.parametrizations.weight_norm(model[2])")
    looks = "model[1].running_mean[0], model[1].running_var[0], model[2].bias[0], type(model[2]).__name__"
    assert group.pull(looks) == [(5, 7, 3, "ParametrizedLinear")] * 2


def test_lazy_and_sparse_tensors_are_kept_too(group, notebook):
    notebook("box = [nn.LazyLinear(2), torch.eye(2).to_sparse(), torch.eye(2).to_sparse()]")
    group.execute("box[0](torch.ones(3)); box[1] *= 2")
    notebook("box[0].eval(); box[2] *= 5")
    looks = "box[0].weight.shape, box[0].training, box[1].sum().item(), box[2].sum().item()"
    assert group.pull(looks) == [((2, 3), False, 4, 10)] * 2


class Rebuilt(nn.Linear):
    def __reduce__(self):
        return Rebuilt, (1, 1), vars(self)


def test_a_module_that_pickles_by_its_constructor_keeps_its_weights(group, notebook):
    sys.modules["__main__"].model = model = Rebuilt(1, 1)
    assert group.pull("model.weight.item()") == [model.weight.item()] * 2


def test_an_optimizers_state_and_a_schedulers_step_are_kept(group, notebook, capsys):
    notebook("model = mlp(); adam = torch.optim.AdamW(model.parameters(), 0.1)")
    notebook("steps = torch.optim.lr_scheduler.StepLR(adam, 9)")
    group.execute("train(model, adam); steps.step()")
    notebook("adam.param_groups[0]['note'] = 5")
    group.execute("train(model, adam); steps.step()")
    torch.testing.assert_close(weights(group, "model"), trained(2))
    assert group.pull("steps.last_epoch, adam.param_groups[0]['note']") == [(2, 5)] * 2
    assert "`adam` changed in the notebook" in capsys.readouterr().err


def test_a_new_object_replaces_the_trained_one_and_frees_it(group, notebook, capsys):
    notebook("box = {'model': mlp()}; box['model'].cycle = [box['model']]")
    group.execute("import gc, weakref; train(box['model']); old = weakref.ref(box['model'])")
    notebook("box = {'model': mlp()}")
    torch.testing.assert_close(weights(group, "box['model']"), mlp().state_dict())
    assert group.pull("gc.collect() * 0 or old() is None") == [True, True]
    assert capsys.readouterr().err == ""


def test_an_edit_of_an_untrained_model_arrives_and_its_optimizer_follows(group, notebook, capsys):
    notebook("model = mlp(); model[1].bias.data += 1; model.eval()")
    group.execute("adam = torch.optim.AdamW(model.parameters(), 0.1)")
    notebook("model.load_state_dict(mlp().state_dict()); model.train()")
    group.execute("train(model, adam); del adam")
    torch.testing.assert_close(weights(group, "model"), trained())
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("sent", ["named", "pushed"])
@pytest.mark.parametrize(
    "held", ["model", "nn.parallel.DistributedDataParallel(model)", "nbkit.wrap_fsdp(model)"]
)
def test_a_later_optimizer_trains_the_ranks_model(group, notebook, held, sent):
    notebook("model = mlp()")
    if sent == "pushed":
        group.push(model=sys.modules["__main__"].model)
    group.execute(f"model = {held}; train(model)")
    notebook("model[1].bias.requires_grad_(False); sgd = torch.optim.SGD(model[2].parameters(), 0.1)")
    if sent == "pushed":
        group.push(sgd=sys.modules["__main__"].sgd)
    group.execute("train(model, sgd)")
    train(alone := mlp())
    train(alone, torch.optim.SGD(alone[2].parameters(), 0.1))
    torch.testing.assert_close(weights(group, "model")["2.weight"], alone[2].weight)


def test_a_notebook_optimizer_follows_its_model_when_that_is_pushed(group, notebook):
    notebook("model = mlp(); sgd = torch.optim.SGD(model.parameters(), 0.1)")
    group.execute("train(model, sgd); train(model, sgd)")
    group.push(model=sys.modules["__main__"].model)
    group.execute("train(model, sgd)")
    train(alone := mlp(), torch.optim.SGD(alone.parameters(), 0.1))
    torch.testing.assert_close(weights(group, "model"), alone.state_dict())


def test_a_view_that_follows_its_base_shares_its_memory(group, notebook):
    notebook("flat = torch.zeros(6); half = flat[3:]; stale = torch.zeros(2)")
    group.execute("flat += 1; stale;")
    notebook("stale += 5; first = stale[:1]")
    group.execute("half += 1")
    assert group.pull("flat.tolist(), first.item()") == [([1, 1, 1, 2, 2, 2], 5)] * 2


def test_a_value_that_is_too_large_to_search_is_named_once(group, notebook, capsys):
    notebook(f"box = {{'model': mlp(), 'note': 1, 'rows': [[] for _ in range({MOST_OBJECTS})]}}")
    group.execute("train(box['model'])")
    for note in (2, 3):
        notebook(f"box['note'] = {note}")
        assert group.pull("box['note']") == [note, note]
    torch.testing.assert_close(weights(group, "box['model']"), trained())
    assert capsys.readouterr().err.count("`box` holds more than") == 1


def test_a_function_with_scalar_arguments_sees_each_edit_of_the_notebook(group, notebook):
    """Such calls go past the pickler."""
    names = vars(sys.modules["__main__"])
    notebook("scale = 2\ndef scaled(x, by=1): return x * scale * by")
    assert [group.run(names["scaled"], 3, by=by) for by in (1, 10)] == [[6, 6], [60, 60]]
    notebook("scale = 5")
    assert group.run(names["scaled"], 3) == [15, 15]
    notebook("def scaled(x): return -x * scale")
    assert group.run(names["scaled"], 3) == [-15, -15]
    notebook("scale = 7")
    assert group.run(eval("lambda x: scaled(x) + rank", names), 1) == [-7, -6]
