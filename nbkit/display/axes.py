"""A chart's axes: where a value falls, and round ticks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# Values are clipped to this, so that the distance between two of them cannot overflow.
_LARGEST = 1e307
# A point this many plots away is as good as any further one, and a browser can still draw towards it.
_FURTHEST = 100


@dataclass(frozen=True)
class Axis:
    """A range of values. On a logarithmic axis, ``low`` and ``high`` are exponents."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, low: float, high: float, *, log: bool = False, room: float = 0.05) -> "Axis":
        """Return an axis over these values, with a share of ``room`` at each end. Rounding noise is flat."""
        low, high = (math.log10(x) if log else min(max(x, -_LARGEST), _LARGEST) for x in (low, high))
        size = max(abs(low), abs(high), log)
        if high - low <= max(1e-9 * size, 1e-300):
            room = 0.3 if log else size / 10 if size > 1e-290 else 1
        else:
            room *= high - low
        return cls(low - room, min(high + room, 308) if log else high + room, log)

    def place(self, values: Floats) -> Floats:
        """Return each value's position, from 0 at the low end to 1 at the high one. Others lie beyond."""
        scaled = np.log10(np.maximum(values, 5e-324)) if self.log else values.clip(-_LARGEST, _LARGEST)
        with np.errstate(over="ignore"):
            placed: Floats = ((scaled - self.low) / (self.high - self.low)).clip(-_FURTHEST, _FURTHEST)
        return placed

    def ticks(self, *, whole: bool = False) -> dict[str, float]:
        """Return round values by their labels, which share one format. ``whole`` allows only whole numbers.

        >>> list(Axis(-0.02, 0.93).ticks()), list(Axis(0, 1e6).ticks(whole=True))
        (['0.0', '0.2', '0.4', '0.6', '0.8'], ['0', '200k', '400k', '600k', '800k', '1M'])
        >>> list(Axis(-5.2, -2.8, log=True).ticks())
        ['1e-5', '1e-4', '1e-3']
        """
        if not self.log:
            return _even_ticks(self.low, self.high, whole)
        stride = math.ceil((self.high - self.low) / 6)
        exponents = range(
            max(math.floor(self.low / stride) * stride, -323), math.floor(self.high) + 1, stride
        )
        for leads in ((1,), (1, 2, 5)):
            found = [(n, e) for e in exponents for n in leads if self.low <= e + math.log10(n) <= self.high]
            if len(found) >= 3:
                plain = found[0][1] >= -3 and found[-1][1] <= 4
                return {f"{n * 10.0**e:g}" if plain else f"{n}e{e}": n * 10.0**e for n, e in found}
        return _even_ticks(10.0**self.low, 10.0**self.high, whole=False)


def _even_ticks(low: float, high: float, whole: bool) -> dict[str, float]:
    rough = max((high - low) / 6.5, 1 if whole else 1e-305)
    exponent = math.floor(math.log10(rough))
    lead = next(n for n in (1, 2, 5, 10) if n * 10.0**exponent >= rough)
    lead, exponent = (1, exponent + 1) if lead == 10 else (lead, exponent)
    step = lead * 10.0**exponent
    values = [index * step for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    if whole:
        return {_count(round(value)) if step >= 1000 else f"{value:,.0f}": value for value in values}
    size = math.floor(math.log10(max([step, *map(abs, values)])) + 1e-9)
    if -4 < size < 6:
        return {f"{value:,.{max(-exponent, 0)}f}": value for value in values}
    return {f"{value / 10.0**size:.{size - exponent}f}e{size}" if value else "0": value for value in values}


def _count(number: int) -> str:
    unit, size = ("M", 10**6) if number >= 10**6 else ("k", 1000) if number else ("", 1)
    return f"{number / size:,.12g}{unit}"
