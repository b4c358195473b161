"""Skips the GPT-2 notebook without its model, allows for a busy machine, and shows a failed cell's stderr."""

import pytest

GPT2_NOTEBOOK = "07_finetune_gpt2.ipynb"
GPT2 = "distilbert/distilgpt2"
GPT2_FILES = ("config.json", "tokenizer.json", "model.safetensors")
PATIENCE = """
from unittest import mock
mock.patch.multiple(
    "nbkit.group.controller.machine", GRACE_S=60, PAUSE_NOTE_S=60, SNAPSHOT_PATIENCE_S=60, STUCK_S=60
).start()
mock.patch("nbkit.group.group.STUCK_S", 60).start()
mock.patch("nbkit.group.sync.sender._SLOW_CHECK_S", 60).start()
"""
"""nbkit says so when a rank is slow, and sanitize.cfg cannot mask a whole output that is seldom there."""


def pytest_collection_modifyitems(items):
    cells = [item for item in items if item.path.name == GPT2_NOTEBOOK]
    if not cells:
        return
    from huggingface_hub import hf_hub_download

    try:
        for name in GPT2_FILES:
            hf_hub_download(GPT2, name)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        for cell in cells:
            cell.add_marker(pytest.mark.skip(reason=f"{GPT2} cannot be downloaded: {error!r:.200}"))


def pytest_runtest_call(item):
    if getattr(item, "cell_num", None) == 0:
        reply = item.parent.kernel.kc.execute(f"exec({PATIENCE!r}, {{}})", silent=True, reply=True)
        assert reply["content"]["status"] == "ok", reply["content"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """nbval says that a cell has written to stderr, but not what."""
    report = yield
    outputs = getattr(item, "test_outputs", None) or []
    if report.failed and (text := "".join(each.text for each in outputs if each.get("name") == "stderr")):
        report.sections.append(("The cell's stderr", text))
    return report
