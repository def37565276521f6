"""The pretrained model that tests run."""

import functools
from pathlib import Path

import huggingface_hub
import pytest

NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def _is_reachable(name):
    """Without a network, a download would retry for minutes before it looked in its cache."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=3)
    except Exception:  # the type depends on the hub's HTTP library
        return False
    return True


@functools.cache
def _folder(name):
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    offline = not _is_reachable(name)
    try:
        paths = [huggingface_hub.hf_hub_download(name, file, local_files_only=offline) for file in files]
    except OSError:
        return None
    return str(Path(paths[0]).parent)


def pretrained_folder():
    """That of the first model that can be had. Without any, the test is skipped."""
    return next(filter(None, map(_folder, NAMES)), None) or pytest.skip("no pretrained model is cached or reachable")
