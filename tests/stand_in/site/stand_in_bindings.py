"""The names that a CUDA build has in `torch._C`. On top of them, `torch.cuda` is torch's own code."""

import pickle
from datetime import timedelta
from types import SimpleNamespace

import stand_in_device as device
import torch

C = torch._C


class StreamBase(C.Stream):
    def __new__(cls, priority=0, **ids):
        stream = super().__new__(cls, **ids) if ids else super().__new__(cls, "cuda", priority=priority)
        stream.priority, stream.cuda_stream = priority, stream.stream_id
        return stream

    def __init__(self, *args, **options):
        pass

    def synchronize(self):
        device.synchronize()


class EventBase(C.Event):
    cuda_event = 0

    def __new__(cls, enable_timing=False, **options):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def __init__(self, *args, **options):
        pass


def initialize():
    count = len(device.visible_uuids())
    if not count:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(device.default_generator, range(count)))
    torch.cuda._get_device_properties = properties
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new_storage), resize_storage


def properties(index):
    uuid = device.visible_uuids()[index].removeprefix("GPU-")
    return SimpleNamespace(
        name=device.NAME, major=9, minor=0, multi_processor_count=1, total_memory=device.BYTES, uuid=uuid
    )


def set_device(index):
    torch.cuda._lazy_init()
    device.open_context(index)
    device.exchange_device(index)


def current_stream(index):
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def new_storage(cls, *args, **options):
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(args or (0,), dtype=torch.uint8, **options).untyped_storage()
    return C.StorageBase.__new__(cls, *args, **options)


def resize_storage(storage, size):
    (device.resize_storage if storage.device.type == "cuda" else C.StorageBase.resize_)(storage, size)
    return storage


def add_cuda():
    cuda = {
        "init": initialize,
        "getDeviceCount": lambda: len(device.visible_uuids()),
        "getArchFlags": lambda: None,
        "getDevice": device.current_device,
        "setDevice": set_device,
        "exchangeDevice": device.exchange_device,
        "maybeExchangeDevice": lambda index: device.exchange_device(index),
        "hasPrimaryContext": device.has_context,
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "setStream": lambda **ids: C._accelerator_setStream(C.Stream(**ids)),
        "isCurrentStreamCapturing": lambda: False,
        "synchronize": device.synchronize,
        "get_sync_debug_mode": device.sync_debug_mode,
        "set_sync_debug_mode": device.set_sync_debug_mode,
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "emptyCache": C._accelerator_emptyCache,
        "setMemoryFraction": device.set_quota,
    }
    vars(C).update({f"_cuda_{name}": function for name, function in cuda.items()})
    C._has_cuda, C._CudaStreamBase, C._CudaEventBase = True, StreamBase, EventBase
    C._CUDAGraph, C._graph_pool_handle = type("_CUDAGraph", (), {}), None  # nothing can be captured
    ranges = []
    C._nvtx = SimpleNamespace(
        rangePushA=lambda name: ranges.append(name) or len(ranges) - 1, rangePop=ranges.pop
    )
    C._cudart = SimpleNamespace(cudaMemGetInfo=C._accelerator_getMemoryInfo)
    C._nccl_version, C._nccl_version_suffix = lambda: 0, lambda: b""


def connect_gloo(store, rank, size):
    native = C._distributed_c10d
    group, kind = native.ProcessGroup(store, rank, size), native.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(
        torch.device("cpu"), kind, native.ProcessGroupGloo(store, rank, size, timedelta(days=1))
    )
    return group


def dump_flight_recorder(**options):
    entries = [
        {
            "record_id": number,
            "process_group": (group, ""),
            "collective_seq_id": place,
            "profiling_name": "nccl:" + name.removeprefix("c10d::").strip("_").replace("allr", "all_r"),
            "input_sizes": [[values]],
            "time_created_ns": time_ns,
            "is_p2p": name in ("c10d::send", "c10d::recv_"),
        }
        for number, group, place, name, values, time_ns in device.records()
    ]
    return pickle.dumps({"entries": entries})


def add_nccl():
    device.add_nccl(C._distributed_c10d, connect_gloo)
    C._distributed_c10d._dump_nccl_trace = dump_flight_recorder
