"""Looking into process groups, breaking their connections, and connecting the same objects again."""

import contextlib
import ctypes
import functools
import json
import math
import operator
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store

from nbkit._torch.compiler import is_transfer

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d

# A slow rank, or one held in the debugger, must never time out its peers. Fits 32 bits of milliseconds.
TIMEOUT = timedelta(days=20)
_UNUSED_TAG = 0x6E626B
_RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_stale_records: dict[str, int] = {}
# Every collective reads these, and finding a group's backends takes longer than the reading.
_counters: "weakref.WeakKeyDictionary[Any, list[Callable[[], int]]]" = weakref.WeakKeyDictionary()


def lengthen_default_timeouts() -> None:
    """Give groups that the user makes later the same patience as the default group."""
    _c10d.default_pg_timeout = _c10d.default_pg_nccl_timeout = TIMEOUT


def after_new_group(callback: Callable[[Any], None]) -> None:
    """Call back with each process group that this rank joins, however it was asked for."""
    if make := getattr(_c10d, "_new_group_with_tag", None):

        def _new_group_with_tag(*args: Any, **kwargs: Any) -> Any:
            group = make(*args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                callback(group)
            return group

        _c10d._new_group_with_tag = _new_group_with_tag


def replace_function(replacement: Callable[..., Any]) -> None:
    """Put a function in place of ``torch.distributed``'s of that name, also where torch looks it up."""
    for module in (dist, _c10d):
        setattr(module, replacement.__name__, replacement)


def connects_lazily(group: Any) -> bool:
    return any(_is_nccl(backend) for backend, _ in _backends(group))


def store_of(group: Any) -> Any:
    return _c10d._world.pg_map[group][1]


def process_groups() -> dict[str, Any]:
    """This rank's process groups by name, oldest first."""
    return {name: group for group, name in list(_c10d._world.pg_names.items())}


def members(group: Any) -> tuple[int, ...]:
    return tuple(_c10d._world.pg_group_ranks.get(group, ()))


def groups_made() -> int:
    """The counter that names new groups, which all ranks must advance together."""
    return int(_c10d._world.group_count)


def set_groups_made(count: int) -> None:
    _c10d._world.group_count = count


def _backends(group: Any) -> list[tuple[Any, list[torch.device]]]:
    found: dict[int, tuple[Any, list[torch.device]]] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        found.setdefault(id(backend), (backend, []))[1].append(device)
    return list(found.values())


def _is_gloo(backend: Any) -> bool:
    return isinstance(backend, _native.ProcessGroupGloo)


def _is_nccl(backend: Any) -> bool:
    return isinstance(backend, getattr(_native, "ProcessGroupNCCL", ()))


def operations_issued(group: Any) -> int:
    """Collectives issued on a group, from Python or C++. gloo also counts each send and recv."""
    if (counters := _counters.get(group)) is None:
        counters = _counters[group] = [
            backend._get_sequence_number_for_group
            for backend, _ in _backends(group)
            if _is_gloo(backend) or _is_nccl(backend)
        ]
    return sum(map(operator.call, counters))


def counts_transfers(group: Any, device: torch.device) -> bool:
    """Whether a send or recv of a tensor on ``device`` advances ``operations_issued``."""
    return _is_gloo(group._get_backend(device))


def recorded_collectives() -> dict[tuple[str, str, int], str]:
    """The flight recorder's last entries by group, backend and number, including those from C++."""
    found = {}
    for backend in _RECORDERS:
        for entry in _records(backend):
            name = entry["profiling_name"].partition(":")[2]
            if is_transfer(entry) or entry["record_id"] <= _stale_records.get(backend, -1):
                continue
            if name == "all_reduce" and len(entry["input_sizes"]) == 1:
                name += f" of {math.prod(entry['input_sizes'][0])} values"
            found[entry["process_group"][0], backend, entry["collective_seq_id"]] = name
    return found


def _records(backend: str) -> list[dict[str, Any]]:
    dump = getattr(_native, _RECORDERS[backend], None)
    return list(json.loads(dump()).get("entries", [])) if dump else []


def forget_recorded_collectives() -> None:
    """New backends count from 1 again, so older entries must not be compared with theirs."""
    for backend in _RECORDERS:
        _stale_records[backend] = max((entry["record_id"] for entry in _records(backend)), default=-1)


def release() -> None:
    """Break every connection, so that blocked collectives raise. Safe from a side thread."""
    backends = [backend for group in process_groups().values() for backend, _ in _backends(group)]
    for backend in filter(_is_gloo, backends):
        # gloo's abort() does nothing, but a wait that times out closes all of the group's connections.
        # A peer that is already gone refuses the recv instead, so each peer is tried.
        for peer in range(backend.size()):
            if peer != backend.rank():
                with contextlib.suppress(RuntimeError):
                    probe = torch.empty(1, device="cpu")
                    backend.recv([probe], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if nccl := list(filter(_is_nccl, backends)):
        # All at once, since an abort can wait for a kernel that another group has left hanging.
        with ThreadPoolExecutor(len(nccl)) as pool:
            list(pool.map(lambda backend: backend.abort(), nccl))


def reconnect(group: Any, prefix: str) -> None:
    """Give a released group new backends. Meshes, wrappers and variables that hold it stay valid."""
    store = _native.PrefixStore(prefix, store_of(group))
    fresh = [(*_replacement(old, group, store), devices) for old, devices in _backends(group)]
    name, description = group.group_name, group.group_desc  # these are kept in the backends
    drop_backends = _backend_dropper()
    if drop_backends:
        drop_backends(group)
    for backend, kind, devices in fresh:
        if not drop_backends:
            kind = _spare_backend_type(name)
        for device in devices:
            group._register_backend(device, kind, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    _counters.pop(group, None)


def _replacement(old: Any, group: Any, store: Any) -> tuple[Any, Any]:
    kinds = _native.ProcessGroup.BackendType
    if _is_gloo(old):
        new = _native.ProcessGroupGloo(
            _native.PrefixStore("gloo/", store), group.rank(), group.size(), old.options._timeout
        )
        new.options.global_ranks_in_group = old.options.global_ranks_in_group
        new.options.group_name = group.group_name
        return new, kinds.GLOO
    if _is_nccl(old):
        options = old.options
        options.split_from = None  # the communicator that it was split from is aborted too
        store = _native.PrefixStore("nccl/", store)
        return _native.ProcessGroupNCCL(store, group.rank(), group.size(), options), kinds.NCCL
    raise RuntimeError(f"nbkit can reconnect gloo and NCCL groups, but not a {type(old).__name__}")


@functools.cache
def _backend_dropper() -> Callable[[Any], None] | None:
    """A function that takes all backends out of a ProcessGroup, if this torch allows it.

    Python has no call for this, and a backend that stays registered keeps 3 threads and 4 descriptors.
    C++ has ``release_resources``, which also drops the group's store. So the word that holds the store is
    found by releasing a scratch group, and is hidden while a real one is released.
    """
    try:
        release_resources = ctypes.CDLL(torch._C.__file__)["_ZN4c10d12ProcessGroup17release_resourcesEv"]
        scratch = _native.ProcessGroup(_native.HashStore(), 0, 1)
        words = (ctypes.c_size_t * 8).from_address(scratch._id())
    except (AttributeError, OSError, TypeError):
        return None
    release_resources.argtypes, release_resources.restype = [ctypes.c_void_p], None
    before = list(words)
    release_resources(scratch._id())
    changed = [index for index, word in enumerate(words) if word != before[index]]
    if len(changed) != 1 or scratch.get_group_store() is not None:
        return None

    def drop(group: Any) -> None:
        slot = ctypes.c_size_t.from_address(group._id() + changed[0] * ctypes.sizeof(ctypes.c_size_t))
        store, slot.value = slot.value, 0
        release_resources(group._id())
        slot.value = store

    return drop


_spare_types: dict[str, int] = {}


def _spare_backend_type(name: str) -> Any:
    """The fallback: register beside the old backend, which leaks, under a type number not used before."""
    number = _spare_types[name] = _spare_types.get(name, 15) + 1
    if number > 255:
        raise RuntimeError(f"torch {torch.__version__} allows 240 repairs of a group, and they are used up")
    return _native.ProcessGroup.BackendType(number)
