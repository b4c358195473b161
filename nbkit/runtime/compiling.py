"""``torch.compile`` without renamed keys or leftover settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from nbkit._torch.compiler import compiler_patch
from nbkit.runtime.blocks import BlockClasses, find_blocks

M = TypeVar("M", bound=nn.Module)

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_PRESETS = {
    "conv": {
        "conv_1x1_as_mm": True,
        "coordinate_descent_tuning": True,
        "coordinate_descent_check_all_directions": True,
        "epilogue_fusion": False,
    }
}


def compile_model(
    model: M,
    *,
    blocks: bool | BlockClasses = False,
    mode: str | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    **options: Any,
) -> M:
    """Compile a model in place and return it, so that its state-dict keys stay as they are.

    Args:
        model: The module to compile.
        blocks: True compiles each repeated block by itself, and classes choose the blocks. That is quicker,
            since like blocks share their code, and it suits ``wrap_fsdp``.
        mode: As for ``torch.compile``.
        fullgraph: As for ``torch.compile``.
        dynamic: As for ``torch.compile``.
        **options: Further options of ``torch.compile``.

    Returns:
        The same model.

    Raises:
        TypeError: ``model`` is not a module.
        ValueError: The mode is unknown, or ``blocks`` is True and the model has no repeated blocks.

    Examples:
        >>> list(compile_model(nn.Linear(2, 2), backend="eager").state_dict())
        ['weight', 'bias']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a module, not {model!r:.80}. For a function, use torch.compile.")
    if mode is not None and mode not in _MODES:
        raise ValueError(f"mode={mode!r} is unknown. The modes are {', '.join(_MODES)}.")
    targets: list[nn.Module] = [model]
    if blocks is not False:
        targets = find_blocks(model, None if blocks is True else blocks)
    if not targets:
        raise ValueError(
            f"{type(model).__name__} has no repeated blocks. Name their class, or leave out blocks=."
        )
    for target in targets:
        target.compile(mode=mode, fullgraph=fullgraph, dynamic=dynamic, **options)
    return model


@contextmanager
def compile_options(
    *, recompile_limit: int | None = None, duck_shapes: bool | None = None, preset: str | None = None
) -> Iterator[None]:
    """Change the compiler's settings within a block. torch compiles at the first call, so put that inside.

    Args:
        recompile_limit: How often one function may be compiled again before it runs uncompiled.
        duck_shapes: False stops the compiler from assuming that dimensions of equal size stay equal.
        preset: "conv" tunes inductor for convolution-heavy models, at the price of a longer compile.

    Returns:
        A context manager for the block.

    Raises:
        ValueError: The limit is less than 1, or the preset is unknown.

    Examples:
        >>> with compile_options(recompile_limit=32, duck_shapes=False):
        ...     model = compile_model(nn.Linear(2, 2), backend="eager")
    """
    if recompile_limit is not None and (not isinstance(recompile_limit, int) or recompile_limit < 1):
        raise ValueError(f"recompile_limit={recompile_limit!r} must be a whole number, 1 or more.")
    if preset is not None and preset not in _PRESETS:
        raise ValueError(f"preset={preset!r} is unknown. The presets are {', '.join(_PRESETS)}.")
    with ExitStack() as stack:
        if recompile_limit is not None:
            # The second limit, on all recompiles of a function together, would otherwise cap the first.
            limits = {
                "recompile_limit": recompile_limit,
                "accumulated_recompile_limit": max(256, recompile_limit),
            }
            stack.enter_context(compiler_patch("dynamo", limits))
        if duck_shapes is not None:
            stack.enter_context(compiler_patch("shapes", {"use_duck_shape": duck_shapes}))
        if preset is not None:
            stack.enter_context(compiler_patch("inductor", _PRESETS[preset]))
        yield
