"""Memory in use: this process's figures, and a live dashboard of every rank's."""

# Pickles from version 0.1, in which this was a module, look for these here.
from nbkit.monitor.memory.usage import MemoryStats, memory_stats, track_memory

__all__ = ["MemoryStats", "memory_stats", "track_memory"]
