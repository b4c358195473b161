"""Seeing a run: live metrics, memory, timings and summaries."""

from nbkit.monitor.history import MetricHistory
from nbkit.monitor.logger import MetricLogger
from nbkit.monitor.memory import memory_stats, track_memory
from nbkit.monitor.meter import SmoothedValue

__all__ = ["MetricHistory", "MetricLogger", "SmoothedValue", "memory_stats", "track_memory"]
