"""The checksum of a tensor's bits, which tells whether replicas agree and whether a value changed."""

import ctypes
import functools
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


def device_digest(storage: torch.UntypedStorage) -> bytes:
    """A checksum that is worked out on a GPU, so that no bytes are copied. It equals no ``digest``.

    Each MiB is summed as 32-bit words, with random 64-bit factors. Two that differ have the same sum with a
    chance of 2**-32 at worst.
    """
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    words = whole[: len(whole) // 4 * 4].view(torch.int32)
    factors = _factors().to(storage.device)
    sums = [(part * factors[: len(part)]).sum() for part in words.split(len(factors))]
    figures = torch.cat([torch.stack(sums), whole[4 * len(words) :].long()]).tolist()
    return digest(memoryview(repr((len(whole), figures)).encode()))


@functools.cache
def _factors() -> torch.Tensor:
    numbers = torch.empty(1 << 18, dtype=torch.int64, device="cpu")
    return numbers.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)) | 1
