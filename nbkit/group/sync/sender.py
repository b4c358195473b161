"""Deciding which notebook names travel with a call: those it needs, that changed, and that no rank owns."""

import gc
import linecache
import os
import pickle
import sys
import time
import types
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from nbkit._torch.compiler import is_compiled_function
from nbkit.display import notebook_shell
from nbkit.display.ranks import ranks_by_value
from nbkit.errors import briefly
from nbkit.group.codec.blame import Refusal, culprit
from nbkit.group.codec.definitions import NOTEBOOK, is_named_in, tokens
from nbkit.group.codec.hashing import Hasher
from nbkit.group.codec.needs import READS_BY_STRING, Needs, global_names, imported_submodules
from nbkit.group.codec.pickler import SCALARS, code_bytes
from nbkit.group.protocol.deltas import PREDEFINED, Contents, EnvironmentChanges, NamespaceDelta, Receipt
from nbkit.group.protocol.payload import Payload
from nbkit.group.sync.environment import EnvironmentWatcher
from nbkit.group.sync.merger import first_holder
from nbkit.group.sync.outbound import Everything, NotebookPickler, ValueInfo, names_holding, survey
from nbkit.group.sync.sent_values import Origins, SentValue, SentValues, SentValuesByRank, out_of_date
from nbkit.group.sync.shadowed import ShadowedEdits
from nbkit.group.sync.units import HOLDERS, Units, parameters_of
from nbkit.runtime.seeds import unseeded_ranks

Deltas = dict[tuple[int, ...], NamespaceDelta]

_ABSENT = object()
_SCALARS = frozenset(SCALARS)
_SLOW_CHECK_S = 0.5
_MAKE_THERE = "Create it on the ranks instead, in a %%ranks cell or inside the function."


@dataclass
class _SyncPlan:
    """All that a call needs of the notebook, whether the ranks have it or not."""

    variables: dict[str, SentValue] = field(default_factory=dict)
    definitions: dict[int, SentValue] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    unsendable: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)
    """The seconds that each variable took to hash."""


