"""Skips the GPT-2 notebook where its model cannot be downloaded."""

import pytest

GPT2_NOTEBOOK = "07_finetune_gpt2.ipynb"
GPT2 = "distilbert/distilgpt2"
GPT2_FILES = ("config.json", "tokenizer.json", "model.safetensors")


def pytest_collection_modifyitems(items):
    cells = [item for item in items if item.path.name == GPT2_NOTEBOOK]
    if not cells:
        return
    from huggingface_hub import hf_hub_download

    try:
        for name in GPT2_FILES:
            hf_hub_download(GPT2, name)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        for cell in cells:
            cell.add_marker(pytest.mark.skip(reason=f"{GPT2} cannot be downloaded: {error!r:.200}"))
