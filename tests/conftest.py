import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

import nbkit
from nbkit.group.protocol import sealed
from tests import stand_in
from tests.kernel import Kernel

IS_LINUX = sealed.IN_MEMORY
"""False too under `make portable`."""


def count_descriptors():
    """Leaves out the kernel's own files, which a rank's status thread may be reading at any moment."""
    targets = []
    for path in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(path))
    return sum(not target.startswith(("/proc/", "/sys/")) for target in targets)


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        from hypothesis import HealthCheck, settings

        untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
        settings.register_profile("quick", derandomize=True, max_examples=40, database=None, **untimed)
        settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif (mark := item.get_closest_marker("real_gpu")) and stand_in.IS_ACTIVE:
            item.add_marker(pytest.mark.skip(reason=f"needs a real GPU, for {mark.args[0]}"))
        elif item.get_closest_marker("stand_in") and not stand_in.IS_ACTIVE:
            item.add_marker(pytest.mark.skip(reason="needs the stand-in device"))
        elif (mark := item.get_closest_marker("linux")) and not IS_LINUX:
            item.add_marker(pytest.mark.skip(reason=f"needs Linux, for {mark.args[0]}"))


@pytest.fixture(scope="session", autouse=True)
def own_lingering_groups(tmp_path_factory):
    """Keeps them apart from the developer's, and from those of tests that run beside these."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBKIT_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """nbkit searches the heap for some objects. Here it holds each library that any test has imported."""
    gc.collect()
    gc.freeze()


def shared_group(size, purpose="shared"):
    """It takes no snapshots by itself, since those would hold whatever other tests have left on its ranks."""
    options = {"devices": "cpu", "start_method": "forkserver", "snapshot_every": None}
    with nbkit.start(size, name=f"{purpose}-{size}", **options) as group:
        yield group


@pytest.fixture(scope="session")
def group():
    """Two CPU ranks, shared by all tests that leave them alive."""
    yield from shared_group(2)


@pytest.fixture(scope="session")
def group4():
    """Four CPU ranks, shared likewise."""
    yield from shared_group(4)


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    """A real kernel that has imported nbkit and torch and started two CPU ranks as `group`."""
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.run("import nbkit, torch, torch.distributed as dist")
        kernel.run("group = nbkit.start(2, devices='cpu', start_method='forkserver')")
        yield kernel
