"""The options of ``nbkit.start``, checked once and kept so that ``restart`` can use them again."""

import contextlib
import functools
import operator
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from nbkit.group.hosts import launch, placement
from nbkit.group.hosts.process import LocalRank
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol.link import RankLinks
from nbkit.group.protocol.messages import RankPlacement
from nbkit.group.snapshot.index import Interval
from nbkit.group.snapshot.store import SnapshotStore


@dataclass
class StartOptions(placement.Options):
    """Options that have been checked, and can start ranks."""

    snapshot_every: Interval = None
    linger: float | None = None

    def __post_init__(self) -> None:
        for name in ("snapshot_every", "linger"):
            value = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            is_auto = name == "snapshot_every" and isinstance(value, str) and value == "auto"
            if value is not None and not is_auto and not (is_number and float(value) >= 0):
                raise ValueError(f"{name}={value!r} is not a time. Give seconds, 0 or more, or leave it out.")
        if self.nprocs is not None:
            if isinstance(self.nprocs, bool) or not hasattr(self.nprocs, "__index__") or self.nprocs < 1:
                raise ValueError(
                    f"nprocs={self.nprocs!r} is not a number of ranks. Give a whole number from 1."
                )
            self.nprocs = operator.index(self.nprocs)
        if self.start_method not in ("spawn", "forkserver"):
            raise ValueError(
                f'start_method={self.start_method!r} is not supported. Use "spawn" or "forkserver": '
                "a fork of the kernel would inherit its CUDA state and threads."
            )
        if self.launcher is not None:
            launch.check_options(self)
            return
        if self.address is not None:
            raise ValueError(f"address={self.address!r} is only used with a launcher. Pass one, or drop it.")
        self._local_plan()

    def start(self, stores: Mapping[int, SnapshotStore]) -> RankLinks:
        """Start the processes. Under a launcher, each rank's relay has a snapshot store of its own."""
        if self.launcher is not None:
            with contextlib.closing(CellOutput(Console(), [])) as output:
                return launch.gather(self, functools.partial(output.transient, "joining"))
        devices, backend, note = self._local_plan()
        if note:
            print(note)
        loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
        env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | self.env
        master, size = ("127.0.0.1", placement.free_port()), len(devices)
        links: list[LocalRank] = []
        try:
            for rank, device in enumerate(devices):
                place = RankPlacement(rank, size, rank, size, 0, 1, device, size)
                own = placement.sharing_variables(backend, devices, rank) | env
                links.append(
                    LocalRank(placement.rank_environment(place, master, own), self.start_method, stores[rank])
                )
        except BaseException:
            for link in links:
                link.listen(lambda message: None)
                link.kill()
            raise
        return RankLinks(links, backend)

    def _local_plan(self) -> tuple[list[str], str, str | None]:
        devices, note = placement.choose_devices(self.nprocs, self.devices, placement.visible_gpus(self.env))
        backend = placement.choose_backend(self.backend, devices)
        return devices, backend, note or placement.sharing_note(backend, devices)
