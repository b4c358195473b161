import os
import signal
import stat
import subprocess
import sys
import uuid

import pytest

from nbkit import storage


@pytest.fixture(params=["path", "home", "file url", "memory url"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return {
        "path": tmp_path / "a [1]",
        "home": "~/a",
        "file url": f"file://{tmp_path}/a",
        "memory url": f"memory://{uuid.uuid4().hex}/a",
    }[request.param]


def read(path):
    with storage.open_file(path, "r") as file:
        return file.read()


def test_folders(root):
    assert not storage.exists(root)
    for name in ("z", "b", "b"):
        storage.makedirs(storage.join(root, name))
    assert storage.is_dir(root)
    assert storage.listdir(root) == ["b", "z"]
    storage.remove(root)
    assert not storage.exists(root)
    with pytest.raises(FileNotFoundError):
        storage.listdir(root)


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with storage.open_file("~/new/x", "w") as file:
        file.write("é")
    assert (tmp_path / "new/x").read_bytes() == "é".encode()


def test_atomic_write_is_seekable_and_appears_at_the_end(root):
    path = storage.join(root, "x")
    with storage.atomic_write(path) as file:
        file.write(b"..c")
        file.seek(0)
        file.write(b"ab")
        assert not storage.exists(path)
    assert read(path) == "abc"


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(root):
    def write(text):
        with storage.atomic_write(storage.join(root, "x"), "w") as file:
            file.write(text)
            if text == "bad":
                raise KeyboardInterrupt

    write("first")
    write("second")
    with pytest.raises(KeyboardInterrupt):
        write("bad")
    assert read(storage.join(root, "x")) == "second"
    assert storage.listdir(root) == ["x"]


def test_a_killed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "x").write_text("old")
    code = (
        "import os\nfrom nbkit import storage\n"
        "with storage.atomic_write('x') as file:\n file.write(b'new'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "x").read_text() == "old"


def test_links_and_permissions_survive(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    with storage.atomic_write(tmp_path / "link", "w") as file:
        file.write("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"
    assert stat.S_IMODE(os.stat(tmp_path / "real").st_mode) == 0o640


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="mode='a'"), storage.atomic_write(tmp_path / "x", "a"):
        pass
    with pytest.raises(IsADirectoryError, match="is a folder"), storage.atomic_write(tmp_path):
        pass
    with pytest.raises(TypeError, match="None"):
        storage.exists(None)
    with pytest.raises(ValueError, match="empty"):
        storage.remove("")


def test_roots(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    roots = storage.Roots({"home": "~/data"}, cloud="s3://lab/")
    assert dict(roots) == {"home": "/home/ada/data", "cloud": "s3://lab/"}
    assert roots.user_path("cloud", "run") == "s3://lab/ada/run"
    with pytest.raises(KeyError, match=r"'clowd'.*\['cloud', 'home'\]"):
        roots.path("clowd")
    with pytest.raises(ValueError, match="'/run'"):
        roots.path("cloud", "/run")
