import torch


def waves(frames=8, height=32, width=48):
    """A smooth, colourful, moving clip in 0..1: c t h w."""
    t, y, x = torch.meshgrid(*map(torch.arange, (frames, height, width)), indexing="ij")
    return torch.stack([(x / 19 + t / 3).sin(), (y / 17 - t / 5).cos(), ((x + y) / 23).sin()]) * 0.45 + 0.5


def error(first, second):
    """The mean difference in levels of 255."""
    assert first.shape == second.shape
    return (first - second).abs().mean().item() * 255
