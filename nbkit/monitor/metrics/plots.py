"""Drawing runs with matplotlib. Only ``MetricHistory.plot`` imports this module."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from nbkit.monitor.metrics.colours import run_colours
from nbkit.monitor.metrics.runs import Run


class InlineFigure(Figure):
    """A figure that a notebook displays once, whether or not pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def plot_runs(runs: Sequence[Run], metrics: Sequence[str], *, log: bool) -> Figure:
    colours = run_colours([run._logged() for run in runs])
    columns = min(len(metrics), 3)
    rows = math.ceil(len(metrics) / columns)
    figure = InlineFigure(figsize=(1.2 + 3.2 * columns, 2.7 * rows), layout="constrained")
    for position, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, position)
        lines, labels = [], []
        for run in runs:
            if metric not in run.metrics:
                continue
            steps, values = run[metric]
            lines += axes.plot(
                steps, values, color=colours[run.name], marker="." if len(steps) < 20 else "", lw=1.3
            )
            labels.append(run.name)
            curves = [stat.curve.points() for stat in run._metrics[metric].values()]
            by_rank = [np.interp(steps, *curve) for curve in curves if len(curve[0])]
            if len(by_rank) > 1:
                low, high = np.min(by_rank, axis=0), np.max(by_rank, axis=0)
                axes.fill_between(steps, low, high, color=colours[run.name], alpha=0.2, linewidth=0)
        axes.set_title(metric, parse_math=False)
        axes.set(xlabel="step", yscale="log" if log else "linear")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(runs) > 1:
            for label in axes.legend(lines[-10:], labels[-10:], frameon=False, fontsize="small").get_texts():
                label.set_parse_math(False)
    return figure
