"""Reading a source as ``from_pretrained`` does, for a model from transformers.

That renames keys, joins or splits tensors, and passes over leftovers. The rules are those of the installed
transformers. Before version 5 it had no table of them, and only the base model's prefix is handled.
"""

import copy
import re
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from nbkit._torch.instances import loaded_class
from nbkit._torch.modules import stand_in
from nbkit.parallel import own_class, readable, unwrap
from nbkit.training.weights.files import Stored

# Buffers that earlier versions of many models saved, and that are now computed.
_COMPUTED_BUFFERS = ("position_ids", "rotary_emb.inv_freq")
_Parts = list[tuple[str, str, Stored]]
"""The tensors that one conversion takes: each with its key, and the pattern that it matched."""


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a model from transformers, within any wrappers."""
    return isinstance(unwrap(model), loaded_class("transformers.modeling_utils", "PreTrainedModel"))


def may_be_missing(model: nn.Module, key: str) -> bool:
    """Whether a model from transformers says that its files need not have this key."""
    return _is_listed(model, "_keys_to_ignore_on_load_missing", key)


def _is_listed(model: nn.Module, table: str, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in getattr(unwrap(model), table, None) or ())


def as_from_pretrained(
    model: nn.Module, entries: Mapping[str, Any], state: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a source's entries under the keys in a model's ``state``. No tensor is read."""
    if all(getattr(state.get(key), "shape", None) == getattr(entries[key], "shape", ()) for key in entries):
        return dict(entries)  # They are the model's own already, as from save_weights.
    # transformers finds its rules by the names of classes, which sharding changes.
    source = readable(unwrap(model))
    plain = stand_in(source, _on_meta, unwrap, own_class)[id(source)]
    buffers = [name for name, _ in plain.named_buffers()]
    computed = tuple(end for end in _COMPUTED_BUFFERS if any(name.endswith(end) for name in buffers))
    return {
        key: value
        for key, value in _converted(plain, entries, state).items()
        if key in state
        or not (key.endswith(computed) or _is_listed(model, "_keys_to_ignore_on_load_unexpected", key))
    }


def _on_meta(tensor: Any) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _converted(model: Any, entries: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{model.base_model_prefix}."

    def with_prefix(key: str) -> str:
        return next((each for each in (key, key.removeprefix(prefix), prefix + key) if each in state), key)

    try:
        library = import_module("transformers.core_model_loading")
        rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:
        return {with_prefix(key): value for key, value in entries.items()}
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Any] = {}
    joined: dict[str, _Parts] = {}
    for key in sorted(entries, key=library.dot_natural_key):
        renamed, pattern = library.rename_source_key(key, renamings, converters)
        if (renamed := with_prefix(renamed)) not in state and with_prefix(key) in state:
            renamed, pattern = with_prefix(key), None
        if pattern is not None and renamed in state and isinstance(entries[key], Stored):
            joined.setdefault(renamed, []).append((key, pattern, entries[key]))
        elif renamed in result:
            raise ValueError(f"Two of the source's keys stand for {renamed}, one of them {key}. Drop one")
        else:
            result[renamed] = entries[key]
    for first, parts in joined.items():
        convert = partial(_convert, model, by_pattern[parts[0][1]], first, parts)
        for key, outline in convert(_on_meta).items():
            result[key] = Stored(outline.shape, outline.dtype, partial(_one_of, convert, key))
    return result


def _convert(model: Any, rule: Any, first: str, parts: _Parts, read: Any) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(rule)  # it collects the tensors
    for key, pattern, stored in parts:
        rule.add_tensor(first, key, pattern, read(stored))
    made = rule.convert(first, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _one_of(convert: Any, key: str) -> torch.Tensor:
    tensor: torch.Tensor = convert(lambda stored: stored.view())[key]
    return tensor
