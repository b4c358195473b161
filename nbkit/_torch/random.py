"""torch's random numbers, where the public calls fall short."""

import warnings
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from nbkit._torch.internals import needs

_GAMMA = needs("torch", "_standard_gamma", lost="gamma and beta noise come from numpy, and differ for a seed")
_WORDS = slice(3, 3 + 624)


def set_cpu_generator_words(words: npt.NDArray[np.unsignedinteger[Any]]) -> None:
    """Replace the whole Mersenne Twister state of torch's CPU generator, which was just seeded."""
    state = torch.get_rng_state()
    fields = state.numpy()[: len(state) // 8 * 8].view(np.uint64)
    # A freshly seeded twister's first word is its seed. Otherwise the layout is not the one known here.
    if len(fields) >= _WORDS.stop and fields[_WORDS.start] == torch.initial_seed() % 2**32:
        fields[_WORDS] = words
        torch.set_rng_state(state)
    else:
        warnings.warn(
            f"torch {torch.__version__} keeps its generator's state in another layout, so it is seeded with "
            "32 bits only, and two streams coincide with a chance of one in 2**32.",
            RuntimeWarning,
            stacklevel=3,
        )
        torch.default_generator.manual_seed(int(words[0]))


def standard_gamma(concentration: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """Gamma noise of scale 1. torch's public sampler takes no generator."""
    if _GAMMA.check():
        return torch._standard_gamma(concentration, generator=generator)
    seed = int(torch.randint(2**62, (), generator=generator, device=concentration.device))
    return torch.as_tensor(np.random.default_rng(seed).gamma(concentration.cpu().numpy())).to(concentration)
