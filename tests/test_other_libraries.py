"""Training loops written for other libraries, unchanged inside %%ranks."""

from pathlib import Path

import pytest

from tests.kernel import Kernel

FIXTURE = Path(__file__).parent / "training/checkpoint_v1_accumulating"
SET_UP = """import nbkit, torch
from tqdm.auto import tqdm
group = nbkit.start(2, devices="cpu", start_method="forkserver")

class Line(torch.nn.Linear):
    def __init__(self): super().__init__(2, 1)
    def forward(self, x, labels): return {"loss": (super().forward(x) - labels).square().mean()}

points = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(320, 2)]"""
LOOPS = {
    "trainer": """from transformers import Trainer, TrainingArguments
model = Line()
options = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4,
                            num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=False)
optimizer = torch.optim.SGD(model.parameters(), 0.3)
Trainer(model, options, train_dataset=points, optimizers=(optimizer, None)).train();""",
    "accelerate": """from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model = Line()
optimizer, loader = torch.optim.SGD(model.parameters(), 0.2), torch.utils.data.DataLoader(points, 4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in tqdm(loader):
    accelerator.backward(model(**batch)["loss"]); optimizer.step(); optimizer.zero_grad()""",
    "fabric": """from lightning_fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model = Line()
wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.2))
for batch in tqdm(fabric.setup_dataloaders(torch.utils.data.DataLoader(points, 4))):
    fabric.backward(wrapped(**batch)["loss"]); optimizer.step(); optimizer.zero_grad()""",
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("libraries")) as kernel:
        kernel.run(SET_UP)
        yield kernel


@pytest.mark.parametrize("library", LOOPS)
def test_a_loop_trains_one_model_on_both_ranks_and_shows_its_bar(notebook, library):
    notebook.run("group.restart()")
    cell = notebook.run(f"%%ranks\n{LOOPS[library]}")
    assert "40/40" in cell.text  # each rank took half of the 320 points
    notebook.run(
        "zero, one = group.pull('model')\n"
        "assert torch.equal(zero.weight, one.weight) and (zero.weight - 1).abs().max() < 0.1"
    )


def test_a_checkpoint_within_accelerates_accumulation_resumes_exactly(notebook):
    notebook.run("group.restart()")
    notebook.run("""%%ranks
from accelerate import Accelerator
def run(resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    torch.manual_seed(0)
    model = Line()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
    first = nbkit.load_checkpoint("open", model=model, optimizer=optimizer)["index"] if resume else 0
    for index in range(first, 9):
        with accelerator.accumulate(model):
            accelerator.backward(model(**points[2 * index + rank])["loss"])
            optimizer.step(); optimizer.zero_grad()
        if index == 3:
            nbkit.save_checkpoint("open", model=model, optimizer=optimizer, index=4)
    return model.module.weight.tolist()
assert run(resume=False) == run(resume=True)""")


def test_the_fixture_from_within_accelerates_accumulation_always_loads(notebook):
    """One process saved it after two of a step's three batches, of 3 and 6, from a weight of 0."""
    notebook.run("group.restart()")
    notebook.run(f"""%%ranks
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), torch.nn.Linear(1, 1, bias=False)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
nbkit.load_checkpoint({str(FIXTURE)!r}, model=model, optimizer=optimizer)
with accelerator.accumulate(model):
    accelerator.backward(model(torch.tensor([9.0])).sum())
    optimizer.step()
assert model.module.weight.item() == -6""")


def test_accelerates_loader_resumes_if_it_keeps_its_place_and_is_refused_if_not(notebook):
    notebook.run("group.restart()")
    notebook.run("""%%ranks
import pytest
from accelerate import Accelerator, DataLoaderConfiguration
def prepared(is_stateful):
    config = DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
    return Accelerator(cpu=True, dataloader_config=config).prepare(torch.utils.data.DataLoader(range(24), 2))
loader, seen = prepared(True), []
for index, batch in enumerate(loader):
    seen.append(batch.tolist())
    if index == 1:
        nbkit.save_checkpoint("place", loader=loader)
nbkit.load_checkpoint("place", loader=(loader := prepared(True)))
rest = [batch.tolist() for batch in loader]
assert rest == seen[2:], (rest, seen)
for function in nbkit.save_checkpoint, nbkit.load_checkpoint:
    with pytest.raises(nbkit.errors.CheckpointError, match="use_stateful_dataloader=True"):
        function("place", loader=prepared(False))""")
