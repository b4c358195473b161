"""A Jupyter-first kit for distributed PyTorch.

Each name loads its subpackage on first use, so that a rank pays only for what it runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbkit._version import __version__ as __version__

if TYPE_CHECKING:
    from nbkit.distributed import (
        all_reduce_mean,
        get_device,
        get_rank,
        get_world_size,
        init_distributed,
        rank_zero_only,
    )
    from nbkit.group import Group, attach, launch, start
    from nbkit.media import read_video, save_video, show_video, video_grid
    from nbkit.monitor import MetricLogger, SmoothedValue, describe, summarize, watch_memory
    from nbkit.runtime import check_determinism, seed_everything, set_determinism
    from nbkit.training import EMA, load_checkpoint, save_checkpoint, wrap_fsdp

__all__ = [
    "EMA",
    "Group",
    "MetricLogger",
    "SmoothedValue",
    "all_reduce_mean",
    "attach",
    "check_determinism",
    "describe",
    "get_device",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "launch",
    "load_checkpoint",
    "rank_zero_only",
    "read_video",
    "save_checkpoint",
    "save_video",
    "seed_everything",
    "set_determinism",
    "show_video",
    "start",
    "summarize",
    "video_grid",
    "watch_memory",
    "wrap_fsdp",
]

_SUBPACKAGES = {
    "display": "",
    "distributed": "all_reduce_mean get_device get_rank get_world_size init_distributed rank_zero_only",
    "errors": "",
    "group": "Group attach launch start",
    "media": "read_video save_video show_video video_grid",
    "monitor": "MetricLogger SmoothedValue describe summarize watch_memory",
    "runtime": "check_determinism seed_everything set_determinism",
    "storage": "",
    "tensors": "",
    "training": "EMA load_checkpoint save_checkpoint wrap_fsdp",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"nbkit.{name}")
    for subpackage, names in _SUBPACKAGES.items():
        if name in names.split():
            value = globals()[name] = getattr(import_module(f"nbkit.{subpackage}"), name)
            return value
    raise AttributeError(f"module 'nbkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])


def load_ipython_extension(shell: Any) -> None:
    """Register ``%%ranks`` and ``%ranks``. IPython calls this for ``%load_ext nbkit``."""
    import_module("nbkit.group.magics").register(shell)
