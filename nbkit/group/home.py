"""Where a group's ranks live: what starts them, and what outlasts a restart."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from nbkit.group.controller.driver import Driver, LocalDriver
from nbkit.group.controller.shelf import Shelf
from nbkit.group.hosts.vault import Vault
from nbkit.group.protocol.link import Roster
from nbkit.group.recipe import Recipe


class Home(Protocol):
    """This process, or for a group that lingers, another."""

    def start(self) -> Driver:
        """End any ranks that there are, and start new ones, which have yet to be connected."""

    def end_ranks(self, *, gently: bool) -> None:
        """But keep the snapshots."""

    def close(self) -> None:
        """End the ranks, and let go of the snapshots."""

    def leave(self) -> None:
        """This process is about to end."""


class LocalHome:
    """The ranks, or their launcher, are children of this process."""

    def __init__(self, recipe: Recipe, new_driver: Callable[[Roster, Shelf], LocalDriver]) -> None:
        self.driver: LocalDriver | None = None
        self._recipe, self._new_driver = recipe, new_driver
        self._shelf = Shelf(recipe.snapshot_every)
        self._vaults: defaultdict[int, Vault] = defaultdict(Vault)
        self._roster: Roster | None = None

    def start(self) -> LocalDriver:
        self.end_ranks(gently=True)
        if not (self._roster and self._roster.start_again()):
            self._release()
            self._roster = self._recipe.start(self._vaults)
        self.driver = self._new_driver(self._roster, self._shelf)
        return self.driver

    def end_ranks(self, *, gently: bool) -> None:
        if self.driver and not self.driver.health.closed:
            self.driver.close(gently=gently)
        if not self._shelf.snapshots:  # else a launcher's relays hold them, and must stay
            self._release()

    def close(self) -> None:
        self._shelf.snapshots = {}
        self.end_ranks(gently=True)
        for vault in self._vaults.values():
            vault.keep_only([])

    leave = close

    def _release(self) -> None:
        roster, self._roster = self._roster, None
        if roster and roster.release:
            self._shelf.lose()
            roster.release()
