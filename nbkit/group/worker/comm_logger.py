"""Keeping a rank's comm log."""

from typing import Any

from nbkit._torch import c10d
from nbkit._torch.traffic import Traffic
from nbkit.group.protocol.comm_log import CommLog, GroupCommLog

TrafficCounts = dict[str, tuple[tuple[int, ...], int]]


class CommLogger(Traffic):
    """Builds ``CommLog`` messages from the notes on this rank's traffic."""

    _settled: tuple[Any, ...] = ()

    def reset(self) -> None:
        super().reset()
        self._settled = ()

    def traffic(self) -> TrafficCounts:
        """By process group: its members, and a number that changes with each collective or transfer."""
        return {
            name: (c10d.members(group), c10d.operations_issued(group) + self.group_traffic(group).transfers)
            for name, group in c10d.process_groups().items()
        }

    def closing_comm_log(self) -> CommLog | None:
        """The comm log at the end of a call, or None if neither it nor the call before communicated."""
        counts = [(name, c10d.operations_issued(group)) for name, group in c10d.process_groups().items()]
        state = self.last, c10d.groups_made(), counts
        unchanged, self._settled = state == self._settled and not self.last, state
        return None if unchanged else self.comm_log()

    def comm_log(self) -> CommLog:
        groups = {}
        for name, group in c10d.process_groups().items():
            group_traffic = self.group_traffic(group)
            groups[name] = GroupCommLog(
                c10d.members(group),
                c10d.operations_issued(group) - group_traffic.counted_transfers,
                group_traffic.described(),
                group_traffic.numbers,
                group_traffic.signatures,
                group_traffic.sent.copy(),
                group_traffic.received.copy(),
            )
        return CommLog(groups, c10d.groups_made(), self.last)
