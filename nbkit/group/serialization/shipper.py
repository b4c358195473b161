"""Deciding which notebook names travel with a call: those it needs, that changed, and that no rank owns."""

import linecache
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbkit._torch.wrappers import is_compiled_function
from nbkit.display import notebook_shell
from nbkit.group.protocol.wire import Parcel
from nbkit.group.serialization.blame import Refusal, culprit
from nbkit.group.serialization.hidden import HiddenEdits
from nbkit.group.serialization.needs import Needs
from nbkit.group.serialization.outbound import Everything, NotebookPickler, Survey, new_token, survey
from nbkit.group.serialization.surroundings import Changes, Surroundings

PREDEFINED = frozenset({"rank", "world_size", "device"})
_ABSENT = object()
_MAKE_THERE = "Create it on the ranks instead, in a %%ranks cell or inside the function."


@dataclass
class Shipment:
    """What a rank needs before it runs a call."""

    changes: Changes | None = None
    sources: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    """File name -> the label and lines of a notebook cell."""
    submodules: list[str] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    """Names that are sent again because their object changed in place."""
    variables: Parcel | None = None
    """Changed definitions, values by name, and the linkable objects within them by token."""
    payload: Parcel | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment, tuple(vars(self).values())  # quicker than by name


@dataclass
class Receipt:
    """What a call did to a rank's names."""

    loaded: bool
    taken: list[str]
    dropped: list[str]
    dead_links: list[int]


@dataclass
class _Sent:
    value: Any
    survey: Survey


@dataclass
class _Plan:
    variables: dict[str, _Sent] = field(default_factory=dict)
    definitions: dict[int, _Sent] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    unsendable: set[str] = field(default_factory=set)


