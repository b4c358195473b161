import argparse
import dataclasses
import json
import os
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from nbkit.runtime import register_resolvers, require_version, show_config, show_environment


@dataclasses.dataclass
class Config:
    lr: float
    data: dict


@pytest.mark.parametrize(
    "make", [dict, Config, argparse.Namespace, lambda **fields: OmegaConf.create(fields)]
)
def test_every_kind_of_config_gives_the_same_tree(make):
    tree = show_config(make(lr=0.1, data={"sizes": [1, 2], "sets": [{"name": "a"}]}))
    assert tree.text().splitlines() == [
        "config",
        "├─ lr  0.1",
        "└─ data",
        "   ├─ sizes  [1, 2]",
        "   └─ sets",
        "      └─ 0",
        "         └─ name  'a'",
    ]


def test_secrets_are_masked_wherever_they_go(tmp_path):
    harmless = {"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "<pad>", "eos_token_id": 2, "key": "loss"}
    secrets = {
        "hf_token": "hunter2",
        "apiKey": "hunter2",
        "db": {
            "password": ["hunter2"],
            "url": "postgres://ada:hunter2@db/x",
            "link": "https://x/?token=hunter2&a",
        },
        "argv": ["--api-key", "hunter2"],
        "note": "use hf_hunter2hunter2hunter2hunter2",
    }
    tree = show_config(harmless | secrets, save_to=tmp_path / "config.json")
    show_config(secrets, save_to=tmp_path / "config.txt")
    for text in tree.text(), tree.html(), *(path.read_text() for path in tmp_path.iterdir()):
        assert "hunter2" not in text
        assert "postgres://ada:********@db/x" in text
    assert json.loads((tmp_path / "config.json").read_text()).items() >= harmless.items()
    assert "&lt;pad&gt;" in tree.html()


def test_show_environment(monkeypatch):
    for name in ("DEMO_TOKEN", "DEMO_AWS_SECRET_ACCESS_KEY", "DEMO_OTHER_KEY", "DEMO_LEVEL", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "value")
    assert {k: v for k, v in show_environment("DEMO_*", "ABSENT").values.items() if v != "********"} == {
        "ABSENT": None,
        "DEMO_LEVEL": "value",
    }
    assert show_environment().values["NCCL_DEBUG"] == "value"


def resolve(text):
    register_resolvers()
    return OmegaConf.create({"a": 5, "value": text}).value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${ceil_div:${a},2}", 3),
        ("${ceil_div:6,2}", 3),
        ("${grad_accum:512,32,4}", 4),
        ("${grad_accum:100,32}", 4),
        ("${grad_accum:8,32,4}", 1),
        ("${calc:'-2 ** 2 + max(${a}, 1) / 2'}", -1.5),
    ],
)
def test_resolvers(text, value):
    assert resolve(text) == value


@pytest.mark.parametrize(("cards", "count"), [(0, 1), (3, 3)])
def test_device_count(monkeypatch, cards, count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert resolve("${device_count:}") == count


def test_cwd_is_read_when_resolved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve("${cwd:}") == os.getcwd()


@pytest.mark.parametrize(
    "code", ["print(1)", "(1).real", "[1] * 3", '"a" * 2', "9 ** 9 ** 9", "1 / 0", "1 +"]
)
def test_arithmetic_never_runs_code(code):
    with pytest.raises(InterpolationResolutionError, match=r"not arithmetic|cannot work out"):
        resolve(f"${{calc:'{code}'}}")


@pytest.mark.parametrize(("gib", "batch"), [(None, 1), (15.8, 1), (22.0, 32), (47.5, 32), (79.2, 128)])
def test_batch_size_by_gpu_memory(monkeypatch, gib, batch):
    monkeypatch.setenv("NBKIT_DEVICE", "cuda:0" if gib else "cpu")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * 2**30)
    )
    assert resolve("${by_gpu_memory:{0: 1, 80: 128, 24: 32}}") == batch


def test_values_by_host(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-7.lab")
    register_resolvers({"cpu-*": {"partition": "c"}, "gpu-?": {"partition": "g"}, "*": {"hours": 2}})
    assert [resolve(f"${{by_host:{key}}}") for key in ("partition", "hours", "other,9")] == ["g", 2, 9]
    with pytest.raises(InterpolationResolutionError, match=r"'other' for 'gpu-7\.lab'"):
        resolve("${by_host:other}")


def test_require_version():
    assert require_version("pytest", ">=1") == pytest.__version__
    with pytest.raises(ImportError, match=f"but {pytest.__version__} is installed"):
        require_version("pytest>=1,<2")
    with pytest.raises(ImportError, match="not installed"):
        require_version("no-such-package")
    with pytest.raises(ValueError, match="'torch 2'"):
        require_version("torch", "2")
