"""Rule 1, in a real kernel: the ranks' names shadow the notebook's."""

import os

import pytest

pytestmark = pytest.mark.usefixtures("long_hold")

# As on Colab, whose IPython needs a module that its Python lacks.
LOAD_AUTORELOAD = "import importlib, sys; sys.modules.setdefault('imp', importlib)\n%load_ext autoreload"


def shown(kernel, code):
    return kernel.run(code).text.strip()


def test_an_edit_in_the_notebook_takes_effect(kernel):
    kernel.run("rate = 1\nclass Scaled:\n    def value(self): return rate * 10")
    kernel.run("%%ranks\nscaled = Scaled()\ndef twice(): return 2 * rate")
    kernel.run("rate = 3")
    assert shown(kernel, "%ranks scaled.value(), twice()") == "(30, 6)"
    kernel.run("class Scaled:\n    def value(self): return -rate")
    assert "`scaled`" in kernel.run("%ranks pass").stderr
    assert shown(kernel, "%ranks Scaled().value(), scaled.value()") == "(-3, 30)"


def test_changes_made_in_place_travel_and_unchanged_data_does_not(kernel):
    kernel.run("data = torch.zeros(4); options = {'depth': 1}")
    address = shown(kernel, "group.run(lambda: data.data_ptr())")
    assert shown(kernel, "group.run(lambda: data.data_ptr())") == address
    kernel.run("data.numpy()[0] = 5; options['depth'] = 2")
    assert shown(kernel, "%ranks data.sum().item(), options") == "(5.0, {'depth': 2})"


def test_a_name_that_the_ranks_assigned_is_theirs_and_that_is_said_once(kernel):
    kernel.run("count = 5")
    kernel.run("%ranks count")
    kernel.run("%ranks count = 5")  # the very same object
    kernel.run("count = 6")
    cell = kernel.run("%ranks count")
    assert cell.displays == [{"text/plain": "5"}]
    assert "group.push(count=count)" in cell.stderr
    assert kernel.run("%ranks count").stderr == ""
    assert shown(kernel, "group.push(count=count)\ngroup.pull('count')") == "[6, 6]"
    kernel.run("%ranks del count")
    assert shown(kernel, "count = 7\ngroup.pull('count')") == "[7, 7]"


def test_a_hidden_edit_inside_a_config_is_said_too(kernel):
    kernel.run("config = {'lr': 1}; group.push(config=config)")
    assert kernel.run("%ranks config").stderr == ""
    kernel.run("config['lr'] = 2")
    assert "`config` changed in the notebook" in kernel.run("%ranks config").stderr


def test_a_name_can_be_owned_by_one_rank_only(kernel):
    kernel.run("level = 1")
    kernel.run("%%ranks 0\nlevel = 10")
    assert shown(kernel, "level = 2\ngroup.pull('level')") == "[10, 2]"


def test_a_deleted_notebook_name_is_gone_on_the_ranks(kernel):
    kernel.run("brief = 1")
    kernel.run("%ranks brief")
    kernel.run("del brief")
    assert "NameError" in kernel.run("%ranks brief", raises="RankError").traceback


def test_functions_share_the_ranks_namespace_and_leave_the_notebooks_alone(kernel):
    kernel.run(
        "tally = 0\ndef bump():\n    global tally\n    tally += rank + 1\ngroup.run(bump); group.run(bump)"
    )
    assert shown(kernel, "group.pull('tally'), tally") == "([2, 4], 0)"


def test_an_optimizer_sent_later_still_trains_the_model_sent_earlier(kernel):
    kernel.run(
        "line = torch.nn.Linear(1, 1, bias=False); line.weight.data.fill_(1)\n"
        "sgd = torch.optim.SGD(line.parameters(), lr=0.5)\n"
        "decay = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)"
    )
    kernel.run("%ranks line = torch.nn.parallel.DistributedDataParallel(line)")
    kernel.run("%ranks line(torch.ones(1)).backward(); sgd.step()")
    kernel.run("%ranks decay.step()")
    assert shown(kernel, "%ranks line.module.weight.item(), sgd.param_groups[0]['lr']") == "(0.5, 0.25)"
    assert shown(kernel, "line.weight.item()") == "1.0"


