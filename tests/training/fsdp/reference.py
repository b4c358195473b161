"""Training one model on sharded ranks and in one plain process, to compare the two."""

import torch

import nbkit
from nbkit.training import full_state_dict


def seeded(make):
    torch.manual_seed(0)
    return make()


def batch(rank, step=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def square(model, rank, step):
    return model(batch(rank, step)).square().mean()


def fit(model, loss, ranks, steps, optimizer=None):
    """Momentum and decay move a weight whose gradient is zero, but not one whose gradient is None."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    for step in steps:
        optimizer.zero_grad()
        (sum(loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return optimizer


def trained_on_ranks(make, loss, steps, train, options):
    model = nbkit.wrap_fsdp(seeded(make), **options)
    train(model, loss, [nbkit.get_rank()], range(steps))
    return full_state_dict(model)


def assert_trains_as_one_process(group, make, loss=square, *, steps=4, train=fit, atol=1e-5, **options):
    results = group.run(trained_on_ranks, make, loss, steps, train, options)
    model = seeded(make)
    train(model, loss, range(len(results)), range(steps))
    for state in results:
        torch.testing.assert_close(state, dict(model.state_dict()), atol=atol, rtol=0)
