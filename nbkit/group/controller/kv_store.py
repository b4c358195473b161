"""torch's rendezvous store, kept by the controller and reached over the group's own connections.

Unlike a TCPStore it opens no port, and a rank that waits in it (in ``new_group``) can be seen and released.
"""

from typing import Any, assert_never

from nbkit.distributed.rendezvous import KEY_PREFIX
from nbkit.group.controller.events import Send
from nbkit.group.protocol.messages import Answer, StoreCall


class KeyValueStore:
    """The values, and the requests that wait for some."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: list[tuple[int, int, StoreCall]] = []

    def forget_connections(self) -> None:
        """Drop what the ranks' old connections have left. A background save may still be in a rendezvous."""
        self._values, self._waiting = (
            {key: value for key, value in self._values.items() if KEY_PREFIX in key},
            [],
        )

    def serve(self, rank: int, number: int, call: StoreCall) -> list[Send]:
        """Carry out a store operation, and return the answers that are now due, to it and to earlier ones."""
        answers, waiting, self._waiting = [], [(rank, number, call), *self._waiting], []
        for rank, number, call in waiting:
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
