"""An ordinary DDP script, which knows nothing of nbkit: torchrun --nproc-per-node=2 examples/train.py"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.tensorboard import SummaryWriter


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--lr", type=float, default=0.05, help="the rate at the end of the warm-up")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    torch.manual_seed(dist.get_rank())

    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8))
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.003 + min(step / 1500, 1) ** 4)
    writer = SummaryWriter("runs/train") if dist.get_rank() == 0 else None

    for step in range(args.steps):
        x = torch.randn(512, 8, device=device)
        loss = nn.functional.cross_entropy(model(x), (x * x.roll(1, 1)).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        if writer:
            writer.add_scalar("loss", loss.item(), step)
            writer.add_scalar("lr", warm_up.get_last_lr()[0], step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
