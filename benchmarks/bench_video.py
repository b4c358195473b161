"""save_video beside the usual recipe, on unlike kinds of footage.

The contenders take turns, and CPU time includes that of the ffmpeg that others start.
"""

import io
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile

import numpy as np
import torch

import nbkit
from benchmarks.footage import FEW_COLOURS, HELD_OUT, SIDE, TUNED_ON, natural
from benchmarks.report import report
from nbkit.media.gif import _changes

FPS = 16
TARGETS = {"mp4": 3, "gif": 20}
TURNS, TURNS_BUDGET_S = 3, 10


def usual_grid(videos):
    """The whole batch to uint8, then a full numpy grid. With no padding, imageio need not stretch it."""
    pixels = (videos.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 4, 1).numpy()
    grid = np.zeros((pixels.shape[1], 4 * SIDE, 4 * SIDE, 3), np.uint8)
    for index, clip in enumerate(pixels):
        y, x = index // 4 * SIDE, index % 4 * SIDE
        grid[:, y : y + SIDE, x : x + SIDE] = clip
    return grid


def recipe(videos, path):
    import imageio

    imageio.mimsave(
        path, usual_grid(videos), **({"fps": FPS} if path.endswith("mp4") else {"duration": 1000 / FPS})
    )


def with_mediapy(videos, path):
    import imageio_ffmpeg
    import mediapy

    mediapy.set_ffmpeg(imageio_ffmpeg.get_ffmpeg_exe())
    mediapy.write_video(path, usual_grid(videos), fps=FPS, codec="h264" if path.endswith("mp4") else "gif")


def with_nbkit(videos, path):
    nbkit.save_video(videos, path, fps=FPS, padding=0)


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def seconds_of(write, videos, path):
    start = cpu_seconds()
    write(videos, path)
    return cpu_seconds() - start


def psnr(path, truth):
    """In RGB. An exact copy counts as 100 dB."""
    error = nbkit.read_video(path).mul_(255).round_().sub_(truth).square_().mean().item()
    return min(10 * np.log10(255**2 / max(error, 1e-9)), 100)


def compare(name, videos, other, suffix, folder, *, has_targets=True):
    """Reports speed, size and PSNR against another writer, and returns the first."""
    paths = {write: f"{folder}/{write.__name__}.{suffix}" for write in (other, with_nbkit)}
    for write, path in paths.items():
        write(videos[:, :, :1], path)  # loads the libraries
    turns = []
    while len(turns) < TURNS and sum(theirs for _, theirs, _ in turns) < TURNS_BUDGET_S:
        turns.append([seconds_of(write, videos, paths[write]) for write in (with_nbkit, other, with_nbkit)])
    speed = statistics.median(2 * theirs / (before + after) for before, theirs, after in turns)
    truth = torch.from_numpy(usual_grid(videos)).permute(3, 0, 1, 2)
    sizes, ratios = zip(*((os.path.getsize(path), psnr(path, truth)) for path in paths.values()), strict=True)
    name, targets = (
        f"{suffix.upper()}, {name}:",
        (TARGETS[suffix], 1, 0 if suffix == "gif" else None) if has_targets else (None,) * 3,
    )
    report(f"{name} speed", speed, "{:.2f} s against {:.2f} s".format(*turns[-1]), at_least=targets[0])
    report(f"{name} size", sizes[1] / sizes[0], f"against {sizes[0]:,} bytes", at_most=targets[1])
    report(f"{name} PSNR gain, dB", ratios[1] - ratios[0], f"against {ratios[0]:.2f} dB", at_least=targets[2])
    return speed


def report_memory(folder, suffix):
    """In a process of its own, whose heap has no room left over from other work."""
    clips = torch.from_numpy(np.load(f"{folder}/clips.npy"))
    videos = clips.repeat(1, 1, 10, 1, 1).float().div_(255)
    with_nbkit(videos[:, :, :1], f"{folder}/long.{suffix}")
    with nbkit.monitor.track_memory(device="cpu") as used:
        with_nbkit(videos, f"{folder}/long.{suffix}")
    name = f"{suffix.upper()} extra memory at {videos.shape[2]} frames, MB"
    report(name, used.extra_bytes / 1e6, "", at_most=64)


def report_gif_floor(name, videos, folder):
    """For few colours: the time to read each float once, and to compress what changed with Pillow's LZW."""
    from PIL import Image

    def floor(videos, _):
        videos.sum()
        for patch in patches:
            patch.save(io.BytesIO(), "GIF", optimize=False, interlace=False)

    colours = usual_grid(videos) @ np.array([1, 1 << 8, 1 << 16])
    frames = np.searchsorted(np.unique(colours), colours).astype(np.uint8)
    changes = (_changes(frame, shown)[1] for shown, frame in itertools.pairwise(frames))
    patches = [Image.fromarray(each) for each in (frames[0], *changes)]
    least, ours, theirs = (
        min(seconds_of(write, videos, f"{folder}/floor.gif") for _ in range(3))
        for write in (floor, with_nbkit, recipe)
    )
    report(f"GIF, {name}: the floor's speed", theirs / least, f"{least:.2f} s")
    report(f"GIF, {name}: time against the floor", ours / least, f"{ours:.2f} s")


def main():
    os.environ["NBKIT_LIVE"] = "0"
    speeds = {suffix: {} for suffix in TARGETS}
    with tempfile.TemporaryDirectory() as folder:
        for kind in (*HELD_OUT, *TUNED_ON):
            name, clips = kind.__name__ + " (held out)" * (kind in HELD_OUT), kind()
            videos = torch.from_numpy(clips).float().div_(255)
            if kind in FEW_COLOURS:
                report_gif_floor(name, videos, folder)
            for suffix in TARGETS:
                has_targets = suffix == "mp4" or kind not in FEW_COLOURS
                speed = compare(name, videos, recipe, suffix, folder, has_targets=has_targets)
                speeds[suffix] |= {name: speed} if has_targets else {}
                if kind is natural:
                    compare(
                        f"{name}, against mediapy", videos, with_mediapy, suffix, folder, has_targets=False
                    )
                    np.save(f"{folder}/clips.npy", clips)
                    subprocess.run(
                        [sys.executable, "-m", "benchmarks.bench_video", folder, suffix], check=True
                    )
    for suffix, by_kind in speeds.items():
        worst = min(by_kind, key=by_kind.get)
        report(f"{suffix.upper()} speed on the worst kind", by_kind[worst], worst, at_least=TARGETS[suffix])


if __name__ == "__main__":
    report_memory(*sys.argv[1:]) if sys.argv[1:] else main()
