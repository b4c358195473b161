"""The backends inside process groups: their counters, and the flight recorder that they write to."""

import operator
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch.internals import members, needs

NATIVE = "torch._C._distributed_c10d"
WORLD = needs(
    "torch.distributed.distributed_c10d",
    members("_world", "pg_map pg_names pg_group_ranks group_count"),
    lost="nbkit cannot see a rank's process groups, and can neither run ranks nor time their waits",
)
COUNTERS = needs(
    NATIVE,
    members("ProcessGroup", "_device_types _get_backend") + " Backend._get_sequence_number_for_group",
    lost="nbkit cannot count collectives, and can neither run ranks nor time their waits",
)
_RECORDER = needs(
    NATIVE,
    "_dump_fr_trace",
    lost="a deadlock's report cannot name collectives made in C++, and waits in collectives are not timed",
)

RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
# Each group's counters are cached, since they are read at every collective and are slow to look up.
_counters: "weakref.WeakKeyDictionary[Any, list[Callable[[], int]]]" = weakref.WeakKeyDictionary()


def backends_of(group: Any) -> list[tuple[Any, list[torch.device]]]:
    """Each backend of a group, with the devices that it serves."""
    found: dict[int, tuple[Any, list[torch.device]]] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        found.setdefault(id(backend), (backend, []))[1].append(device)
    return list(found.values())


def is_gloo(backend: Any) -> bool:
    return isinstance(backend, getattr(dist, "ProcessGroupGloo", ()))


def is_nccl(backend: Any) -> bool:
    return isinstance(backend, getattr(dist, "ProcessGroupNCCL", ()))


def operations_issued(group: Any) -> int:
    """Count the collectives issued on a group, from Python or C++. gloo also counts each send and recv."""
    if (counters := _counters.get(group)) is None:
        counters = _counters[group] = [
            backend._get_sequence_number_for_group
            for backend, _ in (backends_of(group) if COUNTERS.check() else ())
            if is_gloo(backend) or is_nccl(backend)
        ]
    return sum(map(operator.call, counters))


def forget_counters(group: Any) -> None:
    """Drop a group's cached counters. Call it after the group has been given new backends."""
    _counters.pop(group, None)


def collectives_so_far() -> int:
    """A number that grows whenever this rank begins a collective, in any process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    try:
        groups = list(dist.distributed_c10d._world.pg_map)
    except AttributeError:
        WORLD.check()
        groups = []
    return sum(map(operations_issued, groups))


def records(backend: str) -> list[dict[str, Any]]:
    """What the flight recorder holds for "gloo" or "nccl", oldest first. This takes milliseconds."""
    if not (backend == "gloo" or dist.is_nccl_available()) or not _RECORDER.check():
        return []
    dump = getattr(torch._C._distributed_c10d, RECORDERS[backend])
    trace = dump(includeCollectives=True, includeStackTraces=False, onlyActive=False)
    return list(pickle.loads(trace).get("entries", []))  # torch wrote it just now, in this process


def is_transfer(entry: dict[str, Any]) -> bool:
    """Whether a record is for sends and receives, and so repeats a collective's number."""
    return bool(entry.get("is_p2p")) or entry["profiling_name"].endswith(":coalesced")
