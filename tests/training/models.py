"""A small model with the awkward parts: tied weights, a buffer, and sizes that split unevenly."""

import torch
import torch.nn.functional as F
from torch import nn

import nbkit


class Block(nn.Module):
    def __init__(self, width=6, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 9)
        self.down = nn.Linear(9, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    def __init__(self, width=6, dropout=0.0, depth=3):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("scale", torch.rand(width) + 0.5)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale.to(x.dtype)) * self.gain


def seeded_net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def loss_at(model, step):
    """This rank's loss on its share of a global batch that depends only on the step."""
    batch = torch.randint(11, (2, 12), generator=torch.Generator().manual_seed(step))
    tokens, targets = batch[:, nbkit.get_rank() :: nbkit.get_world_size()].to(next(model.buffers()).device)
    return F.cross_entropy(model(tokens), targets)


def train(model, steps, optimizer=None, start=0):
    """Train, and return the loss on the global batch at each step."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    losses = []
    for step in range(start, start + steps):
        optimizer.zero_grad()
        loss = loss_at(model, step)
        loss.backward()
        optimizer.step()
        losses.append(nbkit.all_reduce_mean(loss).item())
    return losses
