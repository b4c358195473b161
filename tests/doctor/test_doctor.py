import re
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from nbkit.doctor import quick_checks, runner, step_cost
from nbkit.doctor.full_checks import FullChecks
from nbkit.group.hosts.placement import REPAIR_SETTINGS
from nbkit.parallel.adapter import all_adapters
from tests.group.conftest import eventually, is_running
from tests.without import NOTEBOOK_AND_MEDIA, environment_without


def rows(table):
    found = re.findall(r"^(\w+) +(.+?) +[\d.]+ s  (.*)", table, re.MULTILINE)
    return {name: (verdict, finding) for verdict, name, finding in found}


def doctor(*options, env=None):
    command = [sys.executable, "-m", "nbkit", "doctor", *options]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_the_quick_checks():
    found = rows(doctor().stdout)
    assert list(found) == ["versions", "internals", "GPUs", "/dev/shm", "encoder", "widgets", "group"]
    assert all(verdict == "ok" for name, (verdict, _) in found.items() if name != "/dev/shm")
    assert "all_reduce takes" in found["group"][1]


@pytest.mark.parametrize(("full", "status"), [(False, 1), (True, 0)])
def test_a_problem_comes_with_a_remedy(monkeypatch, capsys, full, status):
    monkeypatch.setattr(quick_checks, "_LEAST_SHARED_MEMORY", 1 << 60)
    chosen = [check for check in quick_checks.checks(full=full) if check.name == "/dev/shm"]
    assert runner.run_checks(chosen) == status
    assert "--shm-size" in capsys.readouterr().out


def test_the_full_examination_passes_without_jupyter_or_media_packages(tmp_path):
    env = environment_without([*NOTEBOOK_AND_MEDIA, "pytest"], tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}
    result = doctor("--full", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    found = rows(result.stdout)
    assert {name: finding for name, (verdict, finding) in found.items() if verdict == "skipped"} == {
        "encoder": "av and PIL not installed",
        "widgets": "ipywidgets and ipykernel not installed",
        "device assert": "there is no GPU",
    }
    assert [check.name for check in FullChecks().checks()] == list(found)[6:]
    assert "GB/s" in found["collectives"][1]
    assert re.fullmatch(r"a DDP step .* [+-][\d.]+%; an FSDP step .* [+-][\d.]+%", found["step cost"][1])


def test_the_baseline_has_none_of_nbkits_settings_but_all_of_the_users(group):
    users = dict.fromkeys(REPAIR_SETTINGS) | {"TORCH_NCCL_ENABLE_MONITORING": "1"}
    variables = group.run(step_cost.baseline_environment, users)[0]
    settings = {
        name: variables[name]
        for name in variables
        if re.match(r"(TORCH_)?NCCL|TORCH_FR|TORCHINDUCTOR_USE", name)
    }
    assert settings == {
        "TORCH_NCCL_ENABLE_MONITORING": "1",
        "NCCL_SOCKET_IFNAME": variables["GLOO_SOCKET_IFNAME"],
    }


def forget_to_reset_models():
    for adapter in all_adapters():
        mock.patch.object(type(adapter), "reset").start()


def average_wrongly():
    import torch

    step = torch.optim.SGD.step

    def doubled(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad *= 2
        step(optimizer)

    mock.patch.object(torch.optim.SGD, "step", doubled).start()


@pytest.fixture
def full_checks(monkeypatch):
    import nbkit

    start = nbkit.start
    monkeypatch.setattr(nbkit, "start", lambda **options: start(**options, start_method="forkserver"))
    with closing(FullChecks()) as checks:
        yield checks


@pytest.mark.parametrize(("name", "fault"), [("error", forget_to_reset_models), ("FSDP", average_wrongly)])
def test_a_planted_fault_fails_its_check_and_spares_the_next(full_checks, capsys, name, fault):
    checks = {check.name: check for check in full_checks.checks()}
    full_checks.group.run(fault)
    assert runner.run_checks([checks[name], checks["DDP"]]) == 1
    table = capsys.readouterr().out
    assert [verdict for verdict, _ in rows(table).values()] == ["PROBLEM", "ok"]
    assert f"Failed: {name}." in table


def test_a_check_that_hangs_is_ended_with_its_ranks(full_checks, capsys):
    first, second = full_checks.checks()[:2]
    group = full_checks.group  # asked for by a check that begins late, it would be the next check's
    pids = group.pids
    hanging = replace(first, run=lambda: group.run(time.sleep, 600), limit_s=0.5)
    assert runner.run_checks([hanging, second]) == 1
    found = rows(capsys.readouterr().out)
    assert found["group"] == ("PROBLEM", "it did not end within 0.5 s")
    assert found["collectives"][0] == "ok"
    eventually(lambda: not any(map(is_running, pids)))
