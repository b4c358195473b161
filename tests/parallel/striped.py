"""A made-up way of spreading a model, which averages the gradients of one layer after another."""

import torch.distributed as dist
from torch import nn

from tests.parallel import runs


class Striped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.group = inner, dist.group.WORLD
        self.pending = []

    def forward(self, x):
        assert not self.pending, "the last pass was never finished"
        self.pending += self.inner.parameters()
        return self.inner(x)

    def finish(self):
        while self.pending:
            dist.all_reduce(self.pending.pop().grad.div_(self.group.size()), group=self.group)


class Run(runs.DataParallel):
    wrapper = Striped

    def spread(self, model):
        return self.wrapper(model)

    def backward(self, x, y):
        super().backward(x, y)
        self.model.finish()
