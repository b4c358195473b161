"""The switches in force in this process."""

import os
from typing import Any

import torch

from nbkit.runtime.config import Listing


def flags() -> Listing:
    """A table of the flags that affect speed and repeatability, with the same in ``.values``.

    Each rank reports its own: under ``%%ranks`` they are shown once if alike, and by rank if not.

    >>> flags().values["deterministic algorithms"]
    False
    """
    backends = torch.backends
    cudnn: Any = backends.cudnn
    # Only the newest of torch's three TF32 getters never raises.
    values = {
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "deterministic warn only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cuDNN enabled": cudnn.enabled,
        "cuDNN deterministic": cudnn.deterministic,
        "cuDNN benchmark": cudnn.benchmark,
        "TF32 matmul": backends.cuda.matmul.fp32_precision == "tf32",
        "TF32 convolution": cudnn.conv.fp32_precision == "tf32",
        "TF32 RNN": cudnn.rnn.fp32_precision == "tf32",
        "fp16 reduced-precision sums": backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16 reduced-precision sums": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "flash attention": backends.cuda.flash_sdp_enabled(),
        "memory-efficient attention": backends.cuda.mem_efficient_sdp_enabled(),
        "cuDNN attention": backends.cuda.cudnn_sdp_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "CPU threads": torch.get_num_threads(),
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
    }
    return Listing("flag", values)
