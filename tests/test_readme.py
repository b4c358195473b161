"""The README's example, from an installed wheel, and the links between the docs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernel import Kernel

ROOT = Path(__file__).parents[1]


def example_cells():
    return re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def assert_the_example_recovers(kernel):
    kernel.run("import torch; group.snapshot(); rates = group.pull('optimizer.param_groups[0][\"lr\"]')")
    kernel.run("%ranks optimizer.param_groups[0]['lr'] = 7")
    kernel.run("group.recover()")
    kernel.run("assert group.pull('optimizer.param_groups[0][\"lr\"]') == rates != [7, 7]")
    kernel.run("assert torch.equal(group.pull('model', rank=0)[0].weight, trained[0].weight)")


def test_the_example_runs_from_a_wheel_outside_the_checkout(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    assert (tmp_path / "site/nbkit/py.typed").exists()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with Kernel(tmp_path, {"PYTHONPATH": str(tmp_path / "site")}) as kernel:
        cells = [kernel.run(code) for code in example_cells()]
        assert "training state is back at step" in cells[2].text
        assert str(tmp_path) in kernel.run("%ranks nbkit.__file__").text
        kernel.run("""import torch
marks = group.metrics["train"].marks  # the stop may come before another step is logged
assert [mark.kind for mark in marks if mark.text != "stopped"] == ["restore", "visit"]
assert type(trained) is torch.nn.Sequential and all(p.abs().max() < 10 for p in trained.parameters())""")
        assert_the_example_recovers(kernel)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
