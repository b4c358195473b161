"""A limit on the size of files stands in for a full disk: writes are cut short, and then fail."""

import errno
import json
import resource
from contextlib import contextmanager

import pytest
import torch

import nbkit
from nbkit import storage
from nbkit.distributed import save_on_master
from nbkit.errors import CheckpointError
from nbkit.training import save_weights


@contextmanager
def room_for(count):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def history():
    log = nbkit.MetricLogger()
    for step in range(500):
        log.update(**dict.fromkeys("abcd", step / 7))
    return log.history


WRITERS = {
    **dict.fromkeys(
        ["a.mp4", "a.gif", "a.webp", "a.png"],
        lambda path: nbkit.save_video(torch.rand(3, 3, 128, 128), path, quality=100),
    ),
    **dict.fromkeys(["a.csv", "a.json"], lambda path: history().export(path)),
    **dict.fromkeys(["a.pt", "a.safetensors"], lambda path: save_weights(torch.nn.Linear(200, 200), path)),
    "a.pth": lambda path: save_on_master(torch.rand(40_000), path),
    "step-1": lambda path: nbkit.save_checkpoint(path, model=torch.nn.Linear(200, 200)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_error_names_path_and_cause_and_the_old_file_stays(tmp_path, name):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    WRITERS[name](tmp_path / name)
    before = contents()
    with pytest.raises((OSError, CheckpointError)) as caught, room_for(30_000):
        WRITERS[name](tmp_path / name)
    assert f"File too large: could not write {tmp_path / name}" in str(caught.value)
    assert contents() == before


def test_a_log_keeps_whole_lines_and_goes_on_when_there_is_room(tmp_path):
    log = nbkit.MetricLogger(log_file=tmp_path / "log.jsonl")
    log.update(loss=0)
    with (
        pytest.raises(OSError, match=r"File too large: could not write .*log\.jsonl"),
        room_for((tmp_path / "log.jsonl").stat().st_size + 20),
    ):
        log.update(loss=1)
    log.update(loss=2)
    assert [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == [0, 2]


def test_a_url_names_the_local_folder_that_was_full():
    with pytest.raises(OSError, match=r"memory://.*full/a\.pth by way of /"), room_for(30_000):
        WRITERS["a.pth"]("memory://full/a.pth")


def test_an_earlier_full_disk_is_not_blamed_for_another_error(tmp_path):
    try:
        raise OSError(errno.ENOSPC, "elsewhere")
    except OSError:
        with pytest.raises(KeyError), storage.atomic_write(tmp_path / "a"):
            raise KeyError from None
