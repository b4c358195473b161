"""Seeing a run: live metrics, memory, timings and summaries."""

from nbkit import _migration
from nbkit.monitor.memory.holders import memory_holders
from nbkit.monitor.memory.usage import memory_stats, track_memory
from nbkit.monitor.memory.watch import watch_memory
from nbkit.monitor.metrics.history import MetricHistory
from nbkit.monitor.metrics.logger import MetricLogger
from nbkit.monitor.metrics.meter import SmoothedValue
from nbkit.monitor.models.description import describe
from nbkit.monitor.models.summary import Summary, summarize
from nbkit.monitor.models.watching.watch import watch_layers
from nbkit.monitor.timing.profiling.profile import Profile, profile
from nbkit.monitor.timing.stragglers import StragglerDetector, StragglerError, Streak
from nbkit.monitor.timing.timers import StepTimer, profile_range, timer

__all__ = [
    "MetricHistory",
    "MetricLogger",
    "Profile",
    "SmoothedValue",
    "StepTimer",
    "StragglerDetector",
    "StragglerError",
    "Streak",
    "Summary",
    "describe",
    "memory_holders",
    "memory_stats",
    "profile",
    "profile_range",
    "summarize",
    "timer",
    "track_memory",
    "watch_layers",
    "watch_memory",
]

_migration.register_old_names(MetricHistory, MetricLogger, SmoothedValue)
