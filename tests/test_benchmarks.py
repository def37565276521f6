"""The scripts in benchmarks/ run, at sizes that say nothing about speed."""

import runpy
from pathlib import Path

import pytest
from pretrained import pretrained_folder

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older versions have no other name


def run(script, *arguments):
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / script))["main"](arguments)


def test_mla_decode(best_backend, capsys):
    run("mla_decode.py", "--context=20", "--heads=2", "--rounds=1", f"--device={best_backend.device}")
    assert "times as fast" in capsys.readouterr().out


def test_indexed_decode(best_backend, capsys):
    run("indexed_decode.py", "--context=4096", "--rounds=1", f"--device={best_backend.device}")
    assert "operator='paged_attention', reasons=()" in capsys.readouterr().out


def test_generate(best_backend, capsys):
    dtype = "float16" if best_backend.is_cuda else "float32"
    sizes = ["--context=40", "--new-tokens=4", "--rounds=1"]
    run("generate.py", f"--model={pretrained_folder()}", f"--dtype={dtype}", *sizes, f"--device={best_backend.device}")
    assert "the first 4 of 4 tokens are the same" in capsys.readouterr().out


def test_cache_error(capsys):
    run("cache_error.py", __file__, f"--model={pretrained_folder()}", "--tokens=32")
    plain, int8, float8 = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:])
    assert plain < 1e-4 and 0 < int8 < float8 < 0.1


def test_tiny_call(capsys):
    run("tiny_call.py", "--calls=1", "--rounds=1")
    assert capsys.readouterr().out.count("times torch's") == 5


def test_v41_step(capsys):
    run("v41_step.py", "--context=16384", "--rounds=1")
    assert "| 16384 | All |" in capsys.readouterr().out
