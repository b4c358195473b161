"""The kernel's own CPU time per call and per live frame, as the group grows.

Up to 32 ranks are real. 256 are simulated by one process that replays a real rank's messages over 256
connections, so everything on the kernel's side is real.
"""

import multiprocessing
import pickle
import selectors
import socket
import time
from types import SimpleNamespace

import nbkit
from benchmarks.report import report
from nbkit.display import set_sink
from nbkit.group import Group
from nbkit.group.hosts.remote import RemoteRank
from nbkit.group.protocol.comm_log import CommLog, GroupCommLog
from nbkit.group.protocol.jobs import CallFunction, Connect
from nbkit.group.protocol.link import RankLinks
from nbkit.group.protocol.messages import Done, Frame, Shutdown, Work
from nbkit.group.protocol.tls import Identity
from nbkit.group.protocol.wire import Channel

CALLS = 30


def log_some():
    log = nbkit.MetricLogger()
    for step in log.log_every(range(100), header="train"):
        log.update(**{name: step + nbkit.get_rank() for name in "abcde"})


class Screen:
    """A sink that draws each frame as a notebook would."""

    def frame(self, key, view, *, final):
        self.last = key, view
        self.lines = view.bundle()["text/plain"].count("\n") + 1

    def end_cell(self):
        pass


def impersonate(address, identity, size, key, frame):
    selector = selectors.DefaultSelector()
    for _ in range(size):
        channel = Channel(identity.secure(socket.create_connection(address), as_server=False))
        selector.register(channel.socket, selectors.EVENT_READ, channel)
    comm_log = CommLog({"0": GroupCommLog(tuple(range(size)))}, 1)
    while selector.get_map():
        for ready, _ in selector.select():
            match ready.data.receive():
                case Shutdown():
                    selector.unregister(ready.fileobj)
                    ready.data.close()
                case Work(call, job):
                    if isinstance(job, CallFunction) and job.keywords == ["logging"]:
                        ready.data.send(Frame(key, frame, False))
                        ready.data.send(Frame(key, frame, True))
                    # As on a real rank, these calls add nothing to the comm log.
                    ready.data.send(Done(call, comm_log=comm_log if isinstance(job, Connect) else None))


def simulated(size):
    set_sink(screen := Screen())
    log_some()
    key, view = screen.last
    with socket.create_server(("127.0.0.1", 0), backlog=size) as server:
        args = server.getsockname(), (identity := Identity.generate()), size, key, pickle.dumps(view)
        multiprocessing.get_context("spawn").Process(target=impersonate, args=args).start()
        links = [
            RemoteRank(identity.secure(server.accept()[0], as_server=True), {"host": f"node{rank // 8}"})
            for rank in range(size)
        ]
    rank_links = RankLinks(links, "gloo", lambda: None)
    return Group(
        "simulated", SimpleNamespace(start=lambda stores: rank_links, linger=None, snapshot_every=None)
    )


def work(logging=False):
    if logging:
        log_some()


def kernel_seconds(group, **options):
    group.run(work, **options)
    began = time.process_time()
    for _ in range(CALLS):
        group.run(work, **options)
    return (time.process_time() - began) / CALLS


if __name__ == "__main__":
    costs = {}
    for ranks in (2, 8, 32, 256):
        started = (
            simulated(ranks) if ranks > 32 else nbkit.start(ranks, devices="cpu", start_method="forkserver")
        )
        with started as crowd:
            set_sink(view := Screen())
            call = kernel_seconds(crowd)
            costs[ranks] = call, (kernel_seconds(crowd, logging=True) - call) / 2  # a first and a last frame
            detail = f"call {call * 1e3:.2f} ms, frame {costs[ranks][1] * 1e3:.2f} ms"
            lines = max(view.lines, repr(crowd).count("\n") + 1)
            report(f"{ranks} ranks: lines in the table or status", lines, detail, at_most=24)
    for index, name in enumerate(("call", "frame")):
        ratio = (costs[256][index] / 256) / (costs[8][index] / 8)
        report(f"cost per rank of a {name}: 256 ranks / 8", ratio, "1 is linear", at_most=1)