def test_a_notebook_model_trained_in_place_is_not_sent_over_again(kernel):
    kernel.run("class Own(torch.nn.Linear): pass\nown = Own(1, 1)")
    kernel.run("%ranks own.weight.data.fill_(7);")
    kernel.run(
        "import copy, pickle; pickle.dumps(own); copy.deepcopy(own); Own.__annotations__; Own.extra = 2"
    )
    assert shown(kernel, "%ranks own.weight.item(), own.extra") == "(7.0, 2)"
    kernel.run("own = Own(1, 1); own.weight.data.fill_(1)")
    assert shown(kernel, "%ranks own.weight.item()") == "1.0"


def test_a_small_notebook_change_does_not_discard_trained_weights(kernel):
    kernel.run("pupil = torch.nn.Linear(1, 1)")
    kernel.run("%ranks torch.nn.init.constant_(pupil.weight, 5);")
    kernel.run("pupil.eval()")
    cell = kernel.run("%ranks pupil.weight.item()")
    assert cell.displays == [{"text/plain": "5.0"}]
    assert "the ranks have trained their copy" in cell.stderr
    assert shown(kernel, "%ranks pupil.weight.item()") == "5.0"


def test_imported_random_functions_use_the_ranks_own_generators(kernel):
    kernel.run(
        "from random import randint, random as share\nfrom numpy.random import rand\n"
        "def draw(seed): nbkit.seed_everything(seed); return randint(0, 10**9), share(), rand()"
    )
    kernel.run("assert group.run(lambda: draw(rank)) == [draw(0), draw(1)]")


def test_a_notebook_variable_called_rank_is_pointed_out(kernel):
    kernel.run("rank = 8; from gzip import open")
    cell = kernel.run("%ranks rank < 2, open.__module__")
    kernel.run("del rank, open")
    assert cell.displays == [{"text/plain": "(True, 'gzip')"}]
    assert "does not see the notebook's rank = 8" in cell.stderr


def test_settings_made_after_the_start_reach_the_ranks(kernel):
    kernel.run(
        "import logging, os; os.environ['LATER'] = 'yes'; torch.set_default_dtype(torch.float64)\n"
        "logging.basicConfig(format='said %(message)s')\n"
        "diary = logging.getLogger('d'); diary.setLevel('INFO')"
    )
    cell = kernel.run("%ranks diary.info('hello'); os.environ['LATER'], torch.ones(1).dtype")
    kernel.run("del os.environ['LATER']; torch.set_default_dtype(torch.float32)")
    assert cell.displays == [{"text/plain": "('yes', torch.float64)"}]
    assert "said hello" in cell.stderr
    assert shown(kernel, "%ranks 'LATER' in os.environ, torch.ones(1).dtype") == "(False, torch.float32)"


def test_functools_decorators_and_torch_compile(kernel):
    kernel.run(
        """import functools
class Lazy:
    @functools.cached_property
    def value(self): return 3
@functools.singledispatch
def kind(x): return "any"
@kind.register
def _(x: int): return "int"
@torch.compile(backend="eager")
def compiled(x): return x"""
    )
    assert shown(kernel, "%ranks Lazy().value, kind(1), kind('')") == "(3, 'int', 'any')"
    assert "torch.compile made it" in kernel.run("%ranks compiled(1)", raises="TypeError").traceback


def test_a_returned_instance_does_not_rewrite_its_class(kernel):
    kernel.run("offset = 1\nclass Plus:\n    def value(self): return offset")
    kernel.run("%ranks Plus.value = lambda self: -1; plus = Plus()")
    assert (
        shown(kernel, "plus2 = group.pull('plus', rank=0); offset = 2\ntype(plus2) is Plus, plus2.value()")
        == "(True, 2)"
    )


