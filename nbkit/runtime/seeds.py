"""Seeding, and the random state of Python, numpy and torch as one value."""

import operator
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbkit._torch.random import set_cpu_generator_words
from nbkit.distributed import get_device, get_rank
from nbkit.runtime.switches import running_groups
from nbkit.tensors import parse_dtype

_has_told = False


def _checked(seed: int) -> int:
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed!r} must be a whole number from 0 to 2**32 - 1.")
    return operator.index(seed)


def unseeded_ranks() -> str:
    """The words for a notebook that seeds itself while ranks are running, once, and from then on nothing."""
    global _has_told
    if _has_told or not running_groups:
        return ""
    _has_told = True
    return "Seeding the notebook does not seed the ranks. Run nbkit.seed_everything in a %%ranks cell."


def seed_everything(seed: int = 0, *, by_rank: bool = False) -> None:
    """Seed Python, numpy and torch, on every device.

    Args:
        seed: A whole number from 0 to 2**32 - 1.
        by_rank: Give each pair of seed and rank a stream of its own. The usual ``seed + rank`` does not,
            since it gives rank 1 of seed 0 the stream of rank 0 of seed 1.

    Examples:
        >>> seed_everything(0)
        >>> torch.rand(1)
        tensor([0.4963])
    """
    seed = _checked(seed)
    if words := unseeded_ranks():
        warnings.warn(words, stacklevel=2)
    if not by_rank:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return
    # Set whole generator states, since the Mersenne Twister's seeding maps some short keys to one stream.
    streams = np.random.SeedSequence(seed, spawn_key=(get_rank(),)).spawn(3)
    for_python, for_numpy, for_torch = (stream.generate_state(624) for stream in streams)
    random.seed(for_python.tobytes())
    np.random.seed(for_numpy)
    torch.manual_seed((get_rank() + 1) << 32 | seed)
    # torch's CPU generator keeps only 32 bits of a seed, which would give all ranks one stream.
    set_cpu_generator_words(for_torch)


def portable_randn(
    *shape: int, seed: int, dtype: torch.dtype | str | None = None, device: torch.device | str | None = None
) -> torch.Tensor:
    """Draw normal noise that is the same on every device. No global random state is used or changed.

    Args:
        *shape: The noise's shape.
        seed: The seed, as for ``numpy.random.RandomState``, whose ``standard_normal`` gives the same numbers.
        dtype: A floating-point dtype. By default, torch's default.
        device: Where to put the noise.

    Returns:
        The noise.

    Raises:
        ValueError: The dtype is not floating point.

    Examples:
        >>> portable_randn(2, seed=0)
        tensor([1.7641, 0.4002])
    """
    kind = torch.get_default_dtype() if dtype is None else parse_dtype(dtype)
    if not kind.is_floating_point:
        raise ValueError(f"dtype={dtype!r} cannot hold normal noise. Use a floating-point dtype.")
    size: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    noise = np.random.RandomState(_checked(seed)).standard_normal(tuple(size))
    return torch.from_numpy(np.asarray(noise)).to(kind).to(device or torch.get_default_device())


def get_random_state() -> dict[str, Any]:
    """This process's random state, in types that a default ``torch.load`` reads."""
    numpy: Any = np.random.get_state(legacy=True)
    state = {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": torch.get_rng_state(),
    }
    if (device := get_device()).type == "cuda" and torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    """Restore the random state that ``get_random_state`` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and (device := get_device()).type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
