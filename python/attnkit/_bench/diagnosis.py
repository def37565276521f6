"""`attnkit diagnose`: as much as can be learnt about a device in a given time, whatever its kernels do meanwhile.

The work is cut into steps: one stage for one family, in a process of its own. This process runs no kernel, and writes
each result as it comes.
"""

import datetime
import json
import os
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .. import _native
from .._types import DeviceInfo
from . import choices, suite
from .report import Report, markdown, table, versions
from .runner import Result
from .worker import Job, Worker

_HOPPER = "sm90"
_MOST_DEATHS = 3  # in one step; after each, a new process takes the cases that are left
_MOST_SHARES = 3  # of the time that is left, for one step
_BENCH_PATIENCE = 4  # times as much, since peers load and compile
_VARIABLES = ("ATTNKIT_", "OMP_", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING")


@dataclass(frozen=True)
class Step:
    stage: str
    family: str
    cases: Sequence[str]
    kernel_sets: Sequence[str]

    def runs(self) -> list[tuple[str, str]]:
        return [(case, kernel_set) for case in self.cases for kernel_set in self.kernel_sets]


def plan(device: DeviceInfo, kernel_sets: Sequence[str], patterns: Sequence[str]) -> list[Step]:
    """What tells most comes first. Hopper's kernels can hang, so they run after the others, and apart from them."""
    kind = device.device.partition(":")[0]
    names = {case.name for case in suite.select(suite.all_checks(kind) + suite.all_cases(kind), patterns)}
    groups = [own for hopper in (False, True) if (own := [s for s in kernel_sets if (s == _HOPPER) == hopper])]
    best = [group[0] for group in groups]
    stages = {"verify": groups, "repeat": groups if kind == "cuda" else [best], "bench": [best]}
    return [
        Step(stage, family.__name__.rpartition(".")[2], cases, group)
        for stage, stage_groups in stages.items()
        for group in stage_groups
        for family in suite.FAMILIES
        if (cases := [c.name for c in (family.checks if stage == "verify" else family.cases)(kind) if c.name in names])
    ]


def _facts(device: DeviceInfo) -> Iterator[tuple[str, str]]:
    kind, _, index = device.device.partition(":")
    yield "attnkit", versions()["attnkit"]
    yield "System", f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} CPUs"
    yield "Device", f"{device.device}, {device.name}"
    if kind == "cuda":
        gpu = _native.bench.gpu_facts(int(index))
        driver, runtime = (f"{gpu[name] // 1000}.{gpu[name] % 1000 // 10}" for name in ("driver", "runtime"))
        yield "GPU", f"sm_{gpu['capability']}, {gpu['multiprocessors']} multiprocessors, {gpu['memory'] >> 20} MiB"
        yield "CUDA", f"driver {driver}, runtime {runtime}"
        bounded = "bounded: on sm90 a hang shows as an illegal memory access, after seconds"
        yield "Barrier waits", bounded if gpu["bounded_waits"] else "unbounded"
    yield "Kernel sets", ", ".join(device.kernel_sets)
    yield "Variables", " ".join(f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)) or "none"
    yield "Peers not installed", ", ".join(choices.absent_peers(kind)) or "none"