def test_a_class_made_on_the_ranks_survives_a_round_trip(kernel):
    kernel.run("%%ranks\ngain = 1\nclass Theirs:\n    def value(self): return gain\ntheirs = Theirs()")
    kernel.run("group.push(back=group.pull('theirs', rank=0))")
    assert shown(kernel, "%ranks gain = 2; theirs.value()") == "2"


def test_all_sorts_of_notebook_code(kernel):
    kernel.run(
        """import abc, collections, dataclasses, enum, functools, inspect, io, xml.dom.minidom
class Colour(enum.Enum): RED = 1
Pair = collections.namedtuple("Pair", "a b")
@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 2
    tags: list = dataclasses.field(default_factory=list)
class Base(abc.ABC):
    @abc.abstractmethod
    def size(self): ...
class Child(Base, torch.nn.Module):
    def __init__(self): super().__init__(); self.config = Config()
    @property
    def size(self): return self.config.width
def counter():
    n = 0
    def up():
        nonlocal n; n += 1
    return up, lambda: n
up, read = counter()
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@torch.no_grad()
def quiet(): return torch.is_grad_enabled(), Colour.RED.name"""
    )
    cell = """%%ranks
up(); file = io.BytesIO(); torch.save([Child(), Pair(1, Colour.RED), counter], file); file.seek(0)
child, pair, _ = torch.load(file, weights_only=False)
print(child.size, pair, dataclasses.asdict(Config()), read(), fib(20), quiet(), xml.dom.minidom.__name__)
print(inspect.getsource(counter).splitlines()[0])"""
    assert shown(kernel, cell).splitlines() == [
        "2 Pair(a=1, b=<Colour.RED: 1>) {'width': 2, 'tags': []} 1 6765 (False, 'RED') xml.dom.minidom",
        "def counter():",
    ]


def test_dataloader_workers_under_fork_and_spawn(kernel):
    kernel.run(
        """import dataclasses
shift = 100
@dataclasses.dataclass
class Batch:
    values: list
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index + shift
def collate(items): return Batch(items)"""
    )
    cell = """%%ranks 0
for method in ("fork", "spawn"):
    options = dict(collate_fn=collate, num_workers=1, multiprocessing_context=method)
    loader = torch.utils.data.DataLoader(Numbers(), 2, **options)
    print(list(loader) == [Batch([100, 101]), Batch([102, 103])])"""
    assert kernel.run(cell).stdout == "True\nTrue\n"


def test_an_unsendable_name_fails_only_if_it_is_needed(kernel):
    kernel.run("import threading, types; holder = types.SimpleNamespace(inner=[threading.Lock()])")
    kernel.run("def uses_holder(): return holder")
    cell = kernel.run("%%ranks\nprint('ran')\nuses_holder()", raises="TypeError")
    assert "holder.inner[0] (lock) cannot be sent" in cell.traceback
    assert cell.text == ""
    assert shown(kernel, "%%ranks\nholder = 1\nuses_holder()") == "1"


def test_tracebacks_show_cell_source(kernel):
    kernel.run("def explode():\n    return 1 / 0")
    number = int(shown(kernel, "len(In)"))
    lines = kernel.run("%%ranks\n\nx = 1\nif rank: explode()", raises="RankError").traceback.splitlines()
    assert lines[:5] == [
        "RankError: rank 1 raised ZeroDivisionError: division by zero",
        f"  cell {number}, line 4",
        "    if rank: explode()",
        f"  cell {number - 2}, line 2, in explode",
        "    return 1 / 0",
    ]
    assert f"SyntaxError: invalid syntax\n  cell {number + 1}, line 2\n    x = = 1" in (
        kernel.run("%%ranks\nx = = 1", raises="RankError").traceback
    )


