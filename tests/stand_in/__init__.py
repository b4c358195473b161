"""A stand-in for four CUDA cards, NCCL and NVML, so that nbkit's GPU code runs where there is no GPU.

It gives a CPU build of torch a real `cuda` device type, whose memory is the host's and whose kernels are the
CPU's. `src` has that device, and `site` plugs it into each process.
docs/internals/testing.md says what it can show.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
IS_ACTIVE = "STAND_IN_CARDS" in os.environ


def obstacle():
    """Why the stand-in cannot be used here, or None."""
    if sys.platform != "linux":
        return "it needs Linux"
    if torch.backends.cuda.is_built():
        return f"it needs a CPU build of torch, and this is {torch.__version__}"
    return None if shutil.which("g++") else "it needs g++"


def build():
    """The folder of the compiled libraries. They are made once for each torch and state of the sources."""
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "src").iterdir()))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:12]
    built = Path(sys.prefix, "stand-in", key)
    if not built.exists():
        shutil.rmtree(built.parent, ignore_errors=True)
        (draft := built.with_name("draft")).mkdir(parents=True)
        compile_libraries(draft)
        draft.rename(built)
    return built


def compile_libraries(folder):
    from torch.utils.cpp_extension import include_paths, library_paths

    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-w"]
    subprocess.run([*compiler, HERE / "src/nvml.cpp", "-o", folder / "libnvidia-ml.so.1"], check=True)
    options = [f"-I{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    options += [flag for path in library_paths() for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
    options += ["-fvisibility=hidden", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(
        [*compiler, HERE / "src/module.cpp", "-o", folder / "stand_in_device.so", *options], check=True
    )


def run(arguments):
    """Run Python on four new cards, which all of its children share, and return its exit status."""
    built = build()

    def before(name, *paths):
        return {name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))}

    with tempfile.NamedTemporaryFile(prefix="stand-in-cards-") as cards:
        variables = os.environ | before("PYTHONPATH", HERE / "site", built) | before("LD_LIBRARY_PATH", built)
        return subprocess.call([sys.executable, *arguments], env=variables | {"STAND_IN_CARDS": cards.name})


def host_waits():
    """How often this process has waited for the device so far."""
    import stand_in_device

    return stand_in_device.host_waits()
