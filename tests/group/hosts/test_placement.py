"""Which device, backend and variables a rank gets. Only the cards are made up."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nbkit.group import options
from nbkit.group.hosts import launch, placement
from nbkit.group.protocol.messages import RankPlacement


def seated(tasks, *, devices=None, backend=None, cores=None):
    """The backend and each rank's Start, for tasks that are each a host and the cards that it sees there."""
    ranks = [
        SimpleNamespace(
            host=host,
            address=host,
            start_rank=mock.Mock(),
            hello={
                "launcher_rank": order,
                "cards": list(cards),
                "cores": cores[order] if cores else 255,
                "port": 1,
            },
        )
        for order, (host, cards) in enumerate(tasks)
    ]
    chosen = launch._place_ranks(
        ranks, placement.Options(len(ranks), devices, backend, {}, "spawn", "srun", None, None)
    )
    return chosen, [rank.start_rank.call_args.args[0] for rank in ranks]


@pytest.mark.parametrize(
    ("cards", "devices", "expected", "backend"),
    [
        (["a", "b"], None, [0, 0], "nccl"),  # srun --gpus-per-task=1
        (["a", "b"], "cuda", [0, 0], "nccl"),
        (["a", "b"], [0, 0], [0, 0], "nccl"),
        (["ab", "ab"], None, [0, 1], "nccl"),
        (["ab", "ba"], None, [0, 0], "nccl"),
        (["ab", "ab", "cd", "cd"], None, [0, 1, 0, 1], "nccl"),
        (["a", "a"], [0, 0], [0, 0], "gloo"),
        (["a", "a"], None, ["cpu", "cpu"], "gloo"),
        (["a", ""], None, ["cpu", "cpu"], "gloo"),
    ],
)
def test_cards_are_told_apart_by_uuid_and_not_by_number(cards, devices, expected, backend):
    chosen, starts = seated([("node", each) for each in cards], devices=devices)
    assert [start.place.device for start in starts] == [d if d == "cpu" else f"cuda:{d}" for d in expected]
    assert chosen == backend
    assert not any("NCCL_HOSTID" in start.env for start in starts)


def test_slices_of_one_card_count_as_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="parent"))
    for mask, name in ("0", "parent"), ("MIG-1", "MIG-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert placement.visible_cards() == [name]


def local_variables(monkeypatch, devices, backend):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(options, "LocalRank", lambda variables, *_: started.append(variables))
    rank_links = options.StartOptions(2, devices, backend, {}, "spawn", None, None, None).start(
        {0: None, 1: None}
    )
    return rank_links.backend, started


def test_nccl_ranks_that_share_a_card_pose_as_hosts(monkeypatch, capsys):
    backend, variables = local_variables(monkeypatch, [0, 0], "nccl")
    assert backend == "nccl"
    assert len({each["NCCL_HOSTID"] for each in variables}) == 2
    options = {"SOCKET_IFNAME": "lo", "IB_DISABLE": "1", "MNNVL_ENABLE": "0", "NVLS_ENABLE": "0"}
    assert all(each[f"NCCL_{name}"] == value for each in variables for name, value in options.items())
    assert "for testing" in capsys.readouterr().out
    _, starts = seated([("node", "a")] * 2, devices=[0, 0], backend="nccl")
    assert len({start.env["NCCL_HOSTID"] for start in starts}) == 2


def test_nccl_is_set_up_to_be_aborted_unless_the_user_knows_better(monkeypatch, capsys):
    _, (variables, _) = local_variables(monkeypatch, None, None)
    assert "NCCL_HOSTID" not in variables
    assert capsys.readouterr().out == ""
    for name in "NCCL_RUNTIME_CONNECT", "NCCL_NVLS_ENABLE", "TORCH_NCCL_RETHROW_CUDA_ERRORS":
        assert variables[name] == "0"
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    assert local_variables(monkeypatch, None, None)[1][0]["NCCL_NVLS_ENABLE"] == "1"


@pytest.mark.parametrize(
    ("users", "sharing", "threads"), [(None, 2, "4"), (None, 1, "8"), ("3", 2, "3"), ("", 2, "4")]
)
def test_threads_are_the_users_number_or_a_share_of_the_cores(monkeypatch, users, sharing, threads):
    monkeypatch.setattr(placement, "_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", {} if users is None else {"OMP_NUM_THREADS": users})
    seat = RankPlacement(0, 2, 0, 2, 0, 1, "cpu", sharing)
    assert placement.rank_environment(seat, ("host", 1), {})["OMP_NUM_THREADS"] == threads


def test_tasks_that_a_launcher_bound_to_their_own_cores_keep_them_all():
    _, starts = seated([("node", "")] * 4 + [("other", "")], cores=[0b11, 0b11, 0b100, 0b1000, 0b11])
    assert [start.place.sharing_cores for start in starts] == [2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("inherited", "env", "count"),
    [
        ({}, {}, 8),
        ({}, {"HIP_VISIBLE_DEVICES": "2,3"}, 2),
        ({}, {"ROCR_VISIBLE_DEVICES": "1,2,3"}, 3),
        ({}, {"CUDA_VISIBLE_DEVICES": "1"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0"}, {"HIP_VISIBLE_DEVICES": "2,3"}, 2),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"CUDA_VISIBLE_DEVICES": "0"}, 2),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, {"HIP_VISIBLE_DEVICES": "0"}, 1),
    ],
)
def test_rocms_variables_hide_gpus_too(monkeypatch, inherited, env, count):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(os, "environ", inherited)
    assert placement.visible_gpus(env) == count
    on_cpu = placement.rank_environment(RankPlacement(0, 1, 0, 1, 0, 1, "cpu", 1), ("127.0.0.1", 1), {})
    assert on_cpu["HIP_VISIBLE_DEVICES"] == on_cpu["CUDA_VISIBLE_DEVICES"] == ""
