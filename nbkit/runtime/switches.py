"""torch's process-wide switches for speed and repeatability, set together and restored exactly."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import reduce
from typing import Any, Self

import torch

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_REPEATABLE_WORKSPACES = (":4096:8", ":16:8")
# Parents come first, since setting one may change those under it.
_PRECISIONS = ("", "cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")

_in_force: dict[str, Any] | None = None

running_groups: set[str] = set()
"""The names of open groups, kept by ``nbkit.group``. ``set_determinism`` warns that it cannot reach them."""


class Settings:
    """Settings that are already in force. ``restore()``, or the end of a ``with`` block, undoes them."""

    def __init__(self, undo: ExitStack, summary: str) -> None:
        self._undo = undo
        self._summary = summary

    def restore(self) -> None:
        """Restore the settings that were in force before."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __repr__(self) -> str:
        return self._summary

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy in another process has nothing to undo there.
        return Settings, (ExitStack(), self._summary)


def _backend(path: str) -> Any:
    return reduce(getattr, filter(None, path.split(".")), torch.backends)


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (True, False, None):
            raise TypeError(f"{name}={value!r} must be True or False.")


def _set(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _set_tf32(undo: ExitStack, enabled: bool) -> None:
    # torch has three APIs for TF32, and its older getters raise once they disagree. Setting through the
    # oldest keeps all three consistent. To restore, set the oldest first, and then correct what still differs
    # through the newest.
    before = {path: _backend(path).fp32_precision for path in _PRECISIONS}
    legacy: list[Callable[[], object]] = []
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
        legacy.append(lambda: torch.set_float32_matmul_precision(matmul))
    if not legacy:
        legacy.append(lambda: torch.set_float32_matmul_precision("highest"))
    with suppress(RuntimeError):
        convolutions = torch.backends.cudnn.allow_tf32
        legacy.append(lambda: setattr(torch.backends.cudnn, "allow_tf32", convolutions))

    def restore() -> None:
        for step in legacy:
            step()
        for path, precision in before.items():
            if _backend(path).fp32_precision != precision:
                _backend(path).fp32_precision = precision

    undo.callback(restore)
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    torch.backends.cudnn.allow_tf32 = enabled
    for path in ("cudnn.conv", "cudnn.rnn"):
        # Turning the old switch off only makes these inherit, and their parent may say "tf32".
        if not enabled and _backend(path).fp32_precision == "tf32":
            _backend(path).fp32_precision = "ieee"


def _on(value: object) -> str:
    return "on" if value else "off"


def tf32(enabled: bool = True) -> Settings:
    """Allow or forbid TF32, in matrix products and convolutions together.

    Args:
        enabled: Whether to allow it.

    Returns:
        A context manager that puts the earlier setting back. You can ignore it.

    Examples:
        >>> with tf32():
        ...     torch.get_float32_matmul_precision()
        'high'
    """
    _check_flags(enabled=enabled)
    undo = ExitStack()
    _set_tf32(undo, bool(enabled))
    return Settings(undo, f"TF32 {_on(enabled)}")


def set_fast_defaults() -> Settings:
    """Prefer speed: turn TF32 and cuDNN's benchmark on, and determinism off.

    Returns:
        A context manager that puts the earlier settings back. You can ignore it.

    Examples:
        >>> with set_fast_defaults():
        ...     torch.backends.cudnn.benchmark
        True
    """
    return set_determinism(False, tf32=True, benchmark=True)


def set_determinism(
    enabled: bool = True, *, tf32: bool | None = None, benchmark: bool | None = None, warn_only: bool = False
) -> Settings:
    """Make torch choose repeatable algorithms, or stop. A call, or a context manager that restores all.

    Groups that this process starts afterwards get the same settings. For ranks that are already running, call
    it there.

    Args:
        enabled: True also sets cuDNN's deterministic mode and the cuBLAS workspace.
        tf32: Whether to allow TF32, which is repeatable but less precise. None leaves it alone.
        benchmark: Whether cuDNN picks algorithms by timing them. None turns that off if ``enabled``, and
            otherwise leaves it alone.
        warn_only: Warn, and do not raise, at an operation that has no repeatable form.

    Returns:
        A context manager that puts the earlier settings back. You can ignore it.

    Examples:
        >>> with set_determinism(tf32=False) as settings:
        ...     settings
        Deterministic algorithms on, cuDNN benchmark off, TF32 off
    """
    _check_flags(enabled=enabled, tf32=tf32, benchmark=benchmark, warn_only=warn_only)
    enabled = bool(enabled)
    needs_workspace = enabled and os.environ.get(_CUBLAS) not in _REPEATABLE_WORKSPACES
    # A setting that this call leaves alone keeps the last call's value, which new groups must get too.
    earlier = _in_force or {}
    arguments = {
        "enabled": enabled,
        "tf32": earlier.get("tf32") if tf32 is None else tf32,
        "benchmark": earlier.get("benchmark") if benchmark is None and not enabled else benchmark,
    } | ({"warn_only": True} if warn_only else {})
    # Warnings come before any change, since they may be raised as errors.
    if enabled and benchmark:
        warnings.warn(
            "With benchmark=True, cuDNN picks algorithms by timing them, so two processes may still differ.",
            stacklevel=2,
        )
    if arguments != earlier and (running := sorted(running_groups)):
        warnings.warn(
            f"This comes too late for the ranks of group {running[0]!r}, which are already running. "
            "Call it in a %%ranks cell as well, or run group.restart().",
            stacklevel=2,
        )
    if needs_workspace and torch.cuda.is_initialized():
        warnings.warn(
            f"CUDA is already in use, so {_CUBLAS} may come too late for this process. "
            "Call set_determinism before the first CUDA operation, or in the notebook before nbkit.start.",
            stacklevel=2,
        )

    undo = ExitStack()
    was_on = torch.are_deterministic_algorithms_enabled()
    if enabled or was_on:  # The call imports torch's compiler, which takes seconds.
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=was_warn_only)
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    _set(undo, torch.backends.cudnn, "deterministic", enabled)
    if enabled or benchmark is not None:
        _set(undo, torch.backends.cudnn, "benchmark", bool(benchmark))
    if tf32 is not None:
        _set_tf32(undo, bool(tf32))
    if needs_workspace:
        if _CUBLAS in os.environ:
            undo.callback(os.environ.update, {_CUBLAS: os.environ[_CUBLAS]})
        else:
            undo.callback(os.environ.pop, _CUBLAS, None)
        os.environ[_CUBLAS] = _REPEATABLE_WORKSPACES[0]

    _set(undo, sys.modules[__name__], "_in_force", arguments)
    summary = (
        f"Deterministic algorithms {_on(enabled)}, cuDNN benchmark {_on(torch.backends.cudnn.benchmark)}"
    )
    return Settings(undo, summary if tf32 is None else f"{summary}, TF32 {_on(tf32)}")


def determinism_settings() -> dict[str, Any] | None:
    """Return the arguments of the ``set_determinism`` call that is in force here, or None if there is none.

    Examples:
        >>> with set_determinism(tf32=False):
        ...     determinism_settings()
        {'enabled': True, 'tf32': False, 'benchmark': None}
    """
    return None if _in_force is None else dict(_in_force)
