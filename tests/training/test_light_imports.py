import subprocess
import sys


def test_the_helpers_import_nothing_heavy():
    heavy = [
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.distributed.checkpoint",
        "torch._dynamo",
    ]
    heavy += ["rich", "fsspec", "omegaconf", "pynvml", "IPython"]
    code = (
        "import sys, torch\nbefore = set(sys.modules)\nimport nbkit.training, nbkit.runtime\n"
        f"print([name for name in {heavy} if name in sys.modules.keys() - before])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
