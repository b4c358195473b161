"""Checkpoints of a sharded model, against torch.distributed.checkpoint."""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import nbkit
from benchmarks.report import report

RANKS = 2
SAVE_PAIRS = 9


def build(width: int = 128) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(4)
    )
    return nn.Sequential(*blocks, nn.LayerNorm(width))


def trainer(model: nn.Module) -> tuple[Callable[[], float], torch.optim.Optimizer]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    (width,) = model[-1].normalized_shape
    x = nbkit.runtime.portable_randn(4, 32, width, seed=nbkit.get_rank(), device=nbkit.get_device())

    def step() -> float:
        optimizer.zero_grad()
        loss = model(x).abs().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, optimizer


def side_by_side(ours: Callable[[], object], theirs: Callable[[], object], pairs: int) -> tuple[float, ...]:
    """The median ratio of neighbouring calls, which take turns to go first, and each side's median in ms."""
    seconds = {ours: [], theirs: []}
    for pair in range(pairs + 2):
        for call in (ours, theirs) if pair % 2 else (theirs, ours):
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds[call].append(time.perf_counter() - start)
    a, b = seconds[ours][2:], seconds[theirs][2:]
    ratio = statistics.median(x / y for x, y in zip(a, b, strict=True))
    return ratio, 1e3 * statistics.median(a), 1e3 * statistics.median(b)


def checkpoint_times(folder: str) -> dict[str, tuple[float, ...]]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = nbkit.wrap_fsdp(build(512))
    step, optimizer = trainer(model)
    step()

    def state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def torch_load() -> None:
        dcp.load(loaded := state(), checkpoint_id=f"{folder}/torch")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    save = side_by_side(
        lambda: nbkit.save_checkpoint(f"{folder}/nbkit", model=model, optimizer=optimizer),
        lambda: dcp.save(state(), checkpoint_id=f"{folder}/torch"),
        SAVE_PAIRS,
    )
    load = side_by_side(
        lambda: nbkit.load_checkpoint(f"{folder}/nbkit", model=model, optimizer=optimizer),
        torch_load,
        SAVE_PAIRS,
    )
    return {"save": save, "load": load}


def main() -> None:
    devices = None if torch.cuda.device_count() >= RANKS else "cpu"
    quiet = {"PYTHONWARNINGS": "ignore:Detected an existing checkpoint"}
    with nbkit.start(RANKS, devices=devices, env=quiet) as group, tempfile.TemporaryDirectory() as folder:
        for action, (ratio, ours, theirs) in group.run(checkpoint_times, folder)[0].items():
            detail = f"{ours:.0f} ms against {theirs:.0f} ms, for 12.6M parameters and AdamW"
            report(f"{action}_checkpoint / torch.distributed.checkpoint", ratio, detail)


if __name__ == "__main__":
    main()
