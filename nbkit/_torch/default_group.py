"""Patches that let a script call ``init_process_group`` and its kin on a rank that already has a group."""

import functools
import inspect
import os
import sys
from typing import Any

import torch.distributed as dist

from nbkit._torch import c10d


def keep_default_group(backend: str) -> None:
    """From now on ``init_process_group`` joins the rank's group, and ``destroy_process_group`` spares it."""
    initialize, destroy = dist.init_process_group, dist.destroy_process_group
    rank, size = dist.get_rank(), dist.get_world_size()
    address = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    said: set[str] = set()

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(initialize).bind(*args, **kwargs).arguments
        for name, actual in ("rank", rank), ("world_size", size):
            if asked.get(name) not in (None, -1, actual):
                raise ValueError(
                    f"init_process_group was given {name}={asked[name]!r}, but this is rank {rank} of "
                    f"{size}. Take them from RANK and WORLD_SIZE, or start a group of that size."
                )
        others = []
        if (wanted := str(asked.get("backend") or backend).lower()) != backend:
            others.append(f"backend {wanted!r}")
        moved = any(os.environ.get(name) != value for name, value in address.items())
        if moved or asked.get("store") is not None or asked.get("init_method") not in (None, "env://"):
            others.append("another address")
        if news := [each for each in others if each not in said]:
            said.update(news)
            print(
                f"nbkit: init_process_group asked for {' and '.join(news)}, and joined the {backend} group "
                "that these ranks already have.",
                file=sys.stderr,
            )

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            destroy(group)

    c10d.replace_function(init_process_group)
    c10d.replace_function(destroy_process_group)
    c10d.replace_function(split_group)


def split_group(
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Replace torch's ``split_group`` with ``new_group``, since a wait in NCCL's split cannot be released."""
    members = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    chosen = [rank for split in split_ranks or () for rank in split]
    if (
        not split_ranks
        or not all(split_ranks)
        or sorted(chosen) != sorted(set(chosen) & set(range(len(members))))
    ):
        raise ValueError(
            f"split_ranks={split_ranks!r} does not divide a group of {len(members)}. Give lists of ranks "
            f"from 0 to {len(members) - 1}, with no rank twice."
        )
    made = [
        dist.new_group(
            [members[rank] for rank in split],
            timeout,
            backend or dist.get_backend(parent_pg),
            pg_options,
            use_local_synchronization=len(members) < dist.get_world_size(),  # only the parent's ranks call
            group_desc=group_desc,
        )
        for split in split_ranks
    ]
    return next((group for group in made if isinstance(group, dist.ProcessGroup)), None)
