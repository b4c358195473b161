"""Each run's colour, which it keeps in every chart and view of this process."""

import itertools
import threading
from collections.abc import Sequence

from nbkit.display.cells import ACCENT
from nbkit.monitor.metrics.records import RunRecords

# These mid-tones read on light and dark backgrounds alike. Red is kept for what went wrong.
COLOURS = (
    *(ACCENT, "#e8912d", "#2fa66a", "#a371f7", "#17a9b8", "#d966ac", "#a09a25", "#8b949e", "#b5764a"),
    *("#5a5fe0", "#7cb82f", "#c23fd1", "#d9b100", "#12857a", "#f0836b", "#6fb3d9", "#8f5f9e", "#5f7d3a"),
)

_by_run_id: dict[str, str] = {}
_turns = itertools.cycle(COLOURS)
_lock = threading.Lock()


def run_colours(runs: Sequence[RunRecords]) -> dict[str, str]:
    """Return the colours by the runs' names. A new run gets the next one that none of the others has."""
    with _lock:
        ids = {run.name: next(iter(run.records.values())).run_id for run in runs}
        found = {name: _by_run_id[run_id] for name, run_id in ids.items() if run_id in _by_run_id}
        for name, run_id in ids.items():
            if name not in found:
                taken = set(found.values())
                free = (each for each in _turns if each not in taken or len(taken) == len(COLOURS))
                found[name] = _by_run_id[run_id] = next(free)
        return found
