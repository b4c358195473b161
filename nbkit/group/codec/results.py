"""Pickling from a rank's side: results for the kernel, and notebook code for spawned DataLoader workers."""

import multiprocessing.reduction
import sys
import types
from functools import partial
from typing import Any

from nbkit.group.codec import definitions
from nbkit.group.codec.blame import culprit
from nbkit.group.codec.needs import global_names
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.codec.special import reduce_special
from nbkit.group.protocol.payload import Payload
from nbkit.parallel.gathering import Gatherer, NeedsPeers, Role


class ResultPickler(ValuePickler):
    """Sends models plain and whole, and the notebook's definitions by token so as not to rewrite them."""

    def __init__(self, role: Role = "alone", file: Any = None) -> None:
        super().__init__(file)
        self._gatherer = Gatherer(role, ResultPickler)

    def reducer_override(self, value: Any) -> Any:
        if (token := definitions.token_known_to_notebook(value)) is not None:
            return definitions.known, (token,)
        if isinstance(value, type) and value.__module__ == "__main__":
            definitions.native_classes.add(value)
        return self._gatherer.reduce(value) or super().reducer_override(value)


def pack_result(value: Any, label: str, role: Role = "sender") -> Payload:
    try:
        return ResultPickler(role).pack(value)
    except NeedsPeers:
        raise
    except Exception as error:
        path, part = culprit(label, value, partial(_fail_alike, str(error)))
        if part is value and isinstance(error, RuntimeError):
            raise  # a collective failed while gathering shards
        raise TypeError(
            f"{path} ({type(part).__name__}) cannot be sent to the notebook: {error}. "
            "Send the parts that you need, such as a state_dict()."
        ) from None


def _fail_alike(message: str, part: Any) -> None:
    """Raise if a part fails to pickle with this very message.

    A wrapper holds parts that are never sent, such as its process group, and those are not to blame.
    """
    try:
        ResultPickler("trial").pack(part)
    except Exception as error:
        if str(error) == message:
            raise


def teach_multiprocessing() -> None:
    """Let a spawned child load notebook definitions, which it cannot import from any file."""
    pickler: Any = multiprocessing.reduction.ForkingPickler
    pickler.reducer_override = _reduce_for_child


def _reduce_for_child(pickler: Any, value: Any) -> Any:
    if not isinstance(value, type | types.FunctionType | types.ModuleType | types.CodeType | types.CellType):
        return (
            ValuePickler.dispatch_table[type(value)](value)
            if type(value) in _MEMBERS
            else reduce_special(value)
        )
    if multiprocessing.context.get_spawning_popen() is None:
        return NotImplemented  # on a queue, both ends already have the definition under its name
    namespace = vars(sys.modules["__main__"])
    if isinstance(value, types.CellType):
        return definitions.reduce_cell(value)
    if isinstance(value, types.ModuleType):
        return ValuePickler.dispatch_table[type(value)](value)
    needed = {}
    if isinstance(value, types.FunctionType) and value.__globals__ is namespace:
        reduction = definitions.reduce_function(value)
        needed = {name: namespace[name] for name in global_names(value.__code__) if name in namespace}
    else:
        reduction = ValuePickler().reducer_override(value)
    if reduction is NotImplemented or len(reduction) < 6:
        return reduction
    if definitions.is_named_in(namespace, value):
        needed[value.__qualname__] = value
    make, args, state, _, _, set_state = reduction
    return make, args, (set_state, state, needed), None, None, _settle_in_child


def _settle_in_child(definition: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    set_state, own_state, needed = state
    set_state(definition, own_state)
    vars(sys.modules["__main__"]).update(needed)


# What the body of a class may hold that plain pickle refuses, such as a dataclass's fields.
_MEMBERS = {kind for kind in ValuePickler.dispatch_table.maps[0] if kind is not types.MethodType}
