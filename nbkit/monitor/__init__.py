"""Seeing a run: live metrics, memory, timings and summaries."""

from nbkit.monitor.description import describe
from nbkit.monitor.history import MetricHistory
from nbkit.monitor.logger import MetricLogger
from nbkit.monitor.memory import memory_stats, track_memory
from nbkit.monitor.meter import SmoothedValue
from nbkit.monitor.stragglers import StragglerDetector, StragglerError, Streak
from nbkit.monitor.summary import Summary, summarize
from nbkit.monitor.timers import StepTimer, profile_range, timer
from nbkit.monitor.watch import watch_memory

__all__ = [
    "MetricHistory",
    "MetricLogger",
    "SmoothedValue",
    "StepTimer",
    "StragglerDetector",
    "StragglerError",
    "Streak",
    "Summary",
    "describe",
    "memory_stats",
    "profile_range",
    "summarize",
    "timer",
    "track_memory",
    "watch_memory",
]
