"""Showing a kernel that has just attached what it has missed."""

import reprlib
import sys
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from nbkit.display import format_bytes, notebook_shell
from nbkit.group.controller.calls import follow
from nbkit.group.controller.events import Ended, Order
from nbkit.group.controller.future import BackgroundCall
from nbkit.group.lingering.distant import DistantDriver
from nbkit.group.lingering.errands import Missed, Welcome
from nbkit.group.lingering.journal import MOST_BYTES
from nbkit.group.output.background import BackgroundConsole
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol import jobs


def take_up(
    driver: DistantDriver, welcome: Welcome, results: Callable[[Ended], list[Any]]
) -> list[BackgroundCall]:
    """A future for each of the earlier kernels' calls. Those that have ended have been shown."""
    if welcome.dropped:
        print(
            f"nbkit: the first {format_bytes(welcome.dropped)} of the output that you missed are gone, as "
            f"only the last {format_bytes(MOST_BYTES)} are kept.",
            file=sys.stderr,
        )
    between, *calls = welcome.missed
    futures = [(each.kind, _future(driver, each, results)) for each in calls]
    between.news.append(Ended({}))
    follow(driver, _order(between), CellOutput(Console(), driver.health.living))
    return [future for kind, future in futures if kind != "other"]


def _future(driver: DistantDriver, missed: Missed, results: Callable[[Ended], list[Any]]) -> BackgroundCall:
    order, end = _order(missed), next((news for news in missed.news if isinstance(news, Ended)), None)
    if end is None:
        driver.orders[order.number] = order

    def result(ended: Ended) -> list[Any] | None:
        values = results(ended if missed.kind == "function" else Ended({}, ended.error))
        return values if missed.kind == "function" else None

    console = BackgroundConsole() if notebook_shell() and not end else Console()
    future = BackgroundCall(driver, order, CellOutput(console, missed.ranks), result)
    if end:
        wait([future])
        if end.error and not missed.seen:
            error = f"{type(end.error).__name__}: {end.error}"
            print(f"nbkit: a call failed while no kernel was attached.\n{error}", file=sys.stderr)
        elif missed.kind != "other" and not missed.seen:
            returned = "" if future.exception() or missed.kind == "cell" else reprlib.repr(future.result())
            where = f" It returned {returned}: see group.futures." if returned else ""
            print(f"nbkit: a call ended while no kernel was attached.{where}")
    return future


def _order(missed: Missed) -> Order:
    """It stands for the real one, which the caretaker has."""
    order = Order(jobs.Resume(), {tuple(missed.ranks): None}, number=missed.number or 0)
    for news in missed.news:
        order.mailbox.put(news)
    return order
