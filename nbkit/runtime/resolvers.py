"""OmegaConf resolvers for what a training config usually works out."""

import ast
import operator
import os
import socket
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from nbkit.distributed import get_device, get_world_size

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs, "int": int, "round": round}


def register_resolvers(hosts: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """Register these OmegaConf resolvers, replacing any of the same names.

    - ``${cwd:}``, and ``${device_count:}``: the GPUs in view, or 1 without any.
    - ``${ceil_div:a,b}``, and ``${calc:'2 * (${a} + 1)'}`` for arithmetic, which never runs code.
    - ``${grad_accum:global_batch,batch_per_rank}``: at least 1. A third value replaces the world size.
    - ``${by_gpu_memory:{0: 8, 24: 32, 80: 128}}``: the entry for the most GiB that this GPU has.
    - ``${by_host:partition}``: from the first pattern in ``hosts`` that matches this host's name and has
      that entry, as in ``hosts={"gpu-*": {"partition": "a100"}, "*": {"partition": "debug"}}``.

    Args:
        hosts: For ``by_host``: a table of values for each pattern of host names.

    Raises:
        ImportError: OmegaConf is not installed.

    Examples:
        >>> from omegaconf import OmegaConf
        >>> register_resolvers()
        >>> OmegaConf.create({"steps": "${ceil_div:1000,64}"}).steps
        16
    """
    try:
        import omegaconf
    except ImportError as error:
        raise ImportError("register_resolvers needs OmegaConf. Run: pip install omegaconf") from error
    resolvers: dict[str, Callable[..., Any]] = {
        "cwd": lambda: os.getcwd(),
        "device_count": lambda: max(1, torch.cuda.device_count()),
        "ceil_div": _ceil_div,
        "grad_accum": _grad_accum,
        "calc": _calc,
        "by_gpu_memory": _by_gpu_memory,
    }
    # A second call without a table, as from a library, keeps the user's.
    if hosts is not None or not omegaconf.OmegaConf.has_resolver("by_host"):
        resolvers["by_host"] = partial(_by_host, hosts or {})
    name = "register_new_resolver" if omegaconf.__version__.startswith("2.3") else "register_resolver"
    for key, resolver in resolvers.items():
        getattr(omegaconf.OmegaConf, name)(key, resolver, replace=True)


def _ceil_div(dividend: Any, divisor: Any) -> int:
    if not all(isinstance(value, int | float) for value in (dividend, divisor)) or divisor == 0:
        raise ValueError(f"ceil_div cannot divide {dividend!r} by {divisor!r}.")
    return int(-(-dividend // divisor))


def _grad_accum(global_batch: Any, batch_per_rank: Any, ranks: Any = None) -> int:
    sizes = global_batch, batch_per_rank, get_world_size() if ranks is None else ranks
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"grad_accum needs positive whole numbers, not {sizes}.")
    return max(1, _ceil_div(sizes[0], sizes[1] * sizes[2]))


def _calc(expression: Any) -> Any:
    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](evaluate(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                a, b = evaluate(left), evaluate(right)
                if isinstance(op, ast.Pow):
                    float(a) ** b  # Overflows at once, where 9**9**9 in integers would take hours.
                return _OPERATORS[type(op)](a, b)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(evaluate, arguments))
        raise ValueError(
            f"{ast.unparse(node)!r} in {expression!r} is not arithmetic. "
            f"calc takes numbers, + - * / // % ** and {', '.join(_FUNCTIONS)}."
        )

    try:
        return evaluate(ast.parse(str(expression).strip(), mode="eval").body)
    except (SyntaxError, ArithmeticError) as error:
        raise ValueError(f"calc cannot work out {expression!r}: {error}") from error


def _by_gpu_memory(table: Any) -> Any:
    device = get_device()
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else 0
    # A card reports less than it is sold as: 79.2 GiB for "80 GB", and 22.0 for "24 GB" with ECC.
    fitting = [size for size in table if float(size) * 0.9 <= gib]
    if not fitting:
        raise ValueError(
            f"No entry of {table} fits {device}, with {gib:.0f} GiB. Add one for 0, which always fits."
        )
    return table[max(fitting, key=float)]


def _by_host(hosts: Mapping[str, Mapping[str, Any]], key: Any, *default: Any) -> Any:
    host = socket.gethostname()
    for pattern, entries in hosts.items():
        if key in entries and (fnmatchcase(host, pattern) or fnmatchcase(host.split(".")[0], pattern)):
            return entries[key]
    if default:
        return default[0]
    raise ValueError(
        f"None of the host patterns {list(hosts)} gives {key!r} for {host!r}. "
        "Add it to the table passed to register_resolvers, or give a default as a second argument."
    )