class Shipper:
    def __init__(self, size: int) -> None:
        self.owned: list[set[str]] = [set() for _ in range(size)]
        """By rank, the names that it assigned."""
        self.notes: list[str] = []
        self.labels: dict[str, str] = {}
        """File name -> "cell 7", for all code that the ranks were given."""
        self._variables: dict[str, _Sent] = {}
        self._definitions: dict[int, bytes] = {}
        self._links: dict[int, int] = {}  # id of a part of a sent variable -> its token on the ranks
        self._lasting: set[str] = set()
        self._hidden = HiddenEdits()
        self._predefined_noted: set[str] = set()
        self._surroundings = Surroundings()
        self._in_flight: tuple[list[str], list[int]] = [], []

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(sys.modules["__main__"])

    def pack(self, needs: Needs, payload: dict[str, Any] | None, ranks: Sequence[int]) -> Shipment:
        """Everything for one call. ``payload`` is keyed by how an error should name each value."""
        shipment = Shipment(submodules=needs.submodules)
        plan = _Plan()
        names, definitions, filenames = set(needs.required), {}, set()
        if payload is not None:
            # The payload only mentions definitions: those that changed travel ahead of it.
            pickler = NotebookPickler(self.namespace, Everything())
            try:
                shipment.payload = pickler.pack(list(payload.values()))
            except Exception:
                for label, value in payload.items():
                    self._survey(label, value)
                raise
            names, definitions, filenames = names | pickler.names, pickler.definitions, pickler.filenames
        self._explore(plan, names, definitions, ranks, optional=needs.assigned - needs.required)
        # An object that the ranks own may run any code that they were ever given.
        wanted = needs.optional | (self._lasting if plan.hidden else set())
        if wanted:
            self._explore(plan, wanted, {}, ranks, optional=None)

        shipment.forget = [
            name
            for name, sent in self._variables.items()
            if name not in plan.variables
            and (name in plan.unsendable or self.namespace.get(name, _ABSENT) is not sent.value)
        ]
        variables = {name: new for name, new in plan.variables.items() if not self._is_current(name, new)}
        changed = {
            t: new for t, new in plan.definitions.items() if self._definitions.get(t) != new.survey.digest
        }
        if variables or changed:
            earlier = {
                name: self._variables[name].value for name in variables.keys() & self._variables.keys()
            }
            shipment.edited = [name for name, value in earlier.items() if value is variables[name].value]
            shipment.variables = self._pack_variables(variables, changed, plan, shipment.forget)
        for name in shipment.forget:
            self._variables.pop(name, None)
        if variables or shipment.forget:
            self._links = {
                key: self._links[key]
                for sent in self._variables.values()
                for key in sent.survey.parts.keys() & self._links.keys()
            }
        for sent in [*variables.values(), *changed.values()]:
            filenames |= sent.survey.filenames
            self._lasting |= sent.survey.names
        self._lasting |= needs.lasting | (names - needs.required)
        shipment.sources = self._new_sources(filenames)
        shipment.changes = self._surroundings.changes()
        self._in_flight = list(variables), list(changed)
        if not needs.for_ranks_value:
            self.notes += self._hidden.notes(plan.hidden, self.namespace)
        return shipment

    def settle(self, rank: int, receipt: Receipt) -> None:
        """Take in what one rank reports after the call."""
        self.owned[rank].update(receipt.taken)
        self.owned[rank].difference_update(receipt.dropped)
        self._hidden.watch(receipt.taken, self.namespace)
        for name in receipt.dropped:
            self._variables.pop(name, None)
        if receipt.dead_links:
            dead = set(receipt.dead_links)
            self._links = {key: token for key, token in self._links.items() if token not in dead}
        if not receipt.loaded:
            names, tokens = self._in_flight
            for name in names:
                for key in self._variables.pop(name).survey.parts if name in self._variables else ():
                    self._links.pop(key, None)
            for token in tokens:
                self._definitions.pop(token, None)

    def _explore(
        self,
        plan: _Plan,
        names: Iterable[str],
        definitions: dict[int, Any],
        ranks: Sequence[int],
        optional: set[str] | None,
    ) -> None:
        """Survey names and definitions, and all that they lead to. None makes every name optional."""
        names, pending = sorted(names), dict(definitions)
        while names or pending:
            if pending:
                token, value = pending.popitem()
                if token in plan.definitions:
                    continue
                found = self._survey(value.__qualname__, value, inside=True)
                plan.definitions[token] = _Sent(value, found)
            else:
                name = names.pop()
                if name in PREDEFINED:
                    self._note_predefined(name)
                if name in plan.variables or name in PREDEFINED or self._is_the_kernels_own(name):
                    continue
                owners = [name in self.owned[rank] for rank in ranks]
                if any(owners):
                    plan.hidden.add(name)
                if all(owners) or (value := self.namespace.get(name, _ABSENT)) is _ABSENT:
                    continue
                try:
                    found = self._survey(name, value)
                except TypeError:
                    if optional is not None and name not in optional:
                        raise
                    plan.unsendable.add(name)
                    continue
                plan.variables[name] = _Sent(value, found)
            names += sorted(found.names)
            pending |= found.definitions

    def _is_the_kernels_own(self, name: str) -> bool:
        """Such as ``__name__``, or IPython's ``open`` and ``get_ipython``. A rank has its own."""
        hidden = getattr(notebook_shell(), "user_ns_hidden", {})
        ipythons = name in hidden and hidden[name] is self.namespace.get(name)
        return name.startswith("__") or (ipythons and not name.startswith("_"))

    def _note_predefined(self, name: str) -> None:
        """A notebook's ``device`` means what a rank's does, but its ``rank`` may be a LoRA's."""
        value = self.namespace.get(name, _ABSENT)
        alike = name == "device" or (name == "world_size" and value == len(self.owned))
        if value is not _ABSENT and not alike and name not in self._predefined_noted:
            self._predefined_noted.add(name)
            self.notes.append(
                f"nbkit: each rank has its own `{name}`, and does not see the notebook's {name} = "
                f"{value!r:.40}. If the code means the notebook's, rename it."
            )

    def _survey(self, label: str, value: Any, *, inside: bool = False) -> Survey:
        try:
            return survey(value, self.namespace, inside=inside)
        except Exception as error:
            path, part = culprit(label, value, lambda part: survey(part, self.namespace))
            reason, advice = (
                error.args if isinstance(error, Refusal) else (str(error).rstrip("."), _MAKE_THERE)
            )
            if is_compiled_function(value):
                path, part, reason = label, value, "torch.compile made it for this process"
            raise TypeError(
                f"{path} ({type(part).__name__}) cannot be sent to the ranks: {reason}. Nothing ran. {advice}"
            ) from None

    def _is_current(self, name: str, new: _Sent) -> bool:
        old = self._variables.get(name)
        return old is not None and old.value is new.value and old.survey.digest == new.survey.digest

    def _pack_variables(
        self, variables: dict[str, _Sent], changed: dict[int, _Sent], plan: _Plan, forget: list[str]
    ) -> Parcel:
        parts = {key: part for sent in variables.values() for key, part in sent.survey.parts.items()}
        links = {}
        for name, old in list(self._variables.items()):
            shared = old.survey.parts.keys() & parts.keys()
            if name in variables or name in forget or not shared:
                continue
            if name in plan.variables or self._is_unchanged(old):
                links.update({key: self._links[key] for key in shared if key in self._links})
            else:
                forget.append(name)
        fresh = {key: new_token() for key in parts if key not in links}
        pickler = NotebookPickler(self.namespace, self._definitions.keys() - changed.keys(), links)
        parcel = pickler.pack(
            (
                [sent.value for sent in changed.values()],
                {name: sent.value for name, sent in variables.items()},
                {token: parts[key] for key, token in fresh.items()},
            )
        )
        self._links |= fresh
        self._variables |= variables
        self._definitions |= {token: sent.survey.digest for token, sent in changed.items()}
        return parcel

    def _is_unchanged(self, sent: _Sent) -> bool:
        try:
            return survey(sent.value, self.namespace).digest == sent.survey.digest
        except Exception:
            return False

    def _new_sources(self, filenames: set[str]) -> dict[str, tuple[str, list[str]]]:
        sources = {}
        for filename in [filename for filename in filenames if filename not in self.labels]:
            shell = notebook_shell()
            name = shell.compile.format_code_name(filename) if shell else None
            label = f"cell {name[1].removeprefix('In[').removesuffix(']')}" if name else filename
            self.labels[filename] = label
            sources[filename] = label, linecache.getlines(filename)
        return sources
