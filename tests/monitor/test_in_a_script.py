import subprocess
import sys

SCRIPT = """
import time, torch, torch.distributed as dist, nbkit

dist.init_process_group("gloo")
rank = dist.get_rank()
layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Threshold(9.0, [0.0, float("nan")][rank]))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with nbkit.monitor.watch_layers(model), nbkit.monitor.profile():
    for _ in range(3):
        time.sleep(0.5 * rank)
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
hoard = torch.zeros(2**20)
if rank == 1:
    print(nbkit.monitor.memory_holders(), flush=True)
dist.destroy_process_group()
"""


def test_under_torchrun_each_answer_is_printed_once_for_all_ranks(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run([*command, "--nproc-per-node=2", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for finding in (
        "for rank 1, which spends it in Python code (train.py, line 11).",
        "The first NaN arose on rank 1 at step 0, in the forward pass of layer 1 (Threshold).",
        "The largest holder is `hoard`: 4.0 MiB",
    ):
        assert result.stdout.count(finding) == 1, result.stdout
