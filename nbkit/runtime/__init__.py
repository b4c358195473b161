"""Seeds, determinism, compilation, CPU affinity and configuration."""

from nbkit.runtime.affinity import set_numa_affinity
from nbkit.runtime.compiling import compile_model, compile_options
from nbkit.runtime.config import show_config, show_environment
from nbkit.runtime.determinism_check import check_determinism
from nbkit.runtime.flag_table import flags
from nbkit.runtime.replicas import check_replicas
from nbkit.runtime.resolvers import register_resolvers
from nbkit.runtime.seeds import portable_randn, seed_everything
from nbkit.runtime.switches import determinism_settings, set_determinism, set_fast_defaults, tf32
from nbkit.runtime.versions import require_version

__all__ = [
    "check_determinism",
    "check_replicas",
    "compile_model",
    "compile_options",
    "determinism_settings",
    "flags",
    "portable_randn",
    "register_resolvers",
    "require_version",
    "seed_everything",
    "set_determinism",
    "set_fast_defaults",
    "set_numa_affinity",
    "show_config",
    "show_environment",
    "tf32",
]
