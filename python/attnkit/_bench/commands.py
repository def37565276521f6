"""The subcommands of `attnkit`. Each returns its exit status."""

import datetime
import importlib.metadata
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Iterator
from fnmatch import fnmatchcase

from tqdm import tqdm

from .._calls import devices
from . import runner, suite
from .case import Case
from .device import Device
from .machine import open_machine
from .report import Report, draw_roofline, markdown, table
from .suite import UsageError

# For each case and kernel set, shared with its peers and probes.
_SECONDS = {"cpu": 2.0, "cuda": 0.1}
_QUICK_SHARE = 0.25


def _versions() -> dict[str, str]:
    """Ours, and those of the peers that were loaded."""
    installed = next(iter(importlib.metadata.distributions(name="attnkit")), None)
    peers = {name: sys.modules[name].__version__ for name in ("torch", "flash_mla") if sys.modules.get(name)}
    return {"attnkit": installed.version if installed else "from source", **peers}


def _open(name: str | None) -> Device:
    """The first GPU by default, or else the CPU."""
    found = devices()
    if name is None:
        return Device(found[min(1, len(found) - 1)])
    for info in found:
        if name in (info.device, info.device.partition(":")[0]):
            return Device(info)
    hint = " (a GPU needs a build with nvcc, a driver, and compute capability 8.0 or later)" * name.startswith("cuda")
    raise UsageError(f"there is no device {name!r}, only {', '.join(info.device for info in found)}{hint}")


def _kernel_sets(device: Device, chosen: str) -> list[str]:
    available = device.info.kernel_sets
    names = {"best": available[:1], "all": available}.get(chosen, chosen.split(","))
    if unknown := [name for name in names if name not in available]:
        raise UsageError(f"{device.info.device} has no kernel set {unknown[0]!r}, only {', '.join(available)}")
    return list(dict.fromkeys(names))


def _with_progress(cases: list[Case]) -> Iterator[Case]:
    with tqdm(cases, unit="case", leave=False, disable=None) as bar:
        for case in bar:
            bar.set_description(case.name)
            yield case


def info(_: Namespace) -> int:
    rows = [[found.device, found.name, ", ".join(found.kernel_sets)] for found in devices()]
    print(f"attnkit {_versions()['attnkit']}\n")
    print(table(["Device", "Name", "Kernel sets, the default first"], rows))
    return 0


def bench(options: Namespace) -> int:
    device = _open(options.device)
    kernel_sets = _kernel_sets(device, options.kernel_set)
    cases = suite.select(suite.all_cases(device.type), options.cases)
    cases = [suite.reshape(case, options.shape) for case in cases if case.quick or options.cases or not options.quick]
    if options.list:
        print(table(["Case", "Shape"], [[case.name, suite.format_shape(suite.full_shape(case))] for case in cases]))
        return 0
    if options.roofline and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--roofline needs matplotlib, which is not installed")

    def wanted_peer(name: str) -> bool:
        return any(fnmatchcase(name.lower(), f"{pattern.lower()}*") for pattern in options.peers.split(","))

    machine = open_machine(device, options.threads)
    seconds = (
        _SECONDS[device.type] * (_QUICK_SHARE if options.quick else 1) if options.seconds is None else options.seconds
    )
    threads = machine.threads if device.type == "cpu" else 0
    report = Report(device.info.device, device.info.name, threads, datetime.date.today().isoformat(), {}, [])
    try:
        for case in _with_progress(cases):
            report.results += runner.measure(machine, case, kernel_sets, seconds * len(kernel_sets), wanted_peer)
            report.versions = _versions()
            if options.json:
                report.save(options.json)
    finally:  # an interrupted run still shows what it has
        print(markdown(report))
    if options.shape:
        print(f"\nShapes were changed: {' '.join(options.shape)}")
    if options.roofline:
        draw_roofline(report, options.roofline)
    return int(any(result.failure for result in report.results))


def tables(options: Namespace) -> int:
    for path in options.reports:
        try:
            report = Report.load(path)
        except (ValueError, TypeError, KeyError):
            raise UsageError(f"{path} is not from `attnkit bench --json`") from None
        print(markdown(report), end="\n\n")
    return 0


def verify(options: Namespace) -> int:
    failures, rows = [], []
    for name in [options.device] if options.device else [found.device for found in devices()]:
        device = _open(name)
        kernel_sets = _kernel_sets(device, options.kernel_set)
        cases = suite.select(suite.all_checks(device.type), options.cases)
        results = [
            r for case in _with_progress(cases) for r in runner.verify(device, case, kernel_sets, options.threads)
        ]
        failures += [f"FAILED: {r.case} on {r.kernel_set}: {r.failure}" for r in results if r.failure]
        for kernel_set in kernel_sets:
            own = [result for result in results if result.kernel_set == kernel_set]
            passed = sum(not result.failure for result in own)
            kernels = sorted({kernel.partition("/")[2] for result in own for kernel in result.kernels})
            rows.append([device.info.device, kernel_set, f"{passed} of {len(own)}", ", ".join(kernels)])
    print(table(["Device", "Kernel set", "Passed", "Kernels"], rows))
    print("", *failures or ["Every kernel agrees with the reference."], sep="\n")
    return int(bool(failures))
