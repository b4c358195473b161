"""The ids by which the ranks' frames join into runs. Ranks agree on them without a collective."""

from nbkit.display.live import cell_state

_KEY = "metrics/run ids"


class RunIds:
    """Gives out the ids for the loggers that were made in one call of a group.

    An id has the call's id, the run's name, and how many runs of that name this rank has begun before.
    """

    def __init__(self, call: str) -> None:
        self.call = call
        self._taken: dict[str, int] = {}

    def take(self, name: str) -> str:
        self._taken[name] = self._taken.get(name, 0) + 1
        return f"{self.call}/{name}/{self._taken[name]}"

    @staticmethod
    def begin_call(call: str) -> None:
        cell_state()[_KEY] = RunIds(call)

    @staticmethod
    def of_this_call() -> "RunIds | None":
        """Return None anywhere but in a call on a rank."""
        ids: RunIds | None = cell_state().get(_KEY)
        return ids
