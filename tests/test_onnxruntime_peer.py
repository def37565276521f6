"""ONNX Runtime as a peer of `attnkit bench`, at sizes that say nothing about speed."""

import json
import sys

import pytest

from attnkit.__main__ import main


def bench(shape, folder):
    command = f"bench gqa-decode --shape requests=2 keys=70 heads=6 kv_heads=2 {shape} --peers onnxruntime"
    assert main([*command.split(), "--device=cpu", "--seconds=0", f"--json={folder / 'run.json'}"]) == 0
    report = json.loads((folder / "run.json").read_text())
    return report["versions"], *report["results"]


@pytest.mark.parametrize(
    "shape, variants",
    [
        ("tokens=1", ["float32", "float32-folded", "float16", "float16-folded"]),
        ("tokens=3", ["float32", "float16"]),
        ("tokens=70 dtype=float16", ["float32", "float16"]),
    ],
)
def test_each_variant_passes_the_check_of_a_peer(shape, variants, tmp_path):
    versions, result = bench(shape, tmp_path)
    assert (list(result["peers"]), result["peer_failures"]) == ([f"onnxruntime/{name}" for name in variants], {})
    assert "onnxruntime" in versions


@pytest.mark.parametrize("given", [None, "0"])
def test_telemetry_is_off_before_the_runtime_loads(given, tmp_path, monkeypatch):
    """A stand-in says what it finds, so that the real one never loads with telemetry on."""
    (tmp_path / "onnxruntime.py").write_text("import os\nraise RuntimeError(os.getenv('ORT_DISABLE_TELEMETRY'))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if given:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given)
    _, result = bench("tokens=3", tmp_path)
    assert set(result["peer_failures"].values()) == {"RuntimeError: 1"}
