"""All that this subpackage needs of torch's private parts."""

import numpy as np
import torch


def standard_gamma(concentration: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """Gamma noise of scale 1. torch's public sampler takes no generator."""
    if hasattr(torch, "_standard_gamma"):
        return torch._standard_gamma(concentration, generator=generator)
    seed = int(torch.randint(2**62, (), generator=generator, device=concentration.device))
    return torch.as_tensor(np.random.default_rng(seed).gamma(concentration.cpu().numpy())).to(concentration)
