"""All that this subpackage needs of torch's private parts."""

import numpy as np
import numpy.typing as npt
import torch

_WORDS = slice(3, 3 + 624)


def set_cpu_generator_words(words: npt.NDArray[np.uint32]) -> None:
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
