import json
import sys

import pytest

from nbkit.distributed import record_errors


@pytest.fixture
def error_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "error.json"))
    return tmp_path / "error.json"


@pytest.mark.parametrize("decorate", [record_errors, record_errors()])
def test_torchrun_can_read_the_error(error_file, decorate):
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    @decorate
    def main():
        raise ValueError("bad batch")

    with pytest.raises(ValueError, match="bad batch"):
        main()
    assert "in main" in json.loads(error_file.read_text())["message"]["extraInfo"]["py_callstack"]
    assert ProcessFailure(0, 1, 1, str(error_file)).message["message"] == "ValueError: bad batch"


@pytest.mark.parametrize("code", [0, None, 3])
def test_exits_still_exit(error_file, code):
    with pytest.raises(SystemExit) as caught, record_errors():
        sys.exit(code)
    assert caught.value.code == code
    assert error_file.exists() == bool(code)
