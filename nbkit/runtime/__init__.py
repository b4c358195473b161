"""Seeds, determinism, compilation, CPU affinity and configuration."""

from nbkit.runtime.seeds import portable_randn, seed_everything
from nbkit.runtime.switches import determinism_settings, set_determinism, set_fast_defaults, tf32

__all__ = [
    "determinism_settings",
    "portable_randn",
    "seed_everything",
    "set_determinism",
    "set_fast_defaults",
    "tf32",
]
