import math
from functools import partial

import pytest
import torch

from nbkit.tensors import sample_binary, sample_gaussian, sample_gumbel, sample_topk

N = 40_000
LOGITS = torch.tensor([1.0, 0.0, -1.0, 0.5])
SAMPLERS = [sample_gumbel, partial(sample_topk, k=2), sample_binary, sample_gaussian]


def seeded():
    return torch.Generator().manual_seed(0)


def assert_frequencies(samples, probabilities):
    error = (probabilities * (1 - probabilities) / N).sqrt()
    assert ((samples.float().mean(0) - probabilities).abs() < 4 * error).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0.3, 3.0])
def test_frequencies(dtype, temperature):
    logits = LOGITS.to(dtype).expand(N, 4)
    assert_frequencies(sample_gumbel(logits, temperature=temperature, generator=seeded()), LOGITS.softmax(0))
    assert_frequencies(sample_binary(logits, temperature=temperature, generator=seeded()), LOGITS.sigmoid())


def test_topk_noise_has_the_sum_of_gamma_distribution():
    # With k=1 the noise is the largest of 10 exponentials, whose density and distribution are known.
    x = torch.linspace(0, 30, 30_001, dtype=torch.float64)
    density = 10 * (1 - (-x).exp()) ** 9 * (-x).exp()
    first_wins = torch.trapezoid(density * (1 - (-x - 1).exp()) ** 10, x).float()
    samples = sample_topk(torch.tensor([1.0, 0.0]).expand(N, 2), 1, generator=seeded())
    assert_frequencies(samples[:, 0], first_wins)


def test_gaussian_moments():
    samples = sample_gaussian(torch.tensor([3.0, 1.0]).expand(N, 2), generator=seeded())
    assert samples.mean().item() == pytest.approx(3, abs=0.025)
    assert samples.var().item() == pytest.approx(math.log(1 + math.e), rel=0.03)


@pytest.mark.parametrize("sample", SAMPLERS)
@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4)])
def test_any_batch_shape_with_a_generator_and_a_gradient(sample, shape):
    logits = torch.zeros(shape, requires_grad=True)
    state = torch.get_rng_state()
    first, second = (sample(logits, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert first.shape[:-1] == shape[:-1]
    first[..., 0].sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad.any() or 0 in shape


def test_hard_and_soft_parts_agree():
    logits = torch.randn(50, 6, generator=seeded(), requires_grad=True)
    weights = torch.arange(6.0)
    for sample, harden in [
        (sample_gumbel, lambda soft: soft == soft.amax(-1, True)),
        (partial(sample_topk, k=2), lambda soft: soft >= soft.topk(2).values[:, 1:]),
        (sample_binary, lambda soft: soft > 0.5),
    ]:
        hard, soft = (sample(logits, temperature=0.5, hard=h, generator=seeded()) for h in (True, False))
        assert torch.equal(hard, harden(soft).float())
        assert torch.equal(*(torch.autograd.grad((y * weights).sum(), logits)[0] for y in (hard, soft)))


def test_topk_soft_part_is_centred_and_normalised():
    soft = sample_topk(torch.tensor([1.0, 2.0, 3.0]), 1, noise=False, hard=False)
    torch.testing.assert_close(soft, torch.tensor([-1.0, 0.0, 1.0]) / math.sqrt(2))


def test_topk_on_ties_and_masks():
    logits = torch.tensor([[0.1] * 5, [0, -math.inf, 1, 1, 1]], requires_grad=True)
    sample = sample_topk(logits, 2, noise=False)
    (sample * torch.arange(5)).sum().backward()
    assert sample.sum(-1).tolist() == [2, 2]
    assert sample[1, :2].tolist() == [0, 0]
    assert logits.grad.abs().max() < 10


def test_refusals():
    with pytest.raises(ValueError, match="k=5"):
        sample_topk(LOGITS, 5)
    with pytest.raises(ValueError, match="temperature=0"):
        sample_gumbel(LOGITS, temperature=0)
    with pytest.raises(ValueError, match=r"\(3,\) must be even"):
        sample_gaussian(torch.zeros(3))
    with pytest.raises(TypeError, match="int64"):
        sample_binary(torch.arange(3))
