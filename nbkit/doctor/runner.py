"""Running checks, each within its own time limit, and printing a row for each."""

import textwrap
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass

_INDENT = " " * 37


class Problem(Exception):
    """A finding, and optionally a better remedy than its check's."""


class Skipped(Exception):
    """A check does not apply here, for the reason given."""


@dataclass
class Check:
    """``run`` returns what it found, or raises."""

    name: str
    run: Callable[[], str]
    remedy: str = ""
    limit_s: float = 120.0
    vital: bool = True
    """If not, its problem is a warning."""
    after_failure: Callable[[], object] = bool
    """Ends whatever a failed or hanging ``run`` has left."""


def run_checks(checks: Iterable[Check]) -> int:
    """Print a row for each check as it ends. Returns 1 if any failed."""
    failed = []
    for check in checks:
        began = time.monotonic()
        try:
            verdict, finding = "ok", _within_limit(check)
        except Skipped as reason:
            verdict, finding = "skipped", str(reason)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:  # the user's, not a rank's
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
    """On a daemon thread, so that even a call which is stuck in a driver can be left behind."""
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
