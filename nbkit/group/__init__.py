"""Owning a group of ranks from a notebook or script."""

from nbkit.group.group import Group
from nbkit.group.lifecycle import launch, start

__all__ = ["Group", "launch", "start"]
