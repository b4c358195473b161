"""torch's rendezvous store, kept by the controller and reached over the group's own connections.

Unlike a TCPStore it opens no port, and a rank that waits in it (in ``new_group``) can be seen and released.
"""

from collections.abc import Collection
from typing import Any, assert_never

from nbkit.group.controller.events import Send
from nbkit.group.protocol.messages import Answer, StoreCall


class Store:
    """The values, and the requests that wait for some."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: list[tuple[int, int, StoreCall]] = []

    def serve(self, rank: int, number: int, call: StoreCall) -> list[Send]:
        """The answers that are due, to this request and to earlier ones."""
        answers, requests, self._waiting = [], [(rank, number, call), *self._waiting], []
        for rank, number, call in requests:
            if call.operation == "get" and not all(key in self._values for key in call.keys):
                self._waiting.append((rank, number, call))
            else:
                answers.append(Send([rank], Answer(number, self._apply(call))))
        return answers

    def _apply(self, call: StoreCall) -> Any:
        values, key = self._values, call.keys[0] if call.keys else ""
        match call.operation:
            case "get":
                return [values[each] for each in call.keys]
            case "set":
                values[key] = call.value
            case "add":
                values[key] = b"%d" % (int(values.get(key, b"0")) + call.value)
                return int(values[key])
            case "compare_set":
                if values.get(key, b"") == call.expected:
                    values[key] = call.value
                return values.get(key, call.expected)
            case "check":
                return all(each in values for each in call.keys)
            case "delete":
                return values.pop(key, None) is not None
            case "count":
                return len(values)
            case _:
                assert_never(call.operation)


class Meeting:
    """One job's ``Meet``. All are answered in one instant, so no stop can come between two of the answers."""

    def __init__(self, ranks: Collection[int]) -> None:
        self._ranks, self._off = ranks, False
        self._present: dict[int, tuple[int, Any]] = {}

    def join(self, rank: int, number: int, value: Any) -> list[Send]:
        self._present[rank] = number, value
        if self._off:
            return self.call_off()
        if len(self._present) < len(self._ranks):
            return []
        return self._answer([value for _, (_, value) in sorted(self._present.items())])

    def call_off(self) -> list[Send]:
        self._off = True
        return self._answer(KeyboardInterrupt())

    def _answer(self, answer: Any) -> list[Send]:
        present, self._present = self._present, {}
        return [Send([rank], Answer(number, answer)) for rank, (number, _) in present.items()]
