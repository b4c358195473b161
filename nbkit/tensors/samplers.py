"""Random samples that gradients flow through."""

import math

import torch
import torch.nn.functional as F

from nbkit._torch.random import standard_gamma

_GAMMA_TERMS = 10


def _widened(logits: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """Check the arguments, and cast to at least float32, since 16-bit noise would bias the frequencies."""
    if not logits.is_floating_point():
        raise TypeError(
            f"Sampling needs a floating-point tensor, not {logits.dtype}. Convert it with .float()."
        )
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature={temperature!r} must be positive and finite.")
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _uniform(like: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    noise = torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device)
    return noise.clamp_(min=torch.finfo(like.dtype).tiny)


def _straight_through(hard: torch.Tensor, soft: torch.Tensor) -> torch.Tensor:
    # With these parentheses the values are exactly 0 and 1, and the gradient is that of soft.
    return hard + (soft - soft.detach())


def sample_gumbel(
    logits: torch.Tensor,
    *,
    temperature: float = 1.0,
    hard: bool = True,
    dim: int = -1,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Draw a one-hot sample of ``softmax(logits)``, in a way that has a gradient.

    Args:
        logits: The scores.
        temperature: The temperature of the Gumbel-softmax sample, whose gradient the result has.
        hard: If False, return that soft sample itself.
        dim: The dimension to choose along.
        generator: The source of the noise. By default it is torch's global generator.

    Returns:
        The sample, shaped like ``logits``.

    Examples:
        >>> sample_gumbel(torch.tensor([0.0, 50.0, 0.0]))
        tensor([0., 1., 0.])
    """
    scores = _widened(logits, temperature)
    scores = scores - (-_uniform(scores, generator).log()).log()
    soft = (scores / temperature).softmax(dim)
    if hard:
        soft = _straight_through(torch.zeros_like(soft).scatter_(dim, scores.argmax(dim, True), 1.0), soft)
    return soft.to(logits.dtype)


def sample_topk(
    logits: torch.Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    noise: bool = True,
    hard: bool = True,
    dim: int = -1,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Choose exactly ``k`` entries: the largest logits after sum-of-gamma noise times ``temperature``.

    Args:
        logits: The scores. One of -inf is masked, and takes no part in the gradient.
        k: How many to choose along ``dim``.
        temperature: The scale of the noise.
        noise: Whether to add the noise of implicit MLE, of which ``k`` draws add up to about one Gumbel draw.
        hard: False returns the centred and scaled logits in place of the ones and zeros.
        dim: The dimension to choose along.
        generator: The source of the noise. By default it is torch's global generator.

    Returns:
        Ones and zeros, shaped like ``logits``. Their gradient is that of the noisy logits, centred and scaled
        to length 1.

    Raises:
        ValueError: ``k`` is not between 1 and the number of logits.

    Examples:
        >>> sample_topk(torch.tensor([3.0, 1.0, 2.0, 0.0]), 2, noise=False)
        tensor([1., 0., 1., 0.])
    """
    scores = _widened(logits, temperature)
    if not isinstance(k, int) or not 1 <= k <= logits.size(dim):
        raise ValueError(
            f"k={k!r} must be a whole number from 1 to {logits.size(dim)}, the number of logits."
        )
    if noise:
        concentration = torch.full_like(scores, 1 / k)
        total = sum(standard_gamma(concentration, generator) / term for term in range(1, _GAMMA_TERMS + 1))
        scores = scores + temperature * (total - math.log(_GAMMA_TERMS) / k)
    # Masked logits, at -inf, take no part in the mean or the length.
    live = scores != -math.inf
    # Subtracting the maximum first makes a constant row exactly zero. Its mean could be off by rounding.
    shifted = (scores - scores.detach().amax(dim, True)).where(live, 0)
    centred = (shifted - shifted.sum(dim, True) / live.sum(dim, True).clamp(min=1)).where(live, 0)
    squares = centred.square().sum(dim, True)
    soft = centred / squares.where(squares > 0, 1).sqrt()
    if hard:
        soft = _straight_through(torch.zeros_like(soft).scatter_(dim, scores.topk(k, dim).indices, 1.0), soft)
    return soft.to(logits.dtype)


def sample_binary(
    logits: torch.Tensor,
    *,
    temperature: float = 1.0,
    hard: bool = True,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Draw zeros and ones with probability ``sigmoid(logits)``, in a way that has a gradient.

    Args:
        logits: The log-odds of a one.
        temperature: The temperature of the relaxed Bernoulli sample, whose gradient the result has.
        hard: If False, return that relaxed sample itself.
        generator: The source of the noise. By default it is torch's global generator.

    Returns:
        The sample, shaped like ``logits``.

    Examples:
        >>> sample_binary(torch.tensor([-100.0, 100.0]))
        tensor([0., 1.])
    """
    scores = _widened(logits, temperature)
    scores = scores + _uniform(scores, generator).logit()
    soft = (scores / temperature).sigmoid()
    return (_straight_through((scores > 0).to(soft.dtype), soft) if hard else soft).to(logits.dtype)


def sample_gaussian(
    parameters: torch.Tensor, *, dim: int = -1, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Draw a normal sample that has a gradient, by reparameterisation.

    Args:
        parameters: The means, followed along ``dim`` by the variances before softplus.
        dim: The dimension that holds those two halves.
        generator: The source of the noise. By default it is torch's global generator.

    Returns:
        The sample, which is half as long in ``dim``.

    Raises:
        ValueError: The length of ``dim`` is odd.

    Examples:
        >>> sample_gaussian(torch.tensor([5.0, 7.0, -99.0, -99.0]))
        tensor([5., 7.])
    """
    if parameters.size(dim) % 2:
        raise ValueError(
            f"Dimension {dim} of shape {tuple(parameters.shape)} must be even: means, then variances."
        )
    mean, raw = _widened(parameters).tensor_split(2, dim)
    # The square root has no gradient at zero.
    deviation = F.softplus(raw).clamp(min=torch.finfo(raw.dtype).tiny).sqrt()
    noise = torch.randn(mean.shape, generator=generator, dtype=mean.dtype, device=mean.device)
    return (mean + deviation * noise).to(parameters.dtype)
