import os
import pickle
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import backends

import nbkit
from nbkit.runtime import determinism_settings, flags, set_determinism, set_fast_defaults, tf32

# The groups that other tests share may be running.
pytestmark = pytest.mark.filterwarnings("ignore:This comes too late for the ranks")


def old_getters():
    return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


def everything():
    owners = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    old = None
    with suppress(RuntimeError):
        old = old_getters()
    return flags().values, [owner.fp32_precision for owner in owners], old, determinism_settings()


STARTS = {
    "default": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "oldest api": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "newest api": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newest api, everywhere": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("enabled", [True, False])
def test_tf32_restores_exactly_whichever_api_was_used(start, enabled):
    outermost = everything()
    with tf32():
        torch.set_float32_matmul_precision("highest")
        STARTS[start]()
        before = everything()
        with tf32(enabled):
            assert old_getters() == ("high" if enabled else "highest", enabled, enabled)
            assert flags().values["TF32 matmul"] == flags().values["TF32 convolution"] == enabled
        assert everything() == before
    assert everything() == outermost


def test_determinism_sets_all_and_restores_all_after_an_error(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with set_fast_defaults():
        before = everything()
        assert (backends.cudnn.benchmark, backends.cuda.matmul.allow_tf32) == (True, True)
        with suppress(KeyError), set_determinism(tf32=False):
            inside = (
                torch.are_deterministic_algorithms_enabled(),
                (backends.cudnn.deterministic, backends.cudnn.benchmark, backends.cudnn.allow_tf32),
                os.environ["CUBLAS_WORKSPACE_CONFIG"],
            )
            raise KeyError
        assert inside == (True, (True, False, False), ":4096:8")
        assert everything() == before
    assert determinism_settings() is None


def test_it_says_when_a_setting_is_too_late_or_self_defeating(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with mock.patch("torch.cuda.is_initialized", return_value=True), pytest.warns(match="too late"):
        set_determinism().restore()
    with pytest.warns(match="benchmark=True"):
        set_determinism(benchmark=True).restore()
    with pytest.raises(TypeError, match="enabled=42"):
        set_determinism(42)


def test_it_says_that_running_ranks_are_not_reached(group):
    with pytest.warns(match="too late for the ranks of group"), set_determinism():
        assert group.run(torch.are_deterministic_algorithms_enabled) == [False, False]


def test_a_setting_that_a_later_call_leaves_alone_stays_in_force():
    with set_determinism(tf32=False), set_determinism():
        assert determinism_settings() == {"enabled": True, "tf32": False, "benchmark": None}


def test_the_result_can_travel_from_a_rank():
    with tf32() as settings:
        assert repr(pickle.loads(pickle.dumps(settings))) == "TF32 on"


def test_it_reaches_groups_started_afterwards():
    with (
        set_determinism(tf32=False),
        nbkit.start(1, devices="cpu", name="same", start_method="forkserver") as group,
    ):
        (values,) = group.run(lambda: flags().values)
    assert (values["deterministic algorithms"], values["TF32 convolution"]) == (True, False)


def test_each_rank_reports_its_own_flags(group):
    def own():
        with tf32(nbkit.get_rank() == 1):
            return flags()

    assert [table.values["TF32 matmul"] for table in group.run(own)] == [False, True]
