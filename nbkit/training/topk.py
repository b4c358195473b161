"""Classification accuracy."""

from collections.abc import Sequence

import torch


def accuracy(
    logits: torch.Tensor, targets: torch.Tensor, topk: int | Sequence[int] = (1,)
) -> list[torch.Tensor]:
    """Work out the percentage of samples whose class is among the k largest logits.

    A sample with a NaN logit never scores, and ties go to the lower class, as in ``argmax``. Checking that
    the targets are classes waits for the GPU once.

    Args:
        logits: The scores, with the classes in the last dimension.
        targets: Each sample's class, as an integer.
        topk: One value of k, or several.

    Returns:
        For each k, the percentage as a 0-d tensor.

    Raises:
        ValueError: The shapes do not fit, the batch is empty, or a target is not a class.
        TypeError: The targets are not integers.

    Examples:
        >>> accuracy(torch.tensor([[0.9, 0.1, 0.0], [0.5, 0.3, 0.2]]), torch.tensor([0, 1]), topk=(1, 2))
        [tensor(50.), tensor(100.)]
    """
    ks = [topk] if isinstance(topk, int) else list(topk)
    if not ks or not all(isinstance(k, int) and k >= 1 for k in ks):
        raise ValueError(f"topk={topk!r} must hold whole numbers, each 1 or more.")
    if logits.ndim == 0 or logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)}, so targets must have shape {tuple(logits.shape[:-1])}, "
            f"not {tuple(targets.shape)}. Classes go in the last dimension of logits."
        )
    if targets.is_floating_point():
        raise TypeError(
            f"targets must be class numbers, not {targets.dtype}. For soft labels, pass their argmax."
        )
    if targets.numel() == 0:
        raise ValueError(f"An empty batch, of shape {tuple(logits.shape)}, has no accuracy.")
    classes = logits.shape[-1]
    index = targets.long().unsqueeze(-1)
    lowest, highest = torch.stack(index.aminmax()).tolist()
    if lowest < 0 or highest >= classes:
        raise ValueError(
            f"Target {lowest if lowest < 0 else highest} is not one of the {classes} classes. "
            "To ignore some samples, index both tensors with a mask first."
        )
    logits = logits.detach()
    own = logits.gather(-1, index)
    earlier = torch.arange(classes, device=logits.device) < index
    ahead = ((logits > own) | ((logits == own) & earlier)).sum(-1)
    valid = ~logits.isnan().any(-1)
    return [(((ahead < k) & valid).sum().double() * 100 / targets.numel()).float() for k in ks]
