"""Helpers that work alike on an nbkit rank, under a launcher and in a single process."""

from nbkit.distributed.collectives import all_gather, all_reduce_mean, barrier
from nbkit.distributed.error_file import record_errors
from nbkit.distributed.identity import get_device, get_local_rank, get_rank, get_world_size, is_initialized
from nbkit.distributed.loader import data_loader
from nbkit.distributed.logs import log_to_files
from nbkit.distributed.losses import average_losses, reduce_losses
from nbkit.distributed.once import is_main_process, rank_zero_only, rank_zero_print, save_on_master
from nbkit.distributed.startup import init_distributed
from nbkit.distributed.watchdog import Watchdog

__all__ = [
    "Watchdog",
    "all_gather",
    "all_reduce_mean",
    "average_losses",
    "barrier",
    "data_loader",
    "get_device",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_initialized",
    "is_main_process",
    "log_to_files",
    "rank_zero_only",
    "rank_zero_print",
    "record_errors",
    "reduce_losses",
    "save_on_master",
]
