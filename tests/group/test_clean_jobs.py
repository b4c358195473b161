"""Each `%run` is a new job: nothing that one script does to the process reaches the next."""

import textwrap

import pytest

from nbkit.group.controller import machine
from tests.kernel import LONG_S, Kernel


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("jobs")) as kernel:
        kernel.run(
            "import nbkit, os, sys, torch\ngroup = nbkit.start(2, devices='cpu', start_method='forkserver')"
        )
        yield kernel


def write(notebook, name, source):
    (path := notebook.cwd / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))


def install(notebook, name, source):
    """As `pip install --target` would."""
    write(notebook, f"target/{name}/__init__.py", source)
    write(notebook, f"target/{name}-1.0.dist-info/RECORD", f"{name}/__init__.py,,\n")
    notebook.run("sys.path.append(os.path.abspath('target'))")


SETTINGS = """
import logging, random, signal, sys, warnings, numpy as np, torch
from omegaconf import OmegaConf

def settings():
    logger = logging.getLogger("job")
    return [
        torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
        torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.is_anomaly_enabled(),
        str(torch.get_default_device()), ("error", None, FutureWarning, None, 0) in warnings.filters,
        logger.level, logger.propagate, len(logger.handlers), len(logging.root.handlers), logging.root.level,
        logging.root.manager.disable, OmegaConf.has_resolver("twice"),
        signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
    ]

found, draws = settings(), (random.random(), np.random.rand(), torch.rand(1).item())
torch.use_deterministic_algorithms(True); torch.set_float32_matmul_precision("medium")
torch.set_num_threads(3); torch.backends.cudnn.benchmark = True; torch.set_anomaly_enabled(True)
random.seed(0); np.random.seed(0); torch.manual_seed(0)
torch.set_default_device("meta")
logging.basicConfig(level="INFO"); logging.disable("DEBUG")
logger = logging.getLogger("job"); logger.setLevel("ERROR"); logger.propagate = False
logger.addHandler(logging.NullHandler())
warnings.simplefilter("error", FutureWarning)
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
signal.signal(signal.SIGTERM, print)
assert all(before != after for before, after in zip(found, settings())), (found, settings())
"""


def test_settings_and_seeds_last_until_the_next_script_begins(notebook):
    write(notebook, "job.py", SETTINGS)
    notebook.run("found, draws = [], set()")
    for _ in range(3):
        notebook.run("%ranks %run job.py")
        notebook.run("del found[1:]; found.append(group.pull('found')); draws |= set(group.pull('draws'))")
        notebook.run("assert found[0] == found[-1]")
        notebook.run("%ranks assert torch.are_deterministic_algorithms_enabled()")
    notebook.run("assert len({number for three in draws for number in three}) == 18")
    notebook.run("group.restart()")


def test_what_a_cell_has_set_between_two_scripts_stays(notebook):
    write(notebook, "first.py", "import torch; torch.set_num_threads(3); torch.manual_seed(0)")
    write(notebook, "second.py", "import torch; seen = torch.get_num_threads(), torch.initial_seed()")
    notebook.run("%ranks %run first.py")
    notebook.run("%ranks torch.set_num_threads(2); torch.manual_seed(7);")
    notebook.run("%ranks %run second.py")
    notebook.run("assert group.pull('seen') == [(2, 7)] * 2; group.restart()")


def test_each_run_logs_to_its_own_file_even_after_a_cells_basic_config(notebook):
    source = """
    import logging, sys
    logging.basicConfig(filename=sys.argv[1], level="INFO", format="%(message)s")
    logging.info(sys.argv[1])
    """
    write(notebook, "job.py", source)
    notebook.run("%ranks import logging; logging.basicConfig()")
    for name in "a.log", "b.log":
        notebook.run(f"%ranks --ranks 0 %run job.py {name}")
    assert [(notebook.cwd / name).read_text() for name in ("a.log", "b.log")] == ["a.log\n", "b.log\n"]


TRACKER = """
import atexit, enum, logging
class Mode(enum.Enum): TRAIN = 1
logging.getLogger("tracker").addHandler(logging.NullHandler())
events = []
atexit.register(events.append, "the process ends")
def init(): atexit.register(events.append, "the run ends")
"""


def test_exit_handlers_run_once_and_a_library_keeps_what_its_import_set_up(notebook):
    install(notebook, "tracker", TRACKER)
    source = """
    import atexit, logging, sys, tracker
    tracker.events.append("start")
    assert vars(logging).setdefault("_first_mode", tracker.Mode) is tracker.Mode
    assert len(logging.getLogger("tracker").handlers) == 1
    tracker.init()
    atexit.register(tracker.events.append, "mine")
    atexit.unregister(atexit.register(print))
    log = open("unclosed.txt", "w"); log.write("final loss")
    assert not sys.argv[1:]
    """
    write(notebook, "job.py", source)
    one_run = ["start", "mine", "the run ends"]
    assert notebook.run("%ranks %run job.py").text == ""
    notebook.run(f"assert group.pull('tracker.events', rank=0) == {one_run}")
    assert (notebook.cwd / "unclosed.txt").read_text() == "final loss"
    with notebook.patched(machine, GRACE_S=LONG_S):  # rank 0 may be the later to run it
        notebook.run("%ranks %run job.py fail", raises="RankError")
    notebook.run(f"assert group.pull('tracker.events', rank=0) == {[*one_run, 'start']}")  # still usable
    notebook.run("%ranks %run job.py")
    notebook.run(f"assert group.pull('tracker.events', rank=0) == {one_run * 3}")