def test_directory_path_and_reloaded_modules_follow_the_kernel(kernel):
    folder = kernel.cwd / "my project"
    (folder / "lib").mkdir(parents=True)
    module = folder / "lib" / "local_module.py"
    module.write_text("def value(): return 1")
    kernel.run("import importlib, os, sys; os.chdir('my project'); sys.path.append(os.path.abspath('lib'))")
    kernel.run("import local_module")
    assert shown(kernel, "%ranks os.path.basename(os.getcwd()), local_module.value()") == "('my project', 1)"
    module.write_text("def value(): return 22")
    assert shown(kernel, "%ranks local_module.value()") == "1"
    kernel.run("importlib.reload(local_module)")
    assert shown(kernel, "%ranks local_module.value()") == "22"
    kernel.run(f"{LOAD_AUTORELOAD}\n%autoreload 2")
    kernel.run("%ranks held = local_module.value")
    module.write_text("def value(): return 333")
    assert shown(kernel, "%ranks local_module.value(), held()") == "(333, 333)"
    kernel.run("%autoreload 0\nos.chdir('..')")


def test_autoreload_reaches_the_ranks_however_late_it_comes(fresh_kernel):
    kernel = fresh_kernel

    def write(name, value):
        path = kernel.cwd / f"{name}.py"
        path.write_text(f"class Thing:\n    def value(self):\n        return {value}\n")

    for name in "edited", "untouched", "only_there":
        write(name, 1)
    kernel.run("import nbkit, edited, untouched; group = nbkit.start(1, devices='cpu')")
    kernel.run("%ranks import only_there; things = [m.Thing() for m in (edited, untouched, only_there)]")
    kernel.run(LOAD_AUTORELOAD)
    write("edited", 22)
    write("only_there", 22)
    kernel.run("%autoreload")
    assert shown(kernel, "%ranks [each.value() for each in things]") == "[22, 1, 1]"
    kernel.run("%autoreload 2")
    assert shown(kernel, "%ranks [each.value() for each in things]") == "[22, 1, 22]"
    kernel.run("%aimport -only_there")
    write("only_there", 333)
    assert shown(kernel, "%ranks things[2].value()") == "22"


@pytest.mark.parametrize("where", ["", "%%ranks\n"])
def test_an_edited_class_says_once_who_keeps_the_old_code(kernel, where):
    name = f"Scaled{len(where)}"
    source = where + f"class {name}(torch.nn.Linear):\n    def forward(self, x): return super().forward(x) * "
    kernel.run(source + "1")
    kernel.run(f"%ranks kept = {{'model': torch.nn.Sequential({name}(2, 2))}}; rebuilt = {name}(2, 2)")
    assert kernel.run(source + "1").stderr + kernel.run("%ranks pass").stderr == ""
    said = kernel.run(source + "2").stderr + kernel.run(f"%ranks rebuilt = {name}(2, 2)").stderr
    assert said.count(f"the class {name} was edited") == 1
    assert "`kept`" in said
    assert "load_state_dict" in said
    assert kernel.run("%ranks del kept").stderr == ""
    assert kernel.run(source + f"3\nrebuilt = {name}(2, 2)").stderr == ""
    assert "was edited" not in kernel.run(f"%ranks rebuilt = {name}(2, 2)").stderr


def test_only_a_launchers_own_variables_are_held_back(group, monkeypatch):
    wanted = {"LORA_RANK": "8", "MASTER_KEY": "k", "RANK_PENALTY": "2", "MY_WORLD_SIZE": "3"}
    for name, value in (wanted | {"LOCAL_RANK": "5", "MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)
    for rank, variables in enumerate(group.run(lambda: dict(os.environ))):
        assert wanted.items() <= variables.items()
        assert variables["LOCAL_RANK"] == str(rank)
        assert variables["MASTER_PORT"] != "1"
