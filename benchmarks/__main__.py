"""``python -m benchmarks [NAME ...]`` runs every ``bench_NAME.py``, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

known = [path.stem.removeprefix("bench_") for path in sorted(Path(__file__).parent.glob("bench_*.py"))]
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"There is no benchmark called {min(unknown)!r}. Choose from: {', '.join(known)}.")
failed = False
for name in sys.argv[1:] or known:
    print(f"\n== {name}", flush=True)
    failed |= subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"]).returncode != 0
sys.exit(failed)
