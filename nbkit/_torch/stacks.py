"""The file and function names by which torch's own code is recognised in a stack."""

import os

import torch

from nbkit._torch.internals import needs

needs(
    "torch.nn",
    "Module._call_impl",
    lost="an error inside a forward pass that made no collective does not reset the model",
)

PASS_FUNCTIONS = ("backward", "_call_impl")
"""A stack with one of these is inside a forward or backward pass."""

TORCH = os.path.dirname(torch.__file__) + os.sep
DELICATE = tuple(TORCH + folder for folder in ("optim", "distributed/fsdp", "distributed/optim"))
"""Folders whose code must not be interrupted, or a step or a change of FSDP's state would be half done."""
