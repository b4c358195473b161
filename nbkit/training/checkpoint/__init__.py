"""Saving, finding, loading and exporting checkpoints. ``folder`` describes the format."""

from nbkit.training.checkpoint.latest import latest_checkpoint
from nbkit.training.checkpoint.load import export_checkpoint, load_checkpoint
from nbkit.training.checkpoint.save import save_checkpoint

__all__ = ["export_checkpoint", "latest_checkpoint", "load_checkpoint", "save_checkpoint"]
