"""Helpers that work alike on an nbkit rank, under a launcher and in a single process."""

from nbkit.distributed.identity import get_device, get_local_rank, get_rank, get_world_size, is_initialized

__all__ = ["get_device", "get_local_rank", "get_rank", "get_world_size", "is_initialized"]
