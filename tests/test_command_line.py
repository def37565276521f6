"""`attnkit info`, `bench`, `verify` and `tables`. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import attnkit
from attnkit.__main__ import main
from attnkit._bench import attention, runner, sparse_attention, suite
from attnkit._bench.case import Call, Case, row_error
from attnkit._bench.device import Device, to_host, to_torch

SMALL = {"requests": 2, "keys": 200}


@pytest.fixture
def device(best_backend):
    return Device(attnkit.devices()[best_backend.is_cuda])


@pytest.fixture
def bench(device, tmp_path, capsys):
    """Runs `attnkit bench`, and gives its status, what it printed, and the results in its JSON."""

    def run(arguments):
        path = tmp_path / "run.json"
        status = main(["bench", *arguments.split(), "--device", device.type, "--seconds", "0", "--json", str(path)])
        return status, capsys.readouterr().out, json.loads(path.read_text())["results"]

    return run


def test_info_lists_every_kernel_set(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    for found in attnkit.devices():
        assert found.name in printed
        assert ", ".join(found.kernel_sets) in printed


def test_bench_reports_each_kernel_set_with_its_peers(device, bench, tmp_path, capsys):
    picture = tmp_path / "roofline.png"
    status, printed, results = bench(f"gqa-decode --shape requests=2 keys=256 --kernel-set all --roofline {picture}")
    assert status == 0
    assert [result["kernel_set"] for result in results] == list(device.info.kernel_sets)
    for result in results:
        assert result["kernels"][0].startswith(result["kernel_set"] + "/")
        assert 0 < result["error"] <= 1
        assert result["bytes"] == 2 * 2 * (2 * 256 * 8 + 2 * 32) * 128  # keys and values; queries and outputs
        assert result["operations"] == 2 * 2 * 256 * 32 * 2 * 128
        limits = result["bytes"] / result["ceilings"]["read"], result["operations"] / result["ceilings"]["float"]
        assert result["floor"] == pytest.approx(max(limits))
        assert result["peers"], result["peer_failures"]
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert main(["tables", str(tmp_path / "run.json")]) == 0
    assert capsys.readouterr().out.strip() in printed


def test_bench_times_baselines_and_stages(bench):
    status, printed, (layout,) = bench("gqa-decode-nz --shape requests=1 keys=100")
    assert (status, list(layout["baselines"])) == (0, ["gqa-decode"])
    assert "x gqa-decode" in printed
    status, printed, (layer,) = bench("v4-layer --shape requests=1 context=4096 --peers none")
    assert (status, list(layer["stages"]), layer["peers"]) == (0, ["compressor", "indexer", "attention"], {})
    assert "| - indexer" in printed


@pytest.mark.parametrize(
    "build, shape",
    [
        (attention.gqa, {"keys": 150, "tokens": 150, "heads": 4, "kv_heads": 2, "width": 48, "value_width": 32}),
        (attention.gqa, {**SMALL, "tokens": 3, "page_size": 0, "storage": "int8"}),
        (attention.mla, {**SMALL, "tokens": 2, "heads": 4}),
        (sparse_attention.sparse, {"tokens": 19, "heads": 4, "rows": 99, "top_k": 40, "storage": "fp8_v4"}),
        (sparse_attention.sparse, {"requests": 2, "heads": 4, "rows": 99, "top_k": 0, "window": 0, "width": 576}),
    ],
)
def test_torch_peers_compute_what_we_do(build, shape):
    workload = build(Device(attnkit.devices()[0]), **shape)
    assert len(workload.peers) == 3
    for name, prepare in workload.peers.items():
        assert workload.check(prepare()()) <= 2, name


def test_a_wrong_or_broken_case_is_not_timed_and_stops_no_other(bench, monkeypatch):
    def loses_a_tile(device):
        workload = attention.mla(device, keys=8192, heads=4)
        q, cache, table, _ = workload.calls[0].args
        short = Call(attnkit.mla_attention, q, cache, table, device.put([8192 - 32]), **workload.calls[0].kwargs)
        return replace(workload, calls=[short])

    def writes_nothing(device):
        return replace(attention.gqa(device, **SMALL), calls=attention.gqa(device, **SMALL).calls)

    def has_bad_peers(device):
        workload = attention.gqa(device, **SMALL)
        doubled = {"wrong": lambda: lambda: 2 * to_torch(workload.outputs[0])}
        return replace(workload, peers={**doubled, "broken": lambda: 1 / 0, "absent": lambda: __import__("no_such")})

    refused = Case("refused", attention.gqa, {**SMALL, "heads": 7})
    cases = [Case("lost", loses_a_tile), Case("idle", writes_nothing), refused, Case("fine", has_bad_peers)]
    monkeypatch.setattr(suite, "all_cases", lambda _: cases)
    status, printed, (*failed, fine) = bench("")
    assert status == 1
    assert [result["failure"].partition(":")[0] for result in failed] == ["WrongResultError"] * 2 + ["ArgumentError"]
    assert all(result["seconds"] is None and f"FAILED: {result['case']}" in printed for result in failed)
    assert fine["seconds"] > 0
    assert (fine["peers"], list(fine["peer_failures"])) == ({}, ["wrong", "broken"])


def test_verify_passes_and_bench_runs_without_torch(device):
    script = f"""
