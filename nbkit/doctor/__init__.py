"""``python -m nbkit doctor``: what this machine can do, and whether nbkit keeps its promises on it."""

from contextlib import closing

from nbkit.doctor import machine, report
from nbkit.doctor.proofs import Proofs


def examine(*, full: bool = False) -> int:
    """Print a table of checks. Returns 1 if any failed."""
    with closing(Proofs()) as proofs:
        return report.examine(machine.checks(full=full) + (proofs.checks() if full else []))
