"""Plugs the stand-in into any process that imports torch, and so into every rank and kernel."""

import ctypes
import importlib.util
import os
import sys


class Plug:
    """An import hook that finds nothing, but acts at two moments of torch's import."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":  # torch asks only once whether there is a CUDA
            ctypes.CDLL(importlib.util.find_spec("stand_in_device").origin, os.RTLD_LAZY)
        elif name == "torch.cuda":
            import stand_in_bindings

            stand_in_bindings.add_cuda()
        elif name == "torch.distributed.distributed_c10d":
            import stand_in_bindings

            stand_in_bindings.add_nccl()


sys.meta_path.insert(0, Plug())
