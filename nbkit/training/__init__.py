"""Sharding, weight averages, checkpoints, parameter groups, schedules and accuracy."""

from nbkit.parallel import unwrap
from nbkit.training.checkpoint import export_checkpoint, latest_checkpoint, load_checkpoint, save_checkpoint
from nbkit.training.ema import EMA
from nbkit.training.fsdp import wrap_fsdp
from nbkit.training.gradients import grad_norm
from nbkit.training.learning_rate import set_lr
from nbkit.training.parameters import add_weight_decay, count_parameters, parameters_to_buffers, requires_grad
from nbkit.training.schedules import CosineWarmup
from nbkit.training.topk import accuracy
from nbkit.training.weights import full_state_dict, load_weights, rename_keys, save_weights

__all__ = [
    "EMA",
    "CosineWarmup",
    "accuracy",
    "add_weight_decay",
    "count_parameters",
    "export_checkpoint",
    "full_state_dict",
    "grad_norm",
    "latest_checkpoint",
    "load_checkpoint",
    "load_weights",
    "parameters_to_buffers",
    "rename_keys",
    "requires_grad",
    "save_checkpoint",
    "save_weights",
    "set_lr",
    "unwrap",
    "wrap_fsdp",
]
