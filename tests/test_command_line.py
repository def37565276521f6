"""`attnkit info`, `bench`, `verify` and `tables`. Nothing here depends on how long anything takes."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import attnkit
from attnkit.__main__ import main
from attnkit._bench import attention, choices, commands, runner, sparse_attention, suite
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
    peers = {name: prepare for name, prepare in workload.peers.items() if name.startswith("torch/")}
    assert len(peers) == 3
    for name, prepare in peers.items():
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


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Gives the one line with which a command is refused. Nothing may have been measured, printed or written."""
    monkeypatch.chdir(tmp_path)
    for module, name in ((commands, "open_machine"), (runner, "measure"), (runner, "verify")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("work began"))

    def run(arguments):
        before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
        status, (printed, complaint) = main(shlex.split(arguments)), capsys.readouterr()
        assert (status, printed, len(complaint.splitlines())) == (2, "", 1), complaint
        assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
        return complaint

    return run


TINY = "bench gqa-decode --device cpu --shape requests=1 keys=64"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "required: COMMAND"),
        ("time", "invalid choice: 'time'"),
        ("info --all", "unrecognized arguments: --all"),
        ("info 'two\nlines'", r"two\nlines"),
        ("bench --threads", "expected one argument"),
        ("bench --threads 0", "expected 1 to 4096"),
        ("verify --threads -2", "expected 1 to 4096"),
        *[(f"bench --seconds {text}", "expected a finite number") for text in ("-1", "nan", "inf", "soon")],
        ("bench nothing-*", "no case matches 'nothing-*'"),
        ("verify rope-* nothing", "no case matches"),
        ("bench --device tpu", "there is no device 'tpu'"),
        ("verify --device ''", "there is no device ''"),
        ("verify --kernel-set mmx", "has no kernel set 'mmx'"),
        ("bench --device cpu --kernel-set portable,", "has no kernel set ''"),
        *[(f"bench --peers '{text}'", "expected 'none' alone") for text in ("trch", "", "torch,", "none,torch")],
        ("bench --list --peers trch", "--peers has 'trch'"),
        ("bench --device cpu --peers FlashMLA", "or some of torch"),
        (f"{TINY} --peers torch/spda", "none of the cases has that variant"),
        *[(f"bench --roofline {name}", "ends in .png or .svg") for name in ("x.txt", "x", "x.pgf")],
        ("bench --roofline absent/x.png", "No such file"),
        ("bench --json x.png --roofline ./x.png", "would both write"),
        ("bench --json .", "Is a directory"),
        ("bench --json absent/", "cannot write"),
        ("bench --json ''", "cannot write"),
        ("bench --json /proc/run.json", "cannot write"),
        pytest.param(f"bench --json {'x' * 300}", "too long", id="long name"),
        ("bench gqa-decode --shape colour=3 --shape keys=9", "gqa-decode has no 'colour'"),
        ("bench gqa-decode --shape keys", "keys is '', expected a number"),
        ("bench gqa-decode --shape keys=many", "keys is 'many', expected a number"),
        ("bench gqa-decode --shape keys=-1", "keys is -1, expected 1 or more"),
        ("bench gqa-decode --shape kv_heads=0", "kv_heads is 0, expected 1 or more"),
        ("bench gqa-decode --shape heads=4,8", "expected one number"),
        ("bench gqa-decode --shape keys=9999999999", "below 2^30"),
        ("bench gqa-decode --shape requests=900000000", "below 2^20"),
        ("bench preprocess-1 --shape packed=maybe", "expected true or false"),
        ("bench preprocess-1 --shape weights=int4", "expected one of float, int8, fp8"),
        *[(f"bench gqa-decode --shape {name}=bogus", "expected one of") for name in ("dtype", "storage", "layout")],
        (f"{TINY} heads=7", "do not divide the 7 heads"),
        (f"{TINY} width=600", "gqa-decode cannot take"),
        (f"{TINY} tokens=65", "tokens <= keys"),
        (f"{TINY} storage=fp8_v4", "gqa-decode cannot take"),
        ("bench mla-mtp --shape page_size=0", "page_size must be 1 or more"),
        ("bench v4-layer --shape context=3", "expected context >= 4"),
        ("diagnose nothing", "no case matches"),
        ("diagnose --kernel-set mmx", "has no kernel set 'mmx'"),
        *[(f"diagnose --{option}", "more than 0 and at most") for option in ("minutes 0", "patience 1e30")],
        ("diagnose --out /proc/report", "/proc/report"),
        ("tables", "required: FILE"),
        ("tables absent.json", "No such file"),
        ("tables .", "Is a directory"),
    ],
)
def test_a_wrong_command_line_gets_one_line_before_any_work(arguments, message, refusal):
    assert message in refusal(arguments)


