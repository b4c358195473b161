"""Formatting numbers, sizes and times for people to read."""

import math
from collections.abc import Callable, Iterable

MISSING = "-"


def format_number(value: float | None) -> str:
    """Format a number with four significant digits, without hiding a small value as zero.

    Args:
        value: The number. None gives a dash.

    >>> [format_number(x) for x in (0.123456, 2.5, 3.0, 1e-7, 12345.6, 3e9, None)]
    ['0.1235', '2.500', '3', '1.000e-07', '12,346', '3.000e+09', '-']
    """
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return str(value)
    if value and not 1e-3 <= abs(value) < 1e7:
        return f"{value:.3e}"
    if abs(value) >= 999.95 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def needs_exponent(values: Iterable[float | None]) -> bool:
    return any(value and math.isfinite(value) and not 0.99995e-3 <= abs(value) < 1e7 for value in values)


def column_format(values: Iterable[float | None], *, exponent: bool = False) -> Callable[[float | None], str]:
    """Return one formatter for all these values, which gives the smallest of them four digits.

    >>> for column in ([1.0, 0.03807, None], [3.0, 1200.0], [0.5, 1e-7, 0.0]):
    ...     print(*map(column_format(column), column))
    1.00000 0.03807 -
    3 1,200
    5.000e-01 1.000e-07 0.000e+00
    """
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if exponent or needs_exponent(sizes):
        spec = ".3e"
    elif all(size == int(size) for size in sizes):
        spec = ",.0f"
    else:
        spec = f",.{max(3 - math.floor(math.log10(min(sizes)) + 3e-5), 0)}f"
    return lambda value: MISSING if value is None else format(value, spec)


def format_bytes(nbytes: float | None) -> str:
    """Format a size in binary units, as torch and nvidia-smi report it.

    Args:
        nbytes: The size in bytes. None gives "unavailable".

    >>> [format_bytes(n) for n in (512, 1536, 80 * 2**30, None)]
    ['512 B', '1.5 KiB', '80.0 GiB', 'unavailable']
    """
    if nbytes is None:
        return "unavailable"
    if abs(nbytes) < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        nbytes /= 1024
        if abs(nbytes) < 1023.95:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.1f} TiB"


def format_duration(seconds: float | None) -> str:
    """Format a time span in the unit that suits it.

    Args:
        seconds: The span. None, NaN and inf give a dash.

    >>> [format_duration(s) for s in (0.00002, 0.0123, 4.56, 75, 7384)]
    ['20 µs', '12.3 ms', '4.56 s', '1:15', '2:03:04']
    """
    if seconds is None or not math.isfinite(seconds):
        return MISSING
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.1f} ms"
    if seconds < 60:
        return f"{seconds:.2f} s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
