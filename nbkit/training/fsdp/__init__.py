"""``wrap_fsdp``, and what makes FSDP2 train ordinary models as one process would."""

from nbkit.training.fsdp.wrap import wrap_fsdp

__all__ = ["wrap_fsdp"]
