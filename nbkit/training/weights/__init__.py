"""A model's weights as whole tensors: in a state dict, into a model, and out to a file."""

from nbkit.training.weights.loading import load_weights
from nbkit.training.weights.saving import save_weights
from nbkit.training.weights.state_dicts import full_state_dict, rename_keys

__all__ = ["full_state_dict", "load_weights", "rename_keys", "save_weights"]
