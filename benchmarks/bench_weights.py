"""A rank's peak memory while it builds a sharded model and fills it with load_weights."""

import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import nbkit
from benchmarks.report import report

MIB = 2**20
FILES = 4


def build(width: int = 1024, layers: int = 16) -> nn.Sequential:
    blocks = (nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(layers))
    return nn.Sequential(nn.Embedding(16384, width), *blocks)


def write(folder: Path) -> tuple[dict[str, Path], float]:
    """The model as a folder of safetensors and as one torch file, and the sum of its weights."""
    state, index = build().state_dict(), {}
    per_file = -(-len(state) // FILES)
    for number in range(FILES):
        keys = list(state)[number * per_file : (number + 1) * per_file]
        save_file({key: state[key] for key in keys}, folder / f"model-{number}.safetensors")
        index |= dict.fromkeys(keys, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    torch.save(state, folder / "model.pt")
    total = sum(float(tensor.sum(dtype=torch.float64)) for tensor in state.values())
    return {"safetensors folder": folder, "torch file": folder / "model.pt"}, total


def resident(field: str) -> int:
    """Resident bytes, mapped pages of files included."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def sharded(**sizes: int) -> nn.Module:
    with torch.device("meta"):
        model = build(**sizes)
    return nbkit.wrap_fsdp(model)


def peak(source: Path, total: float) -> tuple[int, int, int]:
    """How far memory rose, this rank's share, and the largest tensor, in bytes."""
    small = sharded(width=8, layers=2)  # so that imports are not counted
    nbkit.training.load_weights(small, build(width=8, layers=2).state_dict())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    model = sharded()
    nbkit.training.load_weights(model, source)
    rise = resident("VmHWM") - before
    shards = [weight.detach().to_local() for weight in model.parameters()]
    loaded = sum(nbkit.distributed.all_gather(sum(float(shard.sum(dtype=torch.float64)) for shard in shards)))
    assert abs(loaded - total) < 1e-3, (loaded, total)
    return (
        rise,
        sum(shard.nbytes for shard in shards),
        max(w.numel() * w.itemsize for w in model.parameters()),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources, total = write(Path(folder))
        for ranks, kind in [(2, "safetensors folder"), (4, "safetensors folder"), (2, "torch file")]:
            with nbkit.start(ranks, devices="cpu") as group:
                rise, share, largest = max(group.run(peak, sources[kind], total))
            detail = f"{rise / MIB:.0f} MiB, against {share / MIB:.0f} + {largest / MIB:.0f} MiB"
            name = f"peak / (share + largest), {kind}, {ranks} ranks"
            report(name, rise / (share + largest), detail, at_most=1.3)


if __name__ == "__main__":
    main()