import sys
sys.modules["torch"] = None
from attnkit.__main__ import main
bench = "bench mla-decode-16 --shape requests=1 keys=100 --seconds 0 --device {device.type}"
sys.exit(main(["verify", "--device", "{device.type}"]) or main(bench.split()))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for expected in (*device.info.kernel_sets, "Every kernel agrees", "| mla-decode-16 |"):
        assert expected in run.stdout


def test_verify_fails_on_a_wrong_result(device, monkeypatch, capsys):
    def wrong_scale(device):
        case = next(case for case in suite.all_checks(device.type) if case.name == "ragged-80")
        workload = case.build(device, **case.shape)
        workload.calls[0].kwargs["scale"] = 1.03 * 80**-0.5
        return workload

    (result,) = runner.verify(device, Case("wrong", wrong_scale), device.info.kernel_sets[:1], threads=0)
    assert result.failure.startswith("AssertionError: out[")
    monkeypatch.setattr(suite, "all_checks", lambda _: [Case("wrong", wrong_scale)])
    assert main(["verify", "--device", device.type]) == 1
    assert "FAILED: wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("bench nothing-*", "no case matches 'nothing-*'"),
        ("bench --device tpu", "there is no device 'tpu'"),
        ("verify --kernel-set mmx", "has no kernel set 'mmx'"),
        ("bench gqa-decode --shape colour=3", "gqa-decode has no 'colour'"),
        ("bench gqa-decode --shape keys=many", "keys is 'many', expected a number"),
        ("bench gqa-decode --shape keys=-1", "keys is -1, expected 0 or more"),
        (f"tables {__file__}", "is not from `attnkit bench --json`"),
        ("tables absent.json", "No such file"),
    ],
    ids=lambda text: text.split("/")[0],
)
def test_a_wrong_command_line_is_explained(arguments, message, capsys):
    assert main(arguments.split(maxsplit=1 if arguments.startswith("tables") else -1)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_case_names_are_unique_and_listed_shapes_can_be_given_back(device_type):
    for cases in (suite.all_cases(device_type), suite.all_checks(device_type)):
        assert len({case.name for case in cases}) == len(cases)
    for case in suite.all_cases(device_type):
        shape = suite.full_shape(case)
        assert suite.reshape(case, suite.format_shape(shape).split()).shape == shape


def test_row_error_is_relative_to_each_row_and_never_passes_nan():
    assert row_error([[300, 400], [0.3, 0.41]], [[300, 400], [0.3, 0.4]], 0.01) == pytest.approx(2)
    assert row_error([[0, 0]], [[0, 0]], 0.01) == 0
    assert row_error([[1, np.nan]], [[1, 1]], 0.01) == np.inf


def test_arrays_and_their_views_reach_the_host_and_torch(device):
    values = np.arange(7).astype("bfloat16")
    array, expected = device.tile(values, (5, 6, 4)), np.resize(values, (5, 6, 4))
    for view in (lambda a: a, lambda a: a[1:, ::2].transpose(2, 0, 1), lambda a: a.reshape(30, 4)[7], lambda a: a[:0]):
        np.testing.assert_array_equal(to_host(view(array)), view(expected))
        np.testing.assert_array_equal(to_host(to_torch(view(array))), view(expected))
