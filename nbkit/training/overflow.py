"""Finding values that a load would turn into infinities, since the model's dtype cannot hold them."""

import torch

_MASKED = -1e9


def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the target's range is narrower. bfloat16's counts as float32's, which it all but equals."""
    are_floats = source.is_floating_point and target.is_floating_point
    return are_floats and torch.finfo(target).max < torch.finfo(source).max / 2


def overflow(key: str, values: torch.Tensor, target: torch.Tensor) -> str | None:
    """Describe the problem, if some of these values for ``target`` are finite and beyond its dtype."""
    if not values.numel() or not may_overflow(values.dtype, target.dtype):
        return None
    values = values.float() if values.itemsize == 1 else values
    limits = torch.finfo(target.dtype)
    if all(abs(float(end)) <= limits.max for end in values.aminmax()):
        return None
    beyond = values[values.isfinite()].double()
    beyond = beyond[beyond.abs() / limits.max > 1 + limits.eps / 4]  # a little more is rounded down
    if not isinstance(target, torch.nn.Parameter):  # An attention mask means the same as -inf.
        beyond = beyond[beyond > _MASKED]
    if not beyond.numel():
        return None
    return (
        f"{key} has the value {float(beyond[beyond.abs().argmax()]):g}, but its {target.dtype} in the model "
        f"holds at most {limits.max:g}. Give it a dtype with more range"
    )
