import pytest
import torch

import nbkit
from tests.group.hosts.network import TORCHRUN

_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN_PAIR = [*TORCHRUN, "--nproc-per-node=2", *_LOOPBACK]


def two_ranks(name, **options):
    """Over NCCL, on two cards if there are two."""
    devices = [0, min(1, torch.cuda.device_count() - 1)]
    return nbkit.start(devices=devices, backend="nccl", name=name, start_method="forkserver", **options)


@pytest.fixture(scope="session")
def mortal_pair():
    with two_ranks("pair", snapshot_every=None) as group:
        yield group


@pytest.fixture
def pair(mortal_pair):
    """Two NCCL ranks that all tests share, and that a test may kill."""
    if not mortal_pair.alive:
        mortal_pair.restart()
    return mortal_pair
