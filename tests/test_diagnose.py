"""`attnkit diagnose`, on the cases of planted.py. On the emulator the hang and the fault are the GPU's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnkit
from attnkit._bench import diagnosis, suite
from attnkit._bench.report import Report

pytestmark = pytest.mark.emulated


@pytest.fixture
def kernel_sets(best_backend):
    """The one on which things go wrong, and then another if there is one."""
    return attnkit.devices()[best_backend.is_cuda].kernel_sets[::-1][:2]


@pytest.fixture
def diagnose(best_backend, kernel_sets, tmp_path):
    """Starts the command, which writes to tmp_path."""
    shutil.copy(Path(__file__).with_name("planted.py"), tmp_path / "sitecustomize.py")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(attnkit.__file__).parents[1]}"}
    device = "cuda" if best_backend.is_cuda else "cpu"
    command = f"-m attnkit diagnose --device {device} --kernel-set {kernel_sets[0]} --threads 1 --out ."

    def start(arguments):
        line = [sys.executable, *command.split(), *arguments.split()]
        return subprocess.Popen(line, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    return start


def failures(folder):
    results = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {(r["stage"], r["case"], r["kernel_set"]): r["failure"] for r in results}


def test_a_hang_a_fault_or_a_crash_costs_only_its_own_case(diagnose, kernel_sets, tmp_path):
    first = kernel_sets[0]
    with diagnose(f"*-hang *-fault *-after next-* --patience 4 --kernel-set {','.join(kernel_sets)}") as process:
        assert any("FAILED: verify bad-fault" in line for line in process.stdout)
        early = (tmp_path / "report.md").read_text()  # the hang has yet to end
        assert "a planted fault" in early and "Summary" not in early
        assert "a planted fault" in failures(tmp_path)["verify", "bad-fault", first]
        printed = process.stdout.read()
    found = failures(tmp_path)
    assert (process.returncode, len(found)) == (1, 5 * len(kernel_sets))
    assert {key: failure for key, failure in found.items() if failure and "planted" not in failure} == {
        ("verify", "bad-hang", first): "hung for 4 seconds",
        ("verify", "next-crash", first): "killed its process: Aborted",
    }
    for expected in (f"FAILED: verify bad-hang on {first}", "in _check", "3 FAILED"):  # the second says where it hung
        assert expected in printed and expected in (tmp_path / "report.md").read_text()


def test_only_what_repeats_its_bits_is_timed(diagnose, kernel_sets, best_backend, tmp_path):
    process = diagnose("bad-race bad-large")
    printed, found = process.communicate()[0], failures(tmp_path)
    assert process.returncode == 1
    assert "repeat 2 changed" in found.pop(("repeat", "bad-race", kernel_sets[0]))
    assert found == {(stage, "bad-large", kernel_sets[0]): None for stage in ("repeat", "bench")}
    (timed,) = Report.load(tmp_path / "bench.json").results
    assert timed.seconds > 0 and "| bad-large |" in printed
    (absent,) = [line for line in printed.splitlines() if "Peers not installed" in line]
    assert "torch" in absent and ("cuDNN" in absent) == best_backend.is_cuda


def test_a_step_ends_when_its_time_does(diagnose):
    process = diagnose("bad-hang --minutes 0.02 --patience 500")
    printed = process.communicate(timeout=400)[0]
    assert process.returncode == 1
    assert "out of time at bad-hang" in printed and "1 of verify's checks did not run" in printed


def test_a_sound_device_passes(diagnose):
    process = diagnose("next-small")
    assert "Nothing that ran failed." in process.communicate()[0]
    assert process.returncode == 0


def test_a_hopper_card_runs_everything_and_its_own_kernels_apart():
    card = attnkit.DeviceInfo("cuda:0", "H100", ("sm90", "sm80", "sm80_99k"))
    steps = diagnosis.plan(card, card.kernel_sets, [])
    for stage, cases, kernel_sets in [
        ("verify", suite.all_checks("cuda"), card.kernel_sets),
        ("repeat", suite.all_cases("cuda"), card.kernel_sets),
        ("bench", suite.all_cases("cuda"), ("sm90", "sm80")),
    ]:
        runs = [run for step in steps if step.stage == stage for run in step.runs()]
        assert sorted(runs) == sorted((case.name, kernel_set) for case in cases for kernel_set in kernel_sets)
    order = dict.fromkeys((step.stage, *step.kernel_sets) for step in steps)
    assert list(order)[:4] == [
        (stage, *sets) for stage in ("verify", "repeat") for sets in (["sm80", "sm80_99k"], ["sm90"])
    ]
