"""Looking into process groups, breaking their connections, and connecting the same objects again."""

import contextlib
import ctypes
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store

from nbkit._torch import graphs, internals, waits
from nbkit._torch.backends import (
    COUNTERS,
    NATIVE,
    RECORDERS,
    WORLD,
    backends_of,
    forget_counters,
    is_gloo,
    is_nccl,
    is_transfer,
    records,
)
from nbkit._torch.backends import operations_issued as operations_issued
from nbkit._torch.internals import needs

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d

# A slow rank, or one held in the debugger, must never time out its peers. Fits 32 bits of milliseconds.
TIMEOUT = timedelta(days=20)
_UNUSED_TAG = 0x6E626B
_stale_records: dict[str, int] = {}

_TIMEOUTS = needs(
    "torch.distributed.distributed_c10d",
    "default_pg_timeout default_pg_nccl_timeout",
    lost="a group that you make times out while a rank is slow or in the debugger",
)
_NEW_GROUP = needs(
    "torch.distributed.distributed_c10d",
    "_new_group_with_tag",
    lost="a rank that waits in the first collective of a new NCCL group cannot be released",
)
_RECONNECT = needs(
    NATIVE,
    internals.members("ProcessGroup", "_register_backend _set_group_name _set_group_desc BackendType"),
    lost="a group cannot be repaired after a fault",
)
_COALESCING = needs(
    "torch.distributed.distributed_c10d",
    "_world.pg_coalesce_state ProcessGroup._end_coalescing",
    lost="after an error in a batch of collectives, later ones may be held back and never run",
)
# ProcessGroup's methods, with the names that users know them by. Some are spelled by torch's version.
COLLECTIVES = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "barrier": "barrier",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "gather": "gather",
    "scatter": "scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
}
_METHODS = needs(
    NATIVE,
    internals.members(
        "ProcessGroup",
        "allreduce broadcast reduce barrier allgather _allgather_base|all_gather_single reduce_scatter "
        "_reduce_scatter_base|reduce_scatter_single gather scatter alltoall alltoall_base|all_to_all_single "
        "monitored_barrier send recv recv_anysource",
    ),
    lost="ranks that disagree in such a call may hang, or be reported without its name",
)


def route_calls(routes: Mapping[str, Callable[..., Any]]) -> None:
    """Send each call of these ``ProcessGroup`` methods to ``route(original, group, ...)``."""
    WORLD.require()
    COUNTERS.require()
    _METHODS.check()

    def routed(route: Callable[..., Any], original: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: route(original, *args, **kwargs)

    for method, route in routes.items():
        if original := getattr(dist.ProcessGroup, method, None):
            setattr(dist.ProcessGroup, method, routed(route, original))


def make_waits_releasable() -> None:
    """Route the waits for gloo that ``release`` could not end otherwise through a helper thread."""
    route_calls({"recv_anysource": waits.issue})
    if not waits.CAN_BREAK_GLOO:
        route_calls(
            dict.fromkeys([*COLLECTIVES, "send", "recv"], waits.issue) | {"monitored_barrier": waits.call}
        )
        waits.end_collectives_in_place()


def lengthen_default_timeouts() -> None:
    """Give groups that the user makes later the same patience as the default group."""
    if _TIMEOUTS.check():
        _c10d.default_pg_timeout = _c10d.default_pg_nccl_timeout = TIMEOUT


def after_new_group(callback: Callable[[Any], None]) -> None:
    """Call back with each process group that this rank joins, however it was asked for."""
    if _NEW_GROUP.check():
        make = _c10d._new_group_with_tag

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


def drop_open_batches(device: torch.device) -> None:
    """Close a ``_coalescing_manager`` that an exception left open. It would swallow later collectives."""
    if getattr(_c10d._world, "pg_coalesce_state", True) and _COALESCING.check():
        for group in list(_c10d._world.pg_coalesce_state):
            del _c10d._world.pg_coalesce_state[group]
            if connects_lazily(group):  # NCCL has a batch of its own open, if the manager was given a device
                with contextlib.suppress(RuntimeError):
                    group._end_coalescing(device)


def connects_lazily(group: Any) -> bool:
    return any(is_nccl(backend) for backend, _ in backends_of(group))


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


def counts_transfers(group: Any, device: torch.device) -> bool:
    """Whether a send or recv of a tensor on ``device`` advances ``operations_issued``."""
    return is_gloo(group._get_backend(device))


def recorded_collectives() -> dict[tuple[str, str, int], str]:
    """The flight recorder's last entries by group, backend and number, including those from C++."""
    found = {}
    for backend in RECORDERS:
        for entry in records(backend):
            name = entry["profiling_name"].partition(":")[2]
            if is_transfer(entry) or entry["record_id"] <= _stale_records.get(backend, -1):
                continue
            if name == "all_reduce" and len(entry["input_sizes"]) == 1:
                name += f" of {math.prod(entry['input_sizes'][0])} values"
            found[entry["process_group"][0], backend, entry["collective_seq_id"]] = name
    return found


def forget_recorded_collectives() -> None:
    """Ignore the flight recorder's entries so far, since new backends count from 1 again."""
    for backend in RECORDERS:
        _stale_records[backend] = max((entry["record_id"] for entry in records(backend)), default=-1)


def release() -> None:
    """Break every connection, so that blocked collectives raise. Safe from a side thread."""
    backends = [backend for group in process_groups().values() for backend, _ in backends_of(group)]
    waits.release()
    for backend in filter(is_gloo, backends):
        (_break_gloo if waits.CAN_BREAK_GLOO else waits.abandon)(backend)
    if nccl := list(filter(is_nccl, backends)):
        with contextlib.suppress(RuntimeError):  # the GPU may be lost
            graphs.reset_captures()
        # All at once, since an abort can wait for a kernel that another group has left hanging.
        with ThreadPoolExecutor(len(nccl)) as pool:
            list(pool.map(lambda backend: backend.abort(), nccl))


def _break_gloo(backend: Any) -> None:
    """Close a gloo backend's connections through a wait that times out, since its abort() does nothing.

    A peer that is already gone refuses the recv instead, so each peer is tried.
    """
    for peer in range(backend.size()):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                probe = torch.empty(1, device="cpu")
                backend.recv([probe], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def reconnect(group: Any, prefix: str) -> None:
    """Give a released group new backends. Meshes, wrappers and variables that hold it stay valid."""
    _RECONNECT.require()
    store = _native.PrefixStore(prefix, store_of(group))
    fresh = [(*_replacement(old, group, store), devices) for old, devices in backends_of(group)]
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
    forget_counters(group)


def _replacement(old: Any, group: Any, store: Any) -> tuple[Any, Any]:
    kinds = _native.ProcessGroup.BackendType
    if is_gloo(old):
        new = _native.ProcessGroupGloo(
            _native.PrefixStore("gloo/", store), group.rank(), group.size(), old.options._timeout
        )
        new.options.global_ranks_in_group = old.options.global_ranks_in_group
        new.options.group_name = group.group_name
        return new, kinds.GLOO
    if is_nccl(old):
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
    """A backend type not used before, under which a new backend can be registered beside the old one."""
    number = _spare_types[name] = _spare_types.get(name, 15) + 1
    if number == 16:
        warnings.warn(
            f"torch {torch.__version__} cannot drop a group's old backends, so each repair leaves a few "
            "threads and descriptors behind until group.restart().",
            RuntimeWarning,
            stacklevel=1,
        )
    if number > 255:
        raise RuntimeError(f"torch {torch.__version__} allows 240 repairs of a group, and they are used up")
    return _native.ProcessGroup.BackendType(number)
