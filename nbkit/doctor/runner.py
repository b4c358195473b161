"""Running checks, each within its own time limit, and printing a row for each."""

import textwrap
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass

_INDENT = " " * 37


class Problem(Exception):
    """A check failed. The arguments are what it found and, optionally, a remedy to replace the check's."""


class Skipped(Exception):
    """A check does not apply here, for the reason given."""


@dataclass
class Check:
    """One row of the table. ``run`` returns what it found, or raises."""

    name: str
    run: Callable[[], str]
    remedy: str = ""
    limit_s: float = 120.0
    vital: bool = True
    """Whether a failure counts. Otherwise it is printed as a warning."""
    after_failure: Callable[[], object] = bool
    """Called after a failed or hanging ``run``, to end whatever that has left behind."""


def run_checks(checks: Iterable[Check]) -> int:
    """Run the checks, and print a row as each ends. Return 1 if any failed, and otherwise 0."""
    failed = []
    for check in checks:
        began = time.monotonic()
        try:
            verdict, finding = "ok", _within_limit(check)
        except Skipped as reason:
            verdict, finding = "skipped", str(reason)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:  # Ctrl-C, and not an interrupted rank
                raise
            said = error.args if isinstance(error, Problem) else [f"{type(error).__name__}: {error}"]
            verdict, finding = "PROBLEM" if check.vital else "warning", "\n".join([*said, check.remedy][:2])
            failed += [check.name] * check.vital
            check.after_failure()
        finding = textwrap.indent(finding.strip(), _INDENT).lstrip()
        print(f"{verdict:<8} {check.name:<18} {time.monotonic() - began:5.1f} s  {finding}", flush=True)
    if failed:
        print(f"\nFailed: {', '.join(failed)}. Paste this table into a bug report.")
    return int(bool(failed))


def _within_limit(check: Check) -> str:
    """Run a check on a daemon thread, so that even a call that is stuck in a driver can be abandoned."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(check.run())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"nbkit-doctor {check.name}", daemon=True).start()
    if not wait([outcome], check.limit_s).done:
        raise Problem(f"it did not end within {check.limit_s:g} s")
    return outcome.result()
