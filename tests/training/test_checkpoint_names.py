import pytest
import torch

from nbkit import save_checkpoint, storage
from nbkit.training import latest_checkpoint
from nbkit.training.checkpoint import folder


@pytest.mark.parametrize("word", ["step-", ""])
def test_keep_spares_other_runs_in_the_same_folder(tmp_path, word):
    for seed in (0, 1):
        for step in (9, 10):
            save_checkpoint(tmp_path / f"seed{seed}-{word}{step}", step=step, keep=1)
    assert storage.listdir(tmp_path) == [f"seed0-{word}10", f"seed1-{word}10"]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("epoch=1-loss_epoch=2.31.ckpt", "epoch=9-loss_epoch=0.25.ckpt"),
        ("step=10-loss_step=2.31.ckpt", "step=90-loss_step=0.25.ckpt"),
        ("shapenet-part-step-9.pt", "shapenet-part-step-10.pt"),
        ("sft-temp-0.7-epoch-9.pt", "sft-temp-0.7-epoch-10.pt"),
    ],
)
def test_latest_is_not_misled_by_other_words_in_a_name(tmp_path, older, newer):
    for name in (newer, older, "step-999.tmp.pt"):
        torch.save({}, tmp_path / name)
    assert latest_checkpoint(tmp_path) == str(tmp_path / newer)


@pytest.mark.parametrize(
    "names",
    [
        ("last", "checkpoint-200"),
        ("epoch-1", "ckpt_200"),
        ("clip-temp-0.07-100", "clip-temp-0.07-200"),
        ("shapenet-part-100", "shapenet-part-200"),
    ],
)
def test_the_latest_of_a_runs_checkpoints_is_the_one_saved_last(tmp_path, monkeypatch, names):
    for when, name in enumerate([*names, f"{names[1]}.tmp", f"{names[1]}-temp-7"]):
        monkeypatch.setattr(folder, "time_of_save", lambda *_, when=when, **__: when)
        save_checkpoint(tmp_path / name, step=when)
    assert latest_checkpoint(tmp_path) == str(tmp_path / names[1])
