"""The points of one metric's line: its curve, with every single step where the chart is zoomed in."""

from typing import NamedTuple

import numpy as np

from nbkit.display.axes import Floats
from nbkit.display.chart import Span
from nbkit.monitor.metrics.records import StatsByRank
from nbkit.monitor.metrics.tracker import MAX_POINTS, Curve

# More values than this, of all ranks together, take too long to read for one line.
_MOST_VALUES_READ = 1_000_000


class Points(NamedTuple):
    """The rows are steps, means, the lowest and highest single values, and the lowest and highest rank."""

    rows: Floats
    #: Whether some points in view are means of many steps, only because the single values were not kept.
    lacks_detail: bool = False


def points_of(stats: StatsByRank, zoom: Span | None) -> Points:
    """Return a metric's points over all ranks. ``zoom`` is the range of steps in view, if it is not all."""
    curves = [stat.curve for stat in stats.values()]
    coarse, pooled = _rows(curves), Curve.pooled(curves)
    # A validation's buckets hold loops and not steps.
    if zoom is None or pooled.width == 1 or any(stat.held_out for stat in stats.values()):
        return Points(coarse)
    width, weights = pooled.width, pooled.sums[0]
    first, last = max(int(zoom[0] // width), 0), min(int(zoom[1] // width), len(weights) - 1)
    too_many = (last - first) * width * len(stats) > _MOST_VALUES_READ
    if last < first or zoom[1] - zoom[0] > width * MAX_POINTS / 2 or too_many:
        return Points(coarse)
    start, end = first * width, (last + 1) * width - 1
    singles = [stat.tail.between(start, end) for stat in stats.values() if stat.tail]
    buckets = [(rows[0] // width).astype(int) for rows in singles]
    # A bucket is replaced only if all of its values were kept, which shows in their weights.
    kept = np.zeros(len(weights))
    for rows, own in zip(singles, buckets, strict=True):
        kept += np.bincount(own, rows[2], len(weights))
    is_whole = np.isclose(kept, weights, rtol=1e-9, atol=0)
    whole = [rows[:, is_whole[own]] for rows, own in zip(singles, buckets, strict=True)]
    fine = [Curve().extended(steps, values, counts, steps - start) for steps, values, counts in whole]
    rows = coarse[:, ~is_whole[(coarse[0].round(6) // width).astype(int)]]
    rows = np.concatenate([rows, _rows(fine)], axis=1) if fine else rows
    return Points(rows[:, rows[0].argsort(kind="stable")], not is_whole[first : last + 1].all())


def _rows(curves: list[Curve]) -> Floats:
    curve = Curve.pooled(curves)
    with np.errstate(all="ignore"):
        steps, values = curve.points()
        spread = Curve.spread(curves) if len(curves) > 1 and len(steps) else (values, values)
        rows = np.array([steps, values, *curve.extremes(), *spread])
    rows[1:] = np.nan_to_num(rows[1:])  # a sum of huge values can overflow
    rows[1], rows[4:] = rows[1].clip(rows[2], rows[3]), rows[4:].clip(rows[2], rows[3])
    ordered: Floats = rows[:, rows[0].argsort(kind="stable")]
    return ordered
