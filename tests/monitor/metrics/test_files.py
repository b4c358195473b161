import csv
import json
import pickle
import sys
import threading
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from nbkit import MetricLogger, storage
from nbkit.display import end_cell
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics import log_files


class Bucket(MemoryFileSystem):
    """As gcsfs and FTP: opening to append overwrites."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)

    def merge(self, path, paths):
        assert self.protocol == "gs" or self.size(paths[0]) >= 5 * 2**20
        self.pipe_file(path, b"".join(map(self.cat_file, paths)))


@pytest.fixture(params=["gs", "s3", "unheard"])
def store(request):
    kind = type("Store", (Bucket,), {"protocol": request.param})
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry):
        fsspec.register_implementation(request.param, kind, clobber=True)
        kind.folder = f"{request.param}://{uuid.uuid4().hex}"
        kind.url = f"{kind.folder}/log.jsonl"
        yield kind


def losses(url):
    with storage.open_file(url) as file:
        return [json.loads(line)["loss"] for line in file.read().splitlines()]


def test_appending_keeps_what_is_there(store, sink):
    words = ["é", "b" * 5 * 2**20, "c"]
    for word in words:
        with storage.open_file(f"{store.folder}/words.txt", "a") as file:
            file.write(word)
    assert storage.open_file(f"{store.folder}/words.txt", "r").read() == "".join(words)
    for _ in range(2):
        log = MetricLogger(log_file=store.url)
        for step in log.log_every(range(3)):
            log.update(loss=step)
    assert losses(store.url) == [0, 1, 2] * 2
    assert storage.listdir(store.folder) == ["log.jsonl", "words.txt"]


@pytest.mark.parametrize("fault", ["look", "send", "answer"])
def test_a_failed_upload_neither_loses_nor_repeats_a_line(store, fault):
    log = MetricLogger(log_file=store.url)
    log.update(loss=0)
    log.update(loss=1)
    last = {"gs": "merge", "s3": "put_file", "unheard": "mv"}[store.protocol]
    request = getattr(store, last)

    def fail(*args, **options):
        if fault == "answer":
            request(*args, **options)
        raise TimeoutError("no answer")

    with (
        mock.patch.object(store, "info" if fault == "look" else last, fail),
        pytest.raises(OSError, match=r"log\.jsonl: TimeoutError: no answer\. 1 line.*flush"),
    ):
        log.flush()
    assert losses(store.url)[0] == 0
    log.update(loss=2)
    log.flush()
    assert losses(store.url) == [0, 1, 2]


def test_a_line_that_a_crash_cut_spoils_no_other(store):
    with storage.open_file(store.url, "w") as file:
        file.write('{"step": 0, "lo')
    MetricLogger(log_file=store.url).update(loss=3)
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert MetricHistory.read(store.url)[0].averages == {"loss": 3}


def test_the_end_of_a_cell_flushes(store, sink):
    log = MetricLogger(log_file=store.url)
    for step in range(3):
        log.update(loss=step)
    end_cell()
    assert losses(store.url) == [0, 1, 2]


def test_an_idle_log_is_flushed_and_outlasts_an_outage(store, monkeypatch, caplog):
    monkeypatch.setattr(log_files, "IDLE_S", 0.02)
    monkeypatch.setattr(log_files, "UPLOAD_INTERVAL_S", 0.02)
    log, others = MetricLogger(log_file=store.url), set(threading.enumerate())
    log.update(loss=0)
    outage, info = [ConnectionError("down")] * 3, store.info

    def flaky(*args, **options):
        if outage:
            raise outage.pop()
        return info(*args, **options)

    monkeypatch.setattr(store, "info", flaky)
    log.update(loss=1)
    for thread in set(threading.enumerate()) - others:
        if thread.name == "nbkit-log-upload":
            thread.join()
    assert losses(store.url) == [0, 1]
    assert caplog.text.count("ConnectionError: down") == 1


def test_a_huge_line_is_refused_in_both_directions(tmp_path):
    path = tmp_path / "log.jsonl"
    log = MetricLogger(log_file=path)
    log.update(loss=1)
    with pytest.raises(ValueError, match="limit is 16,777,216"):
        log.update(**{"x" * log_files.MAX_LINE: 1})
    with path.open("a") as file:
        file.write("[" * 100_000 + "\n")
    with pytest.warns(UserWarning, match="first line 2"):
        assert MetricHistory.read(path)[0].metrics == ["loss"]
    with path.open("a") as file:
        file.write(" " * (log_files.MAX_LINE + 1))
    with pytest.raises(ValueError, match=r"Line 3 of .*log\.jsonl is over the limit of 16,777,216"):
        MetricHistory.read(path)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "'" + name) for name in ["=1+1", "+a", "-log p", "@A1", " =1", "\tx", "'q", "\uff1d1"]),
        *((name, "'" + name) for name in ["1e-3", "007", "2026-01-02", "3/4", "TRUE", "sept2"]),
        *((name, name) for name in ["train", "lr=1e-3", "top-1", "7b", 'a,"b"', "a\rb", "a\nb", "été"]),
        ("a;=1", "a;'=1"),
    ],
)
def test_names_stay_text_in_a_csv_and_numbers_stay_numbers(tmp_path, name, cell):
    log = MetricLogger(name=name)
    log.add(name, -0.5)
    path = log.history.export(tmp_path / "a.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["run"], row["metric"], row["value"]) == (cell, cell, "-0.5")
    assert path.read_bytes().startswith(b"run," if name.isascii() else b"\xef\xbb\xbf")
    assert json.loads(log.history.export(tmp_path / "a.json").read_text())[0]["run"] == name


def curves(*paths):
    return {run.name: run["loss"].values.tolist() for run in MetricHistory.read(*paths)}


def write_log(path, *lines):
    """Each line is a rank, a step and other fields, and is written a second after the one before."""
    start = len(path.name) * 100
    fields = [{"rank": r, "step": s, "timestamp": start + t} | rest for t, (r, s, rest) in enumerate(lines)]
    path.write_text("".join(json.dumps(each) + "\n" for each in fields))
    return path


@pytest.mark.parametrize("abandoned", [0, 1, 3])
@pytest.mark.parametrize("pickled", [False, True])
def test_steps_that_were_logged_again_are_a_branch(tmp_path, sink, abandoned, pickled):
    log = MetricLogger(log_file=tmp_path / "log", name="train")
    for steps, loss in (2, 1), (abandoned, 100), (3, 0.5):
        for _ in log.log_every(range(steps)):
            log.update(loss=loss)
            log.update(loss=loss)  # two in one step are no going back
        if loss == 1:
            saved = pickle.dumps(log if pickled else log.state_dict())
        elif pickled:
            log = pickle.loads(saved)
        else:
            log.load_state_dict(pickle.loads(saved))
    redone = [1, 1, 0.5, 0.5, 0.5]
    expected = {"train": [1, 1, *[100] * abandoned], "train (2)": redone} if abandoned else {"train": redone}
    assert curves(tmp_path / "log") == expected
    assert MetricHistory.read(tmp_path / "log")[-1].metrics == ["loss"]


def test_a_stored_log_branches_on_all_ranks_though_one_died_before_the_abandoned_steps(tmp_path):
    first = [(rank, 0, {"loss": 1}) for rank in (0, 1, 2)] + [(0, step, {"loss": 100}) for step in (1, 2)]
    first.append((2, 1, {"loss": 100}))  # this rank is not in the resumed run
    again = [(0, 1, {"lr": 3}), *((rank, step, {"loss": rank}) for step in (1, 2) for rank in (0, 1))]
    paths = write_log(tmp_path / "later", *again), write_log(tmp_path / "log", *first)
    assert curves(*paths) == {"run": [1, 100, 100], "run (2)": [1, 0.5, 0.5]}
    assert [run.averages.get("lr") for run in MetricHistory.read(*paths)] == [None, 3]


def test_a_line_with_other_fields_keeps_its_numbers(tmp_path):
    line = {"loss": 2, "phase": "warm-up", "tags": ["a"], "config": {}, "timestamp": "noon"}
    assert MetricHistory.read(write_log(tmp_path / "log", (0, 0, line)))[0].averages == {"loss": 2}


def test_a_version_1_log_with_a_resume_always_opens():
    assert curves(Path(__file__).with_name("log_v1_resumed.jsonl")) == {"train": [1, 9], "train (2)": [1, 2]}


def test_a_version_1_log_with_a_named_branch_always_opens():
    first, branch = MetricHistory.read(Path(__file__).with_name("log_v1_branched.jsonl"))
    assert [(run.name, run.ranks) for run in (first, branch)] == [("train", [0, 1]), ("slow", [0, 1])]
    assert [run["loss"].values.tolist() for run in (first, branch)] == [[1.5, 1.5, x, x] for x in (9.5, 2.5)]
    assert [run["val loss"].values.tolist() for run in (first, branch)] == [[10, 90], [10, 20]]
    assert branch.marks == [(2, "restore", "group.restore('warm', name='slow')  # back to step 2")]
