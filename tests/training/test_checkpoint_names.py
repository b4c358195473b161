import pytest
import torch

from nbkit import save_checkpoint, storage
from nbkit.training import latest_checkpoint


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
