"""The files that weights travel in: safetensors, torch's own, and folders of either with an index."""

from nbkit.training.weights.files.reading import Source, Stored, open_weights
from nbkit.training.weights.files.writing import is_safetensors, write_state

__all__ = ["Source", "Stored", "is_safetensors", "open_weights", "write_state"]
