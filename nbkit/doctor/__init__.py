"""``python -m nbkit doctor``: what this machine can do, and whether nbkit works correctly on it.

``quick_checks`` and ``full_checks`` list the checks, and ``runner`` runs them. The other modules hold the
functions that the checks run on the ranks.
"""

from contextlib import closing

from nbkit.doctor import quick_checks, runner
from nbkit.doctor.full_checks import FullChecks


def examine(*, full: bool = False) -> int:
    """Run the checks and print their table. Return the exit status, which is 1 if any failed."""
    with closing(FullChecks()) as group_checks:
        return runner.run_checks(quick_checks.checks(full=full) + (group_checks.checks() if full else []))