def test_a_refusal_keeps_an_earlier_report(refusal, tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    assert "trch" in refusal("bench --json run.json --roofline new.svg --peers trch")


@pytest.mark.parametrize(
    "module, option",
    [
        ("matplotlib.figure", "--roofline x.png"),
        ("torch", "--peers torch"),
        ("onnx", "--device cpu --peers onnxruntime"),
    ],
)
def test_an_option_that_needs_a_missing_package_is_refused(module, option, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f" {module.partition('.')[0]}" in refusal(f"bench {option}")


RESULT = {"case": "a", "shape": {}, "kernel_set": "portable", "seconds": 1.0}
REPORT = {"device": "cpu", "name": "n", "threads": 1, "date": "d", "versions": {}, "results": [RESULT]}
BAD_REPORTS = {
    "empty": b"",
    "picture": b"\x89PNG\xff",
    "nested": b"[" * 100_000,
    "list": [],
    "versions": REPORT | {"versions": []},
    "threads": REPORT | {"threads": "many"},
    "surrogate": REPORT | {"name": "\ud800"},
    **{
        field: REPORT | {"results": [RESULT | {field: value}]}
        for field, value in {"seconds": "1", "case": 3, "peers": 3, "bytes": 10**400, "unknown": 0}.items()
    },
}


@pytest.mark.parametrize("name", BAD_REPORTS)
def test_tables_prints_nothing_if_one_file_is_no_report(name, refusal, tmp_path):
    bad = BAD_REPORTS[name]
    (tmp_path / "good").write_text(json.dumps(REPORT))
    (tmp_path / "bad").write_bytes(bad if isinstance(bad, bytes) else json.dumps(bad).encode())
    assert "bad is not from `attnkit bench --json`" in refusal("tables good bad")


@pytest.mark.parametrize("command", ["info", "bench", "verify"])
def test_a_bad_variable_gets_one_line(command):
    environment = os.environ | {"ATTNKIT_CPU_ISA": "bogus"}
    run = subprocess.run([sys.executable, "-m", "attnkit", command], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1), run.stderr
    assert run.stderr.startswith('attnkit: ATTNKIT_CPU_ISA is "bogus", expected one of')


def test_verify_runs_a_kernel_set_on_the_devices_that_have_it(monkeypatch, capsys):
    found = [attnkit.devices()[0], attnkit.DeviceInfo("cuda:0", "one that must not be opened", ("sm80",))]
    monkeypatch.setattr(commands, "devices", lambda: found)
    assert main(["verify", "merge-float16", "--kernel-set", "portable"]) == 0
    assert "1 of 1" in capsys.readouterr().out
    assert main(["verify", "index-float32", "--kernel-set", "sm80"]) == 2
    assert "no device has both" in capsys.readouterr().err


def test_peers_are_chosen_by_library_or_variant(bench, device):
    chosen = "torch/sdpa" if device.type == "cpu" else "cuDNN/grouped"
    _, _, (result,) = bench(f"gqa-decode --shape requests=1 keys=64 --peers {chosen}")
    assert list(result["peers"]) == [chosen]
    for case in suite.all_checks(device.type):
        libraries = {name.partition("/")[0] for name in case.build(device, **case.shape).peers}
        assert libraries <= choices.PEERS[device.type].keys(), case.name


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
