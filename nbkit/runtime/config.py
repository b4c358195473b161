"""Showing a config or the environment, with secrets masked."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from nbkit import storage
from nbkit.display import Block, Cell, Layout, Line, Table
from nbkit.distributed import is_main_process
from nbkit.tensors import serialize

_MASK = "********"
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|webhook"
    r"|(api|access|private|account|auth|license|signing|encryption|ssh|wandb)_?key"
    r"|(^|_)(pass|pwd|pat|auth)$|(?<!^)_pwd|token($|_(value|\d+)$)|(^|_)(api|access|auth)_?tokens"
)
# A tokenizer's special tokens, and the shell's working directory, are no secrets.
_HARMLESS_NAME = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask|class|per)_token$|^pwd$")
_SECRET_TEXT = re.compile(
    r"(?P<keep>://[^/\s:@]*:)[^/\s]+(?=@)"
    r"|(?P<name>(?:token|passw(?:or)?d|secret|api[-_]?key|signature|sig)=|bearer )[^&\s]+"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[bp]-)[\w-]{20,}",
    re.IGNORECASE,
)
_USUAL_VARIABLES = (
    *("CUDA_*", "CUBLAS_*", "NCCL_*", "GLOO_*", "TORCH*", "PYTORCH_*", "OMP_*", "PYTHONHASHSEED"),
    *("MASTER_*", "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_JOB_ID"),
)


def _is_secret(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _masked(value: Any, name: str = "") -> Any:
    if _is_secret(name) and value is not None and not isinstance(value, bool):
        return _MASK
    if isinstance(value, dict):
        return {key: _masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        # In a command line, a secret follows its option.
        options = [
            item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else "" for item in value
        ]
        return [_masked(item, option) for item, option in zip(value, ["", *options], strict=False)]
    if isinstance(value, str):
        return _SECRET_TEXT.sub(lambda found: (found["keep"] or found["name"] or "") + _MASK, value)
    return value


class ConfigTree(Layout):
    """What ``show_config`` returns. ``values`` is the config as masked JSON values."""

    def __init__(self, title: str, values: Any) -> None:
        self.title, self.values = title, values

    def blocks(self) -> Sequence[Block]:
        return [Line(Cell(self.title, "strong")), *self._branches(self.values, "")]

    def _branches(self, node: Any, indent: str) -> Iterator[Line]:
        items = list(node.items() if isinstance(node, dict) else enumerate(node))
        for position, (key, value) in enumerate(items, 1):
            branch, below = ("└─ ", "   ") if position == len(items) else ("├─ ", "│  ")
            label = Cell(f"{indent}{branch}{key}", "muted")
            has_dicts = isinstance(value, list) and any(isinstance(item, dict) for item in value)
            if has_dicts or (isinstance(value, dict) and value):
                yield Line(label)
                yield from self._branches(value, indent + below)
            else:
                yield Line(label, repr(value))


def show_config(config: Any, *, title: str = "config", save_to: storage.PathLike | None = None) -> ConfigTree:
    """Show a dict, dataclass, Namespace or OmegaConf config as a tree, with tokens and passwords masked.

    Args:
        config: The config to show.
        title: The tree's first line.
        save_to: A path to which rank 0 also writes the masked config: as JSON for ``.json``, else as the
            tree.

    Returns:
        The tree, which displays as a cell's last line, or with ``print``.

    Raises:
        TypeError: ``config`` is none of those.

    Examples:
        >>> show_config({"optimizer": {"lr": 0.001}, "hf_token": "hf_abc"})
        config
        ├─ optimizer
        │  └─ lr  0.001
        └─ hf_token  '********'
    """
    values = _masked(serialize(config))
    if not isinstance(values, dict | list):
        raise TypeError(
            f"config must be a dict, dataclass, Namespace or OmegaConf config, not {type(config)}."
        )
    tree = ConfigTree(title, values)
    if save_to is not None and is_main_process():
        as_json = os.fspath(save_to).lower().endswith(".json")
        with storage.atomic_write(save_to, "w") as file:
            file.write((json.dumps(values, indent=2) if as_json else tree.text()) + "\n")
    return tree


class ValueTable(Layout):
    """A table of names and values, as ``flags`` and ``show_environment`` return. ``values`` is their dict."""

    def __init__(self, heading: str, values: dict[str, Any]) -> None:
        self.heading, self.values = heading, values

    def blocks(self) -> Sequence[Block]:
        rows = [[name, Cell("not set", "muted") if v is None else str(v)] for name, v in self.values.items()]
        return [Table([self.heading, "value"], rows, "<<")]


def show_environment(*names: str) -> ValueTable:
    """Show environment variables as a table, with tokens and passwords masked.

    Args:
        *names: Names, or patterns such as "NCCL_*". By default, those that affect torch, CUDA, NCCL and the
            launcher.

    Returns:
        The table, which displays itself.

    Raises:
        TypeError: A name is not a string.

    Examples:
        >>> show_environment("NO_SUCH_VARIABLE")
        variable          value
        NO_SUCH_VARIABLE  not set
    """
    if others := [name for name in names if not isinstance(name, str)]:
        raise TypeError(
            f"Give each name as its own string, as in show_environment('NCCL_*'), not {others[0]!r}."
        )
    chosen = {key for key in os.environ if any(fnmatchcase(key, name) for name in names or _USUAL_VARIABLES)}
    chosen |= {name for name in names if not set(name) & set("*?[")}
    # Among variables, unlike config entries, a name that ends in KEY is nearly always a credential.
    return ValueTable(
        "variable",
        {
            key: _masked(os.environ.get(key), "secret" if key.endswith("_KEY") else key)
            for key in sorted(chosen)
        },
    )
