"""The one line that each benchmark prints for each of its targets."""


def report(
    name: str, value: float, detail: str, *, at_most: float | None = None, at_least: float | None = None
) -> None:
    """Print a figure beside its target, with the raw measurements behind it in ``detail``."""
    if at_most is not None:
        verdict = f"target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    elif at_least is not None:
        verdict = f"target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    else:
        verdict = "no target"
    print(f"{name:<56} {value:>8.3f}  {verdict:<24} {detail}", flush=True)
