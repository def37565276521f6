"""The scripts in benchmarks/ run, at sizes that say nothing about speed."""

import runpy
from pathlib import Path

import pytest
import transformers


def run(script, *arguments):
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / script))["main"](arguments)


def test_mla_decode(best_backend, capsys):
    run("mla_decode.py", "--context=20", "--heads=2", "--rounds=1", f"--device={best_backend.device}")
    assert "times as fast" in capsys.readouterr().out


def test_generate(best_backend, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    dtype = "float16" if best_backend.is_cuda else "float32"
    sizes = ["--context=40", "--new-tokens=4", "--rounds=1"]
    run("generate.py", f"--model={name}", f"--dtype={dtype}", *sizes, f"--device={best_backend.device}")
    assert "the first 4 of 4 tokens are the same" in capsys.readouterr().out
