"""`pytest -m gpu` must run where only torch, numpy and a few small packages are installed."""

from pathlib import Path

GPU_TESTS = Path(__file__).parent / "tests" / "gpu"


def pytest_ignore_collect(collection_path, config):
    wanted = collection_path.is_relative_to(GPU_TESTS) or GPU_TESTS.is_relative_to(collection_path)
    return True if config.option.markexpr == "gpu" and not wanted else None
