"""The checksum of a tensor's bits, which tells whether replicas agree and whether a value changed."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from nbkit.tensors.dtypes import to_local

_CHUNK = 1 << 24


def digest(data: memoryview, *, threads: bool = False) -> bytes:
    """A 128-bit hash of some bytes. ``threads`` gives the same result sooner, but needs memory to spare."""
    if len(data) <= _CHUNK:
        return xxhash.xxh3_128_digest(data)
    chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # one core cannot keep up with memory
        digests = (pool.map if threads else map)(lambda chunk: xxhash.xxh3_128(chunk).digest(), chunks)
        return xxhash.xxh3_128_digest(b"".join(digests))


def fingerprint(tensor: torch.Tensor, *, threads: bool = False) -> tuple[tuple[int, ...], str, bytes]:
    """The shape, dtype and checksum of this rank's part of a tensor, the same in any layout or device."""
    local = to_local(tensor.detach())
    if local.is_nested:
        return (), str(local.dtype), b"".join(fingerprint(part)[2] for part in local.unbind())
    dense = local.dequantize() if local.is_quantized else local.to_dense()
    checksum = b""
    # FSDP frees the storage under a tensor that keeps its shape.
    if dense.numel() and not dense.is_meta and dense.untyped_storage().nbytes():
        flat = dense.cpu().resolve_conj().resolve_neg().contiguous()
        # Not through .numpy(), after which a storage can never be resized, as FSDP needs.
        if address := flat.data_ptr():
            memory = (ctypes.c_char * flat.nbytes).from_address(address)
            checksum = digest(memoryview(memory).cast("B"), threads=threads)
    return tuple(local.shape), str(local.dtype), checksum
