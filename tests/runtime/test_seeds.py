import random

import numpy as np
import pytest
import torch

import nbkit
from nbkit.runtime import portable_randn


def draws(seed, **options):
    nbkit.seed_everything(seed, **options)
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def test_it_is_each_librarys_own_seed():
    own = torch.rand((), dtype=torch.float64, generator=torch.Generator().manual_seed(7)).item()
    assert draws(np.int64(7)) == (random.Random(7).random(), np.random.RandomState(7).rand(), own)


def test_streams_by_rank_never_collide(monkeypatch):
    seen = []
    for rank in range(6):
        monkeypatch.setenv("RANK", str(rank))
        for seed in (0, 1, 2, 3, 2**31, 2**32 - 1):
            seen += draws(seed, by_rank=True)
            assert tuple(seen[-3:]) == draws(seed, by_rank=True)
    seen += [draws(seed)[2] for seed in range(6)]
    assert len(set(seen)) == len(seen)


def test_on_ranks(group):
    assert len(set(group.run(draws, 3))) == 1
    assert len(set(group.run(draws, 3, by_rank=True))) == 2


def test_ranks_hash_strings_alike(kernel):
    # The kernel's ranks are spawned. Forked ones would share their server's seed in any case.
    kernel.run("assert len(set(group.run(hash, 'a string'))) == 1")


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, None, "0"])
def test_bad_seeds(seed):
    with pytest.raises(ValueError, match=f"seed={seed!r}"):
        nbkit.seed_everything(seed)


def test_portable_randn_is_numpys_noise_at_full_precision():
    expected = np.random.RandomState(5).standard_normal((2, 3))
    assert np.array_equal(portable_randn(2, 3, seed=5, dtype=torch.float64), expected)
    assert np.array_equal(portable_randn((2, 3), seed=5), expected.astype(np.float32))
    assert portable_randn(seed=5, dtype="fp64") == expected[0, 0]
