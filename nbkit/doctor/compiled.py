"""Run on ranks: one rank fails while the others queue a compiled model's kernels behind a collective.

A GPU's queue holds about a thousand kernels. A healthy rank then waits inside a launch, and if that holds the
GIL, nothing can abort the collective.
"""

import importlib.util
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from nbkit.distributed import get_device

LAYERS = 4096


def _layer(x: torch.Tensor) -> torch.Tensor:
    return (x * 1.01).sin() + 0.1


def _through_all_layers(state: SimpleNamespace) -> torch.Tensor:
    x = torch.ones(64, device=get_device())
    dist.all_reduce(x)
    for _ in range(LAYERS):
        x = state.layer(x)
    return x.cpu()


def begin() -> str:
    """Compile and run the model, and return the backend's name. Inductor needs a GPU and Triton."""
    backend = (
        "inductor" if get_device().type == "cuda" and importlib.util.find_spec("triton") else "aot_eager"
    )
    state = vars(sys.modules["__main__"])["compiled"] = SimpleNamespace()
    state.layer = torch.compile(_layer, backend=backend, fullgraph=True)
    state.result = _through_all_layers(state)
    return backend


def fail_behind_a_collective() -> None:
    if dist.get_rank() == dist.get_world_size() - 1:
        raise ValueError("planted")
    _through_all_layers(vars(sys.modules["__main__"])["compiled"])


def gives_the_same_again() -> bool:
    state = vars(sys.modules["__main__"]).pop("compiled")
    return torch.equal(_through_all_layers(state), state.result)
