"""``python -m nbkit doctor``: what this machine can do, and whether nbkit keeps its promises on it."""

from contextlib import closing

from nbkit.doctor import quick_checks, runner
from nbkit.doctor.full_checks import FullChecks


def examine(*, full: bool = False) -> int:
    """Print a table of checks. Returns 1 if any failed."""
    with closing(FullChecks()) as group_checks:
        return runner.run_checks(quick_checks.checks(full=full) + (group_checks.checks() if full else []))
