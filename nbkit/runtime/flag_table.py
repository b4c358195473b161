"""Reading torch's process-wide flags, and setting them again on a restored rank."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbkit.runtime.config import ValueTable


def flags() -> ValueTable:
    """List the flags that affect speed and repeatability. Each rank reports its own.

    Returns:
        A table that displays itself. Its ``values`` has the flags as a dict.

    Examples:
        >>> flags().values["deterministic algorithms"]
        False
    """
    backends = torch.backends
    cudnn: Any = backends.cudnn
    # TF32 is read through fp32_precision, since torch's two older getters raise when the settings disagree.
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
    return ValueTable("flag", values)


def adopt_flags(theirs: dict[str, Any]) -> None:
    """Set this process's flags to an earlier ``flags().values``, as far as they can still be changed."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn

    def deterministic(_: bool) -> None:
        warn_only = theirs["deterministic warn only"]
        torch.use_deterministic_algorithms(theirs["deterministic algorithms"], warn_only=warn_only)

    setters: dict[str, Callable[[Any], object]] = {
        "deterministic algorithms": deterministic,
        "cuDNN enabled": partial(setattr, cudnn, "enabled"),
        "cuDNN deterministic": partial(setattr, cudnn, "deterministic"),
        "cuDNN benchmark": partial(setattr, cudnn, "benchmark"),
        "TF32 matmul": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
        "TF32 convolution": partial(setattr, cudnn, "allow_tf32"),
        "fp16 reduced-precision sums": partial(
            setattr, cuda.matmul, "allow_fp16_reduced_precision_reduction"
        ),
        "bf16 reduced-precision sums": partial(
            setattr, cuda.matmul, "allow_bf16_reduced_precision_reduction"
        ),
        "flash attention": cuda.enable_flash_sdp,
        "memory-efficient attention": cuda.enable_mem_efficient_sdp,
        "cuDNN attention": cuda.enable_cudnn_sdp,
        "anomaly detection": torch.set_anomaly_enabled,
        "default dtype": lambda name: torch.set_default_dtype(getattr(torch, name)),
        "CPU threads": torch.set_num_threads,
        "CUBLAS_WORKSPACE_CONFIG": lambda text: text and os.environ.update(CUBLAS_WORKSPACE_CONFIG=text),
    }
    ours = flags().values
    for name, setter in setters.items():
        if ours[name] != theirs[name]:
            setter(theirs[name])
