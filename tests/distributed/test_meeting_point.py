import os
from unittest import mock

import pytest
import torch

import nbkit
from nbkit.distributed.startup import first_host, meeting_point


def meeting(**variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return meeting_point()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("a,b", "a"), ("n[08-12,15],m1", "n08"), ("n[3,5]-ib.lab", "n3-ib.lab"), ("x,n[1-2]", "x")],
)
def test_compressed_node_lists(nodes, host):
    assert first_host(nodes) == host


def test_a_node_list_that_is_no_host_is_refused():
    with pytest.raises(ValueError, match=r"'n\[1-' is not a Slurm node list"):
        first_host("n[1-")


def test_slurm_steps_meet_on_their_first_host_at_ports_of_their_own():
    job = {"SLURM_STEP_NODELIST": "n[4-5]", "SLURM_JOB_NODELIST": "n[1-5]", "SLURM_JOB_ID": "77"}
    (host, port), (_, other) = (meeting(**job, SLURM_STEP_ID=step) for step in "01")
    assert host == "n4"
    assert port != other
    assert meeting(**job, MASTER_ADDR="mine", MASTER_PORT="1234") == ("mine", 1234)


def test_open_mpi_needs_an_address_only_across_hosts():
    assert meeting(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2")[0] == "127.0.0.1"
    with pytest.raises(RuntimeError, match="Set MASTER_ADDR"):
        meeting(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="1")


def test_init_distributed_on_a_rank_changes_nothing(group):
    results = group.run(lambda: (nbkit.init_distributed(), nbkit.init_distributed(timeout=5))[1])
    assert results == [(rank, 2, rank, torch.device("cpu"), "gloo") for rank in range(2)]


def test_a_rank_outside_the_world_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="rank 1 in a world of size 1"):
        nbkit.init_distributed()
