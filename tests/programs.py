"""Outside programs that some tests drive."""

import os
import shutil

import pytest


def require(*programs, root=False):
    """Skip, with the reason, where the programs cannot be run. In CI that is a failure."""
    missing = [program for program in programs if not shutil.which(program)]
    if missing or (root and os.geteuid() != 0):
        reason = f"needs {', '.join(missing)} on PATH" if missing else "needs root, for network namespaces"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
