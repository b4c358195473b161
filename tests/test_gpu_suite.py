"""What can be known of the GPU tests without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

from tests.without import NOTEBOOK_AND_MEDIA, environment_without

TESTS = Path(__file__).parent


def test_they_are_collected_without_jupyter_or_media_packages(tmp_path):
    env = environment_without(NOTEBOOK_AND_MEDIA, tmp_path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    result = subprocess.run(command, cwd=TESTS.parent, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    collected = set(re.findall(r"^(\S+\.py)::", result.stdout, re.MULTILINE))
    marked = [path for path in TESTS.rglob("*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    assert collected == {str(path.relative_to(TESTS.parent)) for path in marked}
