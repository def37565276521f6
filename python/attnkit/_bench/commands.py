"""The subcommands of `attnkit`. Each returns its exit status."""

import datetime
import importlib
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from .._calls import devices
from . import choices, diagnosis, runner, suite
from .case import Case
from .device import Device
from .machine import open_machine
from .report import Report, draw_roofline, markdown, table, versions
from .suite import UsageError

_QUICK_SHARE = 0.25


def _with_progress(cases: list[Case]) -> Iterator[Case]:
    with tqdm(cases, unit="case", leave=False, disable=None) as bar:
        for case in bar:
            bar.set_description(case.name)
            yield case


def _check_roofline(picture: Path, figures: Path | None) -> None:
    if figures and os.path.realpath(picture) == os.path.realpath(figures):
        raise UsageError(f"--json and --roofline would both write {picture}")
    try:
        importlib.import_module("matplotlib.figure")
    except (ImportError, ValueError) as error:  # a bad MPLBACKEND is a ValueError
        raise UsageError(f"--roofline needs matplotlib, which does not load: {error}") from None


def info(_: Namespace) -> int:
    rows = [[found.device, found.name, ", ".join(found.kernel_sets)] for found in devices()]
    print(f"attnkit {versions()['attnkit']}\n")
    print(table(["Device", "Name", "Kernel sets, the default first"], rows))
    return 0


def bench(options: Namespace) -> int:
    device = Device(choices.device(options.device))
    (kernel_sets,) = choices.kernel_sets([device.info], options.kernel_set)
    cases = suite.select(suite.all_cases(device.type), options.cases)
    cases = [suite.reshape(case, options.shape) for case in cases if case.quick or options.cases or not options.quick]
    wanted_peer = choices.peers(device, cases, options.peers)
    if options.roofline:
        _check_roofline(options.roofline, options.json)
    if options.list:
        print(table(["Case", "Shape"], [[case.name, suite.format_shape(suite.full_shape(case))] for case in cases]))
        return 0
    if options.shape:
        choices.check_shapes(device, cases, kernel_sets)

    machine = open_machine(device, options.threads)
    seconds = (
        runner.SECONDS[device.type] * (_QUICK_SHARE if options.quick else 1)
        if options.seconds is None
        else options.seconds
    )
    threads = machine.threads if device.type == "cpu" else 0
    report = Report(device.info.device, device.info.name, threads, datetime.date.today().isoformat(), {}, [])
    try:
        for case in _with_progress(cases):
            report.results += runner.measure(machine, case, kernel_sets, seconds * len(kernel_sets), wanted_peer)
            report.versions = versions()
            if options.json:
                report.save(options.json)
    finally:  # an interrupted run still shows what it has
        print(markdown(report))
    if options.shape:
        print(f"\nShapes were changed: {' '.join(options.shape)}")
    if options.roofline:
        draw_roofline(report, options.roofline)
    return int(any(result.failure for result in report.results))


def diagnose(options: Namespace) -> int:
    device = choices.device(options.device)
    (kernel_sets,) = choices.kernel_sets([device], options.kernel_set)
    steps = diagnosis.plan(device, kernel_sets, options.cases)
    sound = diagnosis.Diagnosis(options.out, device, options.threads, options.patience).run(steps, 60 * options.minutes)
    print(f"\nTo report a bug, attach {options.out / 'report.md'}")
    return int(not sound)


def _tables_of(path: Path) -> str:
    """A field of the wrong type shows only when it is used, so the tables are made here too."""
    try:
        return markdown(Report.load(path)).encode().decode()  # JSON can hold halves of characters
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise UsageError(f"{path} is not from `attnkit bench --json`") from None


def tables(options: Namespace) -> int:
    print(*[_tables_of(path) for path in options.reports], sep="\n\n", end="\n\n")
    return 0


def verify(options: Namespace) -> int:
    """With several devices, each runs those of the chosen cases and kernel sets that it has."""
    found = devices() if options.device is None else [choices.device(options.device)]
    checks = [suite.all_checks(each.device.partition(":")[0]) for each in found]
    names = {case.name for case in suite.select([case for own in checks for case in own], options.cases)}
    runs = [
        (each, cases, kernel_sets)
        for each, own, kernel_sets in zip(found, checks, choices.kernel_sets(found, options.kernel_set), strict=True)
        if kernel_sets and (cases := [case for case in own if case.name in names])
    ]
    if not runs:
        raise UsageError(f"no device has both one of these cases and a kernel set of {options.kernel_set!r}")

    failures, rows = [], []
    for each, cases, kernel_sets in runs:
        device = Device(each)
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