class NamespaceSender:
    """Packs for each rank what it lacks. It takes a delta as delivered, until a receipt says otherwise."""

    def __init__(self, size: int, earlier: "NamespaceSender | None" = None) -> None:
        """Start with ranks that have nothing. After a restart, ``earlier`` is the last ranks' sender.

        Its tokens are kept, since their snapshots mention them.
        """
        self.owned: list[set[str]] = [set() for _ in range(size)]
        """By rank, the names that it assigned."""
        self.notes: list[str] = []
        self.units: Units = earlier.units if earlier else Units()
        self._origins: Origins = earlier._origins if earlier else Origins()
        self._before_waiting: dict[int, SentValuesByRank] = {}  # by the number of a queued request
        self._holdings = SentValuesByRank(size)
        self._lasting: set[str] = earlier._lasting if earlier else set()
        self._hidden = ShadowedEdits()
        self._noted: set[str] = set()  # the names that a note has already been printed about
        self._slow: set[str] = set()
        self._pulled: dict[tuple[str, int], weakref.ref[Any]] = {}  # by name and the copy's id, a unit in it
        self._environment = EnvironmentWatcher()
        self._changes: list[EnvironmentChanges] = []
        self._serial = self._last_loss = 0
        self._seed = torch.initial_seed()

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(sys.modules["__main__"])

    def inherit(self, owned: Mapping[int, Any]) -> None:
        """Take over another notebook's ranks. Their run must not be moved to this one's folder."""
        self._environment.keep_ranks_directory()
        for rank, names in owned.items():
            self.owned[rank] = set(names) if isinstance(names, list) else set()

    def pack_arguments(self, values: dict[str, Any]) -> tuple[Payload, Needs]:
        """Pickle values as a list. Their keys are what an error calls them. Definitions go in the delta."""
        pickler = NotebookPickler(self.namespace, Everything())
        try:
            payload = pickler.pack(list(values.values()))
        except Exception:
            for label, value in values.items():
                self._survey(label, value)
            raise
        names = pickler.names
        return payload, Needs(
            names, lasting=names, definitions=pickler.definitions, filenames=pickler.filenames
        )

    def pack_simple_call(self, function: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Needs] | None:
        """A shortcut past the pickler, which is a quarter of a small call, or None if it does not apply.

        It is for scalar arguments to a function of the notebook. One that has been sent before goes as its
        token, and a nameless one without a closure or defaults, such as most lambdas, as its code.
        """
        namespace = self.namespace
        is_notebooks = type(function) is types.FunctionType and function.__globals__ is namespace
        if not (is_notebooks and _SCALARS.issuperset(map(type, args))):
            return None
        if (token := tokens.get(id(function))) is not None:
            names = names_holding(function, namespace)
            return (token, *args), Needs(names, lasting=names, definitions={token: function})
        if (
            function.__closure__
            or function.__defaults__
            or function.__kwdefaults__
            or is_named_in(namespace, function)
        ):
            return None
        names = set(global_names(code := function.__code__))
        submodules = imported_submodules(code, map(namespace.get, names))
        return (code_bytes(code), *args), Needs(
            names, lasting=names, submodules=submodules, filenames={code.co_filename}
        )

    def parameter_tokens(self, values: dict[str, Any]) -> list[list[int | None]]:
        """For each pushed value, the tokens of the parameters that it replaces on the ranks.

        Under another name than the notebook's, a model is a mere copy, such as a teacher.

        An optimizer that is pushed with its model stays with that one.
        """
        along = {id(p) for each in values.values() if isinstance(each, nn.Module) for p in each.parameters()}
        return [
            [
                self.units.token(parameter)
                if (
                    self.namespace.get(name) is value
                    if isinstance(value, nn.Module)
                    else id(parameter) not in along
                )
                else None
                for parameter in parameters_of(value)
            ]
            for name, value in values.items()
        ]

    def note_pulled(self, name: str, copies: list[Any]) -> None:
        """Remember copies of the ranks' models or optimizers, in case the notebook binds one to that name."""
        for value in copies if name.isidentifier() else ():
            if (holder := first_holder(value)) is not None:
                self._pulled[name, id(value)] = weakref.ref(holder)

    def _pulled_back(self, ranks: Sequence[int]) -> list[str]:
        """The names that hold what was pulled from them. They are the ranks' own, so no copy goes back."""
        self._pulled = {key: unit for key, unit in self._pulled.items() if unit() is not None}
        names = [name for name, identity in self._pulled if id(self.namespace.get(name)) == identity]
        self._hidden.watch(names, self.namespace)
        for rank in ranks:
            self.owned[rank].update(names)
        for name in names if len(ranks) == len(self.owned) else ():
            del self._pulled[name, id(self.namespace[name])]
        return names

    def pack(self, needs: Needs, ranks: Sequence[int]) -> Deltas:
        """The deltas for one call."""
        return self._pack(self._holdings, needs, ranks, forgetting=True)

    def note_waiting(self, waiting_requests: Collection[int], next_one: int | None) -> None:
        """Say which calls wait their turn, and if the next to be packed will. A visit may overtake them."""
        if self._before_waiting:
            self._before_waiting = {
                n: held for n, held in self._before_waiting.items() if n in waiting_requests
            }
        if next_one is not None:
            self._before_waiting[next_one] = self._holdings.copy()

    def origins(self) -> list[int]:
        """The numbers in the stamps of what the notebook still holds under the same name."""
        self._origins.prune(self.namespace)
        return self._origins.numbers()

    def pack_visit(self, needs: Needs, ranks: Sequence[int]) -> Deltas:
        """The deltas for a visit to a paused run. They remove no name, since the run may still need it."""
        first, *later = *self._before_waiting.values(), self._holdings
        deltas = self._pack(first, needs, ranks, forgetting=False)
        for sharers, delta in deltas.items():
            for held in (each for holdings in later for each in holdings.of(sharers).values()):
                for name in delta.stamps.keys() & held.variables.keys():
                    held.variables[name] = out_of_date(held.variables[name].value)
                held.definitions.clear()
        return deltas

    def _pack(
        self, holdings: SentValuesByRank, needs: Needs, ranks: Sequence[int], *, forgetting: bool
    ) -> Deltas:
        plan, pulled = _SyncPlan(), self._pulled_back(ranks) if self._pulled else []
        self._explore(
            plan, needs.required, needs.definitions, ranks, optional=needs.assigned - needs.required
        )
        # An object that the ranks own may run any code that they were ever given.
        wanted = needs.optional | (self._lasting if plan.hidden else set())
        if any(not READS_BY_STRING.isdisjoint(each.survey.names) for each in plan.definitions.values()):
            wanted = wanted.union(*(held.variables for held in holdings.of(ranks).values()))
        if wanted:
            self._explore(plan, wanted, {}, ranks, optional=None)
        self._changes += filter(None, [self._environment.changes()])
        self._serial += 1
        self._origins.prune(self.namespace)
        records = holdings.of(ranks)
        if len(records) == 1 and not pulled and self._is_current(next(iter(records.values())), plan, needs):
            nothing = NamespaceDelta(NOTEBOOK, self._last_loss, [], {}, needs.submodules, [], [])
            deltas = dict.fromkeys(records, nothing)
            self._note(plan, needs, sent=set())
            return deltas
        packed = {sharers: self._pack_for(held, plan, needs, forgetting) for sharers, held in records.items()}
        # Only now that nothing can fail any more are the records changed.
        for sharers, (delta, variables, changed) in packed.items():
            delta.pulled = pulled
            self._record(records[sharers], delta, variables, changed)
        self._note(plan, needs, {name for _, variables, _ in packed.values() for name in variables})
        return {sharers: delta for sharers, (delta, _, _) in packed.items()}

    def _is_current(self, held: SentValues, plan: _SyncPlan, needs: Needs) -> bool:
        """Whether there is nothing to send, as in most calls. This is quicker than packing nothing."""
        if held.changes < len(self._changes) or held.retired < len(self.units.retired) or plan.unsendable:
            return False
        namespace = self.namespace
        for name, sent in held.variables.items():
            if namespace.get(name, _ABSENT) is not sent.value:
                return False
        for token, sent in plan.definitions.items():
            if held.definitions.get(token) != sent.survey.digest:
                return False
        return plan.variables.items() <= held.variables.items() and needs.filenames <= held.sources

    def _note(self, plan: _SyncPlan, needs: Needs, sent: set[str]) -> None:
        self._holdings.merge()
        self._lasting |= needs.lasting
        if self._seed != (seed := torch.initial_seed()):
            self._seed = seed
            self.notes += [f"nbkit: {words}"] if notebook_shell() and (words := unseeded_ranks()) else []
        if sum(plan.seconds.values()) > _SLOW_CHECK_S:
            self._note_slow_checks(plan, sent)
        if plan.hidden and not needs.for_ranks_value:
            self.notes += self._hidden.notes(plan.hidden, self.namespace)

    def settle(self, receipts: Mapping[int, Receipt]) -> None:
        """Take in what the ranks report after a call."""
        for ranks in ranks_by_value((rank, pickle.dumps(each)) for rank, each in receipts.items()).values():
            receipt = receipts[ranks[0]]
            for rank in ranks:
                kept = set() if receipt.anew else self.owned[rank]
                self.owned[rank] = kept.union(receipt.taken).difference(receipt.dropped)
            for held in self._holdings.of(ranks).values() if receipt.anew else ():
                held.start_from(cast(Contents, receipt.anew), self._origins)
            self._hidden.watch(receipt.taken, self.namespace)
            self._last_loss = max(self._last_loss, receipt.last_loss)
            if receipt.dropped or receipt.dead_links or receipt.lost_definitions:
                for holdings in (self._holdings, *self._before_waiting.values()):
                    for held in holdings.of(ranks).values():
                        held.take(receipt)

    def _pack_for(
        self, held: SentValues, plan: _SyncPlan, needs: Needs, forgetting: bool
    ) -> tuple[NamespaceDelta, dict[str, SentValue], dict[int, SentValue]]:
        """A delta, with the variables and the definitions that it brings."""
        forget = [
            name
            for name, sent in held.variables.items()
            if name not in plan.variables
            and (name in plan.unsendable or self.namespace.get(name, _ABSENT) is not sent.value)
        ]
        variables = {name: new for name, new in plan.variables.items() if held.variables.get(name) != new}
        changed = {
            t: new for t, new in plan.definitions.items() if held.definitions.get(t) != new.survey.digest
        }
        edited = [
            n for n in variables if n in held.variables and held.variables[n].value is variables[n].value
        ]
        filenames = needs.filenames.union(
            *(s.survey.filenames for s in [*variables.values(), *changed.values()])
        )
        sources = {filename: _source(filename) for filename in filenames - held.sources}
        news = self._changes[held.changes :]
        delta = NamespaceDelta(NOTEBOOK, self._last_loss, news, sources, needs.submodules, forget, edited)
        if variables or changed:
            parts = {key: part for sent in variables.values() for key, part in sent.survey.parts.items()}
            links = self._links(held, parts.keys(), variables, plan, forget)
            fresh = {key: part for key, part in parts.items() if key not in links}
            labels = self.units.labels(parts, fresh.keys(), self._hashing_pickler)
            pickler = NotebookPickler(self.namespace, held.definitions.keys() - changed.keys(), links, labels)
            values = {name: sent.value for name, sent in variables.items()}
            delta.variables = pickler.pack(([sent.value for sent in changed.values()], values, fresh))
            delta.if_lost = Receipt([], list(variables), list(fresh), list(changed), self._serial)
        if not forgetting:
            forget.clear()
        return delta, variables, changed

    def _hashing_pickler(self, hasher: Hasher) -> NotebookPickler:
        return NotebookPickler(self.namespace, Everything(), file=hasher, on_buffer=hasher.write_buffer)

    def _links(
        self,
        held: SentValues,
        parts: Set[int],
        variables: dict[str, SentValue],
        plan: _SyncPlan,
        forget: list[str],
    ) -> set[int]:
        """The ids of parts that the ranks already have in variables that stay, and need not be sent again.

        A variable that holds such a part but is out of date is added to ``forget``.
        """
        links: set[int] = set()
        for name, old in held.variables.items():
            if name not in variables and name not in forget and (shared := old.survey.parts.keys() & parts):
                if name in plan.variables or self._is_unchanged(old):
                    links |= shared & held.links
                else:
                    forget.append(name)
        return links

    def _record(
        self,
        held: SentValues,
        delta: NamespaceDelta,
        variables: dict[str, SentValue],
        changed: dict[int, SentValue],
    ) -> None:
        leaving = [
            weakref.ref(part)
            for name in [*delta.forget, *held.variables.keys() & variables.keys() - set(delta.edited)]
            for part in held.variables[name].survey.parts.values()
            if isinstance(part, HOLDERS)
        ]
        for name in delta.forget:
            del held.variables[name]
        held.variables |= variables
        delta.stamps = {name: self._origins.stamp(name, sent) for name, sent in variables.items()}
        if any(part() is not None for part in leaving):
            gc.collect()  # a model that only a cycle keeps alive must not keep the ranks' copy on the GPU
        delta.retired, held.retired = self.units.retired[held.retired :], len(self.units.retired)
        held.definitions |= {token: sent.survey.digest for token, sent in changed.items()}
        for sent in changed.values():
            if isinstance(sent.value, type) and is_named_in(self.namespace, sent.value):
                self._environment.watch_class(sent.value)
        held.sources |= delta.sources.keys()
        held.changes = len(self._changes)
        for sent in [*variables.values(), *changed.values()]:
            self._lasting |= sent.survey.names
        held.links.update(delta.if_lost.dead_links if delta.if_lost else ())
        if delta.variables or delta.forget:
            held.drop_unheld_links()

    def _explore(
        self,
        plan: _SyncPlan,
        names: Iterable[str],
        definitions: dict[int, Any],
        ranks: Sequence[int],
        optional: set[str] | None,
    ) -> None:
        """Survey names and definitions, and all that they lead to. None makes every name optional."""
        names, pending, namespace = sorted(names), dict(definitions), self.namespace
        while names or pending:
            if pending:
                token, value = pending.popitem()
                if token in plan.definitions:
                    continue
                found = self._survey(value.__qualname__, value, inside=True)
                plan.definitions[token] = SentValue(value, found)
            else:
                name = names.pop()
                if name in PREDEFINED:
                    self._note_predefined(name)
                if name in plan.variables or name in PREDEFINED or self._is_the_kernels_own(name):
                    continue
                owners = [name in self.owned[rank] for rank in ranks]
                if any(owners):
                    plan.hidden.add(name)
                if all(owners) or (value := namespace.get(name, _ABSENT)) is _ABSENT:
                    continue
                began = time.monotonic()
                try:
                    found = self._survey(name, value)
                except TypeError:
                    if optional is not None and name not in optional:
                        raise
                    plan.unsendable.add(name)
                    continue
                plan.variables[name], plan.seconds[name] = SentValue(value, found), time.monotonic() - began
            names += sorted(found.names)
            pending |= found.definitions

    def _is_the_kernels_own(self, name: str) -> bool:
        """Whether a name is like ``__name__`` or IPython's ``get_ipython``, of which a rank has its own."""
        hidden = getattr(notebook_shell(), "user_ns_hidden", {})
        ipythons = name in hidden and hidden[name] is self.namespace.get(name)
        return name.startswith("__") or (ipythons and not name.startswith("_"))

    def _note_predefined(self, name: str) -> None:
        """Say once if the notebook has a variable with a predefined name.

        A notebook's ``device`` means what a rank's does, but its ``rank`` may be a LoRA's.
        """
        value = self.namespace.get(name, _ABSENT)
        alike = name == "device" or (name == "world_size" and value == len(self.owned))
        if value is not _ABSENT and not alike and name not in self._noted:
            self._noted.add(name)
            self.notes.append(
                f"nbkit: each rank has its own `{name}`, and does not see the notebook's {name} = "
                f"{value!r:.40}. If the code means the notebook's, rename it."
            )

    def _note_slow_checks(self, plan: _SyncPlan, sent: set[str]) -> None:
        """Name an unchanged value that was slow to check by itself, twice. Once could be a busy machine."""
        idle = {
            name: each for name, each in plan.seconds.items() if name not in sent and each > _SLOW_CHECK_S
        }
        earlier, self._slow = (
            self._slow,
            self._slow | {name for name, each in plan.seconds.items() if each > _SLOW_CHECK_S},
        )
        for name in (idle.keys() & earlier) - self._noted:
            self._noted.add(name)
            self.notes.append(
                f"nbkit: checking whether `{name}` has changed takes {idle[name]:.1f} s in each cell that "
                f"uses it. To end that, run group.push({name}={name}), and again after each edit."
            )

    def _survey(self, label: str, value: Any, *, inside: bool = False) -> ValueInfo:
        try:
            return survey(value, self.namespace, inside=inside)
        except Exception as error:
            path, part = culprit(label, value, lambda part: survey(part, self.namespace))
            reason, advice = (
                error.args if isinstance(error, Refusal) else (str(error).rstrip("."), _MAKE_THERE)
            )
            if any(isinstance(each, RecursionError) for each in (error, error.__cause__)):
                reason, advice = "it is nested too deeply", "Flatten it, or create it on the ranks instead."
            if is_compiled_function(value):
                path, part, reason = label, value, "torch.compile made it for this process"
            message = f"{path} ({type(part).__name__}) cannot be sent to the ranks: {reason}."
            raise briefly(TypeError(f"{message} Nothing ran. {advice}")) from None

    def _is_unchanged(self, sent: SentValue) -> bool:
        try:
            return survey(sent.value, self.namespace).digest == sent.survey.digest
        except Exception:
            return False


def _source(filename: str) -> tuple[str, list[str]]:
    """What errors should call a file, and its lines."""
    shell, lines = notebook_shell(), linecache.getlines(filename)
    if shell is None:
        return filename, lines
    if hasattr(shell.compile, "format_code_name"):
        name = shell.compile.format_code_name(filename)
        number = name and name[1].removeprefix("In[").removesuffix("]")
    else:  # IPython 7
        cells, source = shell.history_manager.input_hist_parsed, "".join(lines).strip()
        number = max((index for index, cell in enumerate(cells) if cell.strip() == source), default=None)
        number = number or (not os.path.exists(filename) and shell.execution_count)  # it was run unnumbered
    return f"cell {number}" if number else filename, lines