class Diagnosis:
    """Writes report.md for people, results.jsonl with every result, and bench.json for `attnkit tables`."""

    def __init__(self, folder: Path, device: DeviceInfo, threads: int, patience: float) -> None:
        self._folder, self._device = folder, device
        self._job = Job("", [], device.device, threads, patience)
        threads = threads or _native.bench.cpu_threads() if device.device == "cpu" else 0
        self._timings = Report(device.device, device.name, threads, datetime.date.today().isoformat(), {}, [])
        self._results: dict[tuple[str, str, str], Result] = {}  # by stage, case and kernel set
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("report.md", "results.jsonl"):
            (folder / name).write_text("")
        self._timings.save(folder / "bench.json")

    def run(self, steps: Sequence[Step], seconds: float) -> bool:
        """Whether nothing failed, and all of `verify` ran."""
        end = time.monotonic() + seconds
        self._say(f"# attnkit diagnose, {self._timings.date}\n")
        self._say(table(["Fact", "Value"], list(_facts(self._device))) + "\n\n## Steps\n")
        try:
            for index, step in enumerate(steps):
                now = time.monotonic()
                self._take(step, now + (end - now) * min(_MOST_SHARES / (len(steps) - index), 1))
        finally:  # an interrupted run still shows what it has
            sound = self._conclude(steps)
        return sound

    def _append(self, name: str, text: str) -> None:
        with open(self._folder / name, "a") as file:
            print(text, file=file)

    def _say(self, text: str) -> None:
        self._append("report.md", text)
        print(text, flush=True)

    def _record(self, stage: str, result: Result) -> None:
        self._results[stage, result.case, result.kernel_set] = result
        self._append("results.jsonl", json.dumps({"stage": stage, **asdict(result)}))
        if result.failure:
            self._say(f"- FAILED: {stage} {result.case} on {result.kernel_set}: {result.failure}")
        if stage == "bench":
            self._timings.results.append(result)
            self._timings.save(self._folder / "bench.json")

    def _outcomes(self, step: Step) -> list[Result]:
        return [result for run in step.runs() if (result := self._results.get((step.stage, *run)))]

    def _left(self, step: Step) -> list[tuple[str, str]]:
        """What has yet to run. The sets are timed together, so only those that have passed their repeats are."""

        def may_run(run: tuple[str, str]) -> bool:
            repeated = self._results.get(("repeat", *run))
            return step.stage != "bench" or (repeated is not None and not repeated.failure)

        return [run for run in step.runs() if (step.stage, *run) not in self._results and may_run(run)]

    def _take(self, step: Step, deadline: float) -> None:
        start = time.monotonic()
        for _ in range(_MOST_DEATHS):
            if self._left(step) and time.monotonic() < deadline:
                self._attempt(step, deadline)
        outcomes, left = self._outcomes(step), self._left(step)
        passed = f"{sum(not result.failure for result in outcomes)} of {len(step.runs())} passed"
        why = "out of time" if time.monotonic() >= deadline else "given up"
        stop = f"; {why} at {left[0][0]} on {left[0][1]}" if left else ""
        name = f"{step.stage} {step.family} on {', '.join(step.kernel_sets)}"
        self._say(f"- {name}: {passed} in {time.monotonic() - start:.0f} s{stop}")

    def _attempt(self, step: Step, deadline: float) -> None:
        patience = self._job.patience * (_BENCH_PATIENCE if step.stage == "bench" else 1)
        worker = Worker(replace(self._job, stage=step.stage, runs=self._left(step), patience=patience))
        explained = False
        for result in worker.results(deadline):
            self._timings.versions |= worker.versions
            self._record(step.stage, result)
            explained = result.broke_device()
        if (left := self._left(step)) and not explained and not worker.out_of_time:
            case, kernel_set = left[0]
            self._record(step.stage, Result(case, {}, kernel_set, failure=worker.cause_of_death()))
            self._say(f"\n```\n{worker.last_words()}\n```\n")

    def _conclude(self, steps: Sequence[Step]) -> bool:
        if self._timings.results:
            self._say(f"\n## Timings\n\n{markdown(self._timings)}")
        counts: dict[tuple[str, str], list[int]] = {}  # passed, failed and not run
        for step in steps:
            for case, kernel_set in step.runs():
                result = self._results.get((step.stage, case, kernel_set))
                counts.setdefault((step.stage, kernel_set), [0, 0, 0])[bool(result.failure) if result else 2] += 1
        header = ["Stage", "Kernel set", "Passed", "Failed", "Not run"]
        rows = [[*key, *map(str, own)] for key, own in counts.items()]
        failed = sum(own[1] for own in counts.values())
        unverified = sum(own[2] for (stage, _), own in counts.items() if stage == "verify")
        verdict = f"{failed} FAILED." if failed else "Nothing that ran failed."
        verdict += f" {unverified} of verify's checks did not run." * bool(unverified)
        self._say(f"\n## Summary\n\n{table(header, rows, numeric=header[2:])}\n\n{verdict}")
        return not failed and not unverified
