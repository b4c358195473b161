"""Showing a kernel that has just attached what it has missed."""

import reprlib
import sys
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from nbkit.display import format_bytes, notebook_shell
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.controller.events import Finished, Request
from nbkit.group.daemon.client import DaemonClient
from nbkit.group.daemon.replay import MOST_BYTES
from nbkit.group.daemon.requests import AttachReply, MissedCall
from nbkit.group.following import follow, mirrors_of
from nbkit.group.future import BackgroundCall
from nbkit.group.output.background import BackgroundConsole
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol import jobs
from nbkit.group.protocol.messages import Probe
from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.widgets import widget_states

_PATIENCE_S = 2.0


def show_missed(
    owner: DaemonClient, reply: AttachReply, results: Callable[[Finished], list[Any]]
) -> list[BackgroundCall]:
    """Show the output that no kernel has shown, and return futures for the earlier kernels' calls."""
    if reply.dropped:
        print(
            f"nbkit: the first {format_bytes(reply.dropped)} of the output that you missed are gone, as "
            f"only the last {format_bytes(MOST_BYTES)} are kept.",
            file=sys.stderr,
        )
    _mirror_widgets(owner)
    if reply.was_stopped:
        print(
            "nbkit: the last run was stopped just before its kernel ended. Jupyter interrupts a kernel to "
            "restart it, which stops a cell that waits for the ranks. A run goes on through a restart if it "
            "was started with %%ranks --background.",
            file=sys.stderr,
        )
    between, *calls = reply.missed
    futures = [(each.kind, _future(owner, each, results)) for each in calls]
    between.news.append(Finished({}))
    follow(owner, _request(between), CellOutput(Console(), owner.state().health.living))
    return [future for kind, future in futures if kind != "other"]


def _mirror_widgets(owner: DaemonClient) -> None:
    """Learn of the widgets that the ranks have made for earlier kernels, so that they can be shown again."""
    asking = Probe(ValuePickler().pack((widget_states, ())))
    for rank, answer in owner.ask(owner.state().health.living, asking, _PATIENCE_S).items():
        for event in answer.load() if isinstance(answer, Payload) else ():
            mirrors_of(owner).receive(rank, event)


def _future(
    owner: DaemonClient, missed: MissedCall, results: Callable[[Finished], list[Any]]
) -> BackgroundCall:
    request, end = _request(missed), next((news for news in missed.news if isinstance(news, Finished)), None)
    if end is None:
        owner.open_requests[request.number] = request

    def result(ended: Finished) -> list[Any] | None:
        values = results(ended if missed.kind == "function" else Finished({}, ended.error))
        return values if missed.kind == "function" else None

    console = BackgroundConsole() if notebook_shell() and not end else Console()
    future = BackgroundCall(owner, request, CellOutput(console, missed.ranks), result)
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


def _request(missed: MissedCall) -> Request:
    """A local request that stands for the daemon's, with the missed notifications in its mailbox."""
    request = Request(jobs.Resume(), {tuple(missed.ranks): None}, number=missed.number or 0)
    for news in missed.news:
        request.mailbox.put(news)
    return request