def test_an_error_in_a_library_outside_site_packages_points_to_the_users_line(notebook):
    install(notebook, "faulty", "def outer(): inner()\ndef inner(): 1 / 0\n")
    write(notebook, "target/mine.py", "import faulty\ndef go(): faulty.outer()\n")
    message = notebook.run("%ranks import mine; mine.go()", raises="RankError").error["evalue"]
    assert "in go" in message
    assert "in outer" not in message


def test_accelerate_starts_afresh_and_stays_usable_until_then(notebook):
    source = """
    import sys, accelerate
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision=sys.argv[1] if sys.argv[1:] else None)
    """
    write(notebook, "job.py", source)
    for argument, precision in ("bf16", "bf16"), ("", "no"), ("bf16", "bf16"):
        notebook.run(f"%ranks %run job.py {argument}")
        notebook.run(
            f"%ranks assert accelerator.mixed_precision == {precision!r}; accelerator.wait_for_everyone()"
        )


def test_each_run_is_its_own_wandb_run(notebook):
    source = """
    import os, sys
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb
    if wandb.run is None: wandb.init(config={"lr": sys.argv[1]})
    wandb.log({"loss": 1 / float(sys.argv[1])})
    seen = wandb.run.config["lr"]
    """
    write(notebook, "job.py", source)
    notebook.run("%ranks --ranks 0 %run job.py 0", raises="RankError")
    for rate in "0.1", "0.2":
        notebook.run(f"%ranks --ranks 0 %run job.py {rate}")
        notebook.run(
            f"assert group.pull('seen', rank=0) == '{rate}' and group.pull('wandb.run', rank=0) is None"
        )
    assert len(list(notebook.cwd.glob("wandb/offline-run-*"))) == 3


LIGHTNING_UNDER_HYDRA = """
import pathlib, time, hydra, lightning, torch
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("negated", lambda x: -x)

class Counter(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, index):
        if index == self.config.bad and self.global_rank == 1: raise ValueError("bad batch")
        if index == 3: print("under way", flush=True)
        time.sleep(0.01)
        return -self.weight
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    model = Counter(config)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_steps=config.steps, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(100_000)))

if __name__ == "__main__":
    main()
"""


def test_lightning_under_hydra_can_end_fail_and_be_stopped_and_keeps_its_model(notebook):
    write(notebook, "fit.py", LIGHTNING_UNDER_HYDRA)
    write(notebook, "config.yaml", "steps: 2\nbad: ${negated:1}\n")
    weights = "print(*(each.item() for each in group.pull('model.weight')))"
    notebook.run("%ranks %run fit.py")
    assert notebook.run(weights).stdout == "2.0 2.0\n"

    message = notebook.run("%ranks %run fit.py steps=10 bad=3", raises="RankError").error["evalue"]
    assert message.startswith("rank 1 raised ValueError: bad batch")
    assert "`model`, `trainer`" in message
    assert notebook.run(weights).stdout == "3.0 3.0\n"

    cell = notebook.send("%ranks %run fit.py steps=100000")
    notebook.until(lambda: "under way" in cell.text)
    notebook.manager.interrupt_kernel()
    error = notebook.finish(cell).error
    assert error["ename"] == "KeyboardInterrupt"
    assert "fit.py, line" in error["evalue"]
    first, second = map(float, notebook.run(weights).stdout.split())
    assert first == second >= 3
    notebook.run("%ranks trainer.save_checkpoint('stopped.ckpt')")
    assert (notebook.cwd / "stopped.ckpt").exists()


@pytest.mark.parametrize("name", ["run", "save", "time", "load"])
def test_a_function_with_the_name_of_a_magic_is_called(notebook, name):
    notebook.run(f"%%ranks\ncalls = []\ndef {name}(argument): calls.append(argument)")
    notebook.run(f"%ranks {name}(40)")
    notebook.run(f"%%ranks\n{name}('net.pt')")
    notebook.run("assert group.pull('calls') == [[40, 'net.pt']] * 2")


def test_the_notebooks_resolvers_reach_the_ranks(notebook):
    notebook.run("""from omegaconf import OmegaConf
nbkit.runtime.register_resolvers(); OmegaConf.register_new_resolver("thrice", lambda x: 3 * x)
settings = OmegaConf.create({"batch": "${thrice:20}", "steps": "${ceil_div:1000,${batch}}"})""")
    notebook.run("%ranks assert settings.steps == 17")
    notebook.run("OmegaConf.register_new_resolver('thrice', lambda x: 5 * x, replace=True)")
    notebook.run("%ranks assert settings.steps == 10")
