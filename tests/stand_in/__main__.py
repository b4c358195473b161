"""`python -m tests.stand_in ARGUMENTS` is `python ARGUMENTS`, on the stand-in unless there is a real GPU."""

import os
import sys

import torch

from tests import stand_in

if not torch.cuda.is_available():
    if not (obstacle := stand_in.obstacle()):
        sys.exit(stand_in.run(sys.argv[1:]))
    print(
        f"There is no GPU, and the stand-in cannot take its place: {obstacle}.", file=sys.stderr, flush=True
    )
    if os.environ.get("CI"):
        sys.exit(1)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
