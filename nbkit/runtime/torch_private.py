"""All that this subpackage needs of torch's private parts."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

WRAPPED_MODULE_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")

_WORDS = slice(3, 3 + 624)
_COMPILER_CONFIGS = {
    "dynamo": "torch._dynamo.config",
    "inductor": "torch._inductor.config",
    "shapes": "torch.fx.experimental._config",
}


def set_cpu_generator_words(words: npt.NDArray[np.unsignedinteger[Any]]) -> None:
    """Replace the whole Mersenne Twister state of torch's CPU generator, which was just seeded."""
    state = torch.get_rng_state()
    fields = state.numpy()[: len(state) // 8 * 8].view(np.uint64)
    # A freshly seeded twister's first word is its seed. Otherwise the layout is not the one known here.
    if len(fields) >= _WORDS.stop and fields[_WORDS.start] == torch.initial_seed() % 2**32:
        fields[_WORDS] = words
        torch.set_rng_state(state)
    else:
        # Two streams now coincide with a chance of one in 2**32.
        torch.default_generator.manual_seed(int(words[0]))


def compiler_patch(area: Literal["dynamo", "inductor", "shapes"], settings: dict[str, Any]) -> Any:
    """A context manager that changes some of the compiler's settings, which have no public names."""
    config = import_module(_COMPILER_CONFIGS[area])
    if unknown := [name for name in settings if not hasattr(config, name)]:
        raise ValueError(f"torch {torch.__version__} has no {area} setting {unknown[0]!r}. Leave it out.")
    return config.patch(settings)


def watching_operations(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context manager in which each tensor operation, forward or backward, is run by ``call``."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise RuntimeError(f"Operations cannot be watched on torch {torch.__version__}.") from error

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]
