"""Checks a case, then times it in turn with its peers and the machine's ceilings."""

import random
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._calls import describe, make_plan
from .._types import Array, Context, DeviceError
from .case import Call, Case, Workload
from .device import Device, to_host
from .machine import Machine, Probe, Run

SECONDS = {"cpu": 2.0, "cuda": 0.1}  # to time each case and kernel set, shared with its peers and probes
FEW_MULTIPROCESSORS = 2

_FEWEST_REPEATS, _MOST_REPEATS, _REPEAT_SECONDS = 2, 50, 0.3
_PEER_SLACK = 4  # torch rounds its scores to bfloat16, which we may not
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200
# A peer's variant stops taking turns once it takes this long, and this many times as long as another.
_SLOW_SECONDS, _HOPELESS = 0.1, 4
# On the CPU, a case below both of these is so short that cold code would show in its time, so it rotates among copies.
_SHORT_BYTES, _SHORT_FLOPS, _COPIES = 256 << 20, 2e10, 3


@dataclass
class Result:
    """One case on one kernel set. Times are medians, in seconds."""

    case: str
    shape: dict[str, Any]
    kernel_set: str
    kernels: list[str] = field(default_factory=list)
    failure: str | None = None
    error: float | None = None
    """As a multiple of the tolerance."""
    seconds: float | None = None
    spread: float = 0
    """The interquartile range of the times, as a share of their median."""
    samples: int = 0
    bytes: int = 0
    operations: int = 0
    floor: float = 0
    ceilings: dict[str, float] = field(default_factory=dict)
    """"read" or "copy" in bytes per second, and "float" or "int8" in operations per second."""
    peers: dict[str, float] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    stages: dict[str, float] = field(default_factory=dict)

    def broke_device(self) -> bool:
        return (self.failure or "").startswith(DeviceError.__name__)


class WrongResultError(Exception):
    pass


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def _judge(error: float, limit: float = 1) -> float:
    if not error <= limit:
        raise WrongResultError(f"the error is {error:.3g} times the tolerance")
    return error


class _BoundCalls:
    """Calls with their workspaces and plans, which allocate nothing when they run."""

    def __init__(self, device: Device, calls: Sequence[Call], context: Context) -> None:
        self.kernels: list[str] = []
        self._calls: list[tuple[Call, dict[str, Any], Context]] = []
        for call in calls:
            kwargs = dict(call.kwargs)
            info = describe(call.operator, *call.args, **kwargs, context=context)
            own = replace(context, workspace=device.empty((max(info.workspace_bytes, 1),), "uint8"))
            if info.plan_size:
                kwargs["plan"] = device.empty((info.plan_size,), "int32")
                make_plan(call.operator, *call.args, **kwargs, context=own)
            self.kernels.append(info.kernel)
            self._calls.append((call, kwargs, own))

    def __call__(self, stream: int | None = None) -> None:
        for call, kwargs, context in self._calls:
            call.operator(*call.args, **kwargs, context=replace(context, stream=stream) if stream else context)


def _check(device: Device, workload: Workload, run: Run) -> float:
    for output in workload.outputs:
        device.spoil(output)
    run()
    return _judge(workload.check(*workload.outputs))


def _on_each_set(
    device: Device, case: Case, kernel_sets: Sequence[str], trial: Callable[[Workload, Result], None]
) -> Iterator[Result]:
    """Whatever goes wrong ends up in the results."""
    workload = None
    for kernel_set in kernel_sets:
        result = Result(case.name, dict(case.shape), kernel_set)
        try:
            workload = workload or case.build(device, **case.shape)
            trial(workload, result)
        except Exception as error:
            result.failure = explain(error)
        yield result


def _run_and_check(device: Device, workload: Workload, result: Result, threads: int) -> Run:
    calls = _BoundCalls(device, workload.calls, Context(kernel_set=result.kernel_set, threads=threads))
    result.kernels = calls.kernels
    result.error = max(result.error or 0, _check(device, workload, calls))
    return calls


def verify(device: Device, case: Case, kernel_sets: Sequence[str], threads: int) -> Iterator[Result]:
    """Checks a case on each kernel set. A whole GPU gives each block one tile of it, so it also runs on a sliver."""

    def trial(workload: Workload, result: Result) -> None:
        _run_and_check(device, workload, result, threads)
        if device.type == "cuda":
            try:
                with device.limited_to(FEW_MULTIPROCESSORS):
                    _run_and_check(device, workload, result, threads)
            except Exception as error:
                result.failure = f"{explain(error)} (only on {FEW_MULTIPROCESSORS} multiprocessors)"

    return _on_each_set(device, case, kernel_sets, trial)


def repeat(device: Device, case: Case, kernel_sets: Sequence[str], threads: int) -> Iterator[Result]:
    """Checks a case on each kernel set, and then that it gives the same bits each time, as a race would not."""

    def bytes_of(output: Array) -> Any:
        return to_host(output).reshape(-1).view(np.uint8)

    def trial(workload: Workload, result: Result) -> None:
        run = _run_and_check(device, workload, result, threads)
        first, end = [bytes_of(output).copy() for output in workload.outputs], time.monotonic() + _REPEAT_SECONDS
        while result.samples < (_MOST_REPEATS if time.monotonic() < end else _FEWEST_REPEATS):
            result.samples += 1
            for output in workload.outputs:
                device.spoil(output)
            run()
            run()  # with no wait between them, so that launches which may overlap do
            for index, (output, expected) in enumerate(zip(workload.outputs, first, strict=True)):
                if (changed := bytes_of(output) != expected).any():
                    place = tuple(map(int, np.unravel_index(changed.argmax() // output.dtype.itemsize, output.shape)))
                    problem = f"changed {changed.sum()} bytes of output {index}, the first at {place}"
                    raise WrongResultError(f"repeat {result.samples} {problem}")

    return _on_each_set(device, case, kernel_sets, trial)


class _Race:
    """Contenders that take turns, each from cold caches, so that a machine's drift affects them alike."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._contenders: dict[object, Sequence[Run]] = {}
        self._libraries: dict[object, str] = {}
        self.times: dict[object, list[float]] = defaultdict(list)

    def enter(self, key: object, copies: Sequence[Run], library: str | None = None) -> None:
        self._contenders[key] = copies
        if library:
            self._libraries[key] = library

    def _is_hopeless(self, key: object) -> bool:
        variants = [other for other, library in self._libraries.items() if library == self._libraries.get(key)]
        return any(min(self.times[key]) > max(_HOPELESS * self.median(other), _SLOW_SECONDS) for other in variants)

    def run(self, seconds: float) -> None:
        machine, start = self._machine, time.perf_counter()
        turns, order = list(self._contenders.items()), random.Random(0)
        for finished in range(_MOST_ROUNDS):
            if finished >= _FEWEST_ROUNDS and time.perf_counter() - start > seconds:
                break
            order.shuffle(turns)  # a turn can be some percent slower for what ran just before it
            for key, copies in turns:
                # A GPU is still at this when the next launch arrives, so the host's time is not counted.
                machine.read.run()
                # That also evicts the code and the interpreter. The first of several copies brings them back.
                if len(copies) > 1:
                    copies[0]()
                self.times[key] += [machine.seconds(copy) for copy in copies[1:] or copies]
            turns = [(key, copies) for key, copies in turns if not self._is_hopeless(key)]

    def median(self, key: object) -> float:
        return statistics.median(self.times[key])


def _build(machine: Machine, case: Case) -> list[Workload]:
    first = case.build(machine.device, **case.shape)
    short = machine.device.type == "cpu" and first.bytes < _SHORT_BYTES and first.flops < _SHORT_FLOPS
    return [first, *(case.build(machine.device, **case.shape) for _ in range(_COPIES - 1 if short else 0))]


def _ceilings(machine: Machine, workload: Workload, kernel_set: str) -> dict[str, Probe]:
    probes = {"copy": machine.copy} if workload.copies else {"read": machine.read}
    for name, operations in (("float", workload.flops), ("int8", workload.int8_ops)):
        if operations and (probe := machine.multiply(kernel_set, int8=name == "int8")):
            probes[name] = probe
    return probes


def _enter_ours(
    race: _Race, machine: Machine, copies: list[Workload], baselines: list[Workload], result: Result
) -> None:
    context = Context(kernel_set=result.kernel_set, threads=machine.threads)

    def record(calls: Sequence[Call]) -> Run:
        bound = _BoundCalls(machine.device, calls, context)
        result.kernels = result.kernels or bound.kernels
        bound()  # kernels load on first use, which a graph cannot capture
        return machine.record(bound)

    def checked(workloads: list[Workload]) -> tuple[list[Run], float]:
        runs = [record(workload.calls) for workload in workloads]
        return runs, _check(machine.device, workloads[0], runs[0])

    runs, result.error = checked(copies)
    race.enter(result.kernel_set, runs)
    if baselines:
        race.enter((result.kernel_set, None), checked(baselines)[0])
    for stage in copies[0].stages:
        race.enter((result.kernel_set, stage), [record(copy.stages[stage]) for copy in copies])
    for probe in _ceilings(machine, copies[0], result.kernel_set).values():
        race.enter(probe, [probe.run])


def _enter_peers(
    race: _Race, machine: Machine, copies: list[Workload], wanted: Callable[[str], bool]
) -> dict[str, str]:
    failures = {}
    for name in filter(wanted, copies[0].peers):
        try:
            with warnings.catch_warnings(action="ignore"):
                runs = [machine.record_peer(copy.peers[name]()) for copy in copies]
                outputs = runs[0]()
            if outputs is not None:
                _judge(copies[0].check(*(outputs if isinstance(outputs, tuple) else (outputs,))), _PEER_SLACK)
            race.enter(("peer", name), runs, library=name.partition("/")[0])
        except ModuleNotFoundError:
            continue
        except Exception as error:
            failures[name] = explain(error)
    return failures


def _read_race(race: _Race, machine: Machine, case: Case, workload: Workload, result: Result) -> None:
    kernel_set = result.kernel_set
    low, seconds, high = statistics.quantiles(race.times[kernel_set], n=4)
    result.seconds, result.spread, result.samples = seconds, (high - low) / seconds, len(race.times[kernel_set])
    result.bytes, result.operations = workload.bytes, workload.flops + workload.int8_ops
    rates = {
        name: probe.amount / race.median(probe) for name, probe in _ceilings(machine, workload, kernel_set).items()
    }
    arithmetic = workload.flops / rates.get("float", np.inf) + workload.int8_ops / rates.get("int8", np.inf)
    result.ceilings, result.floor = (
        rates,
        max(workload.bytes / rates["copy" if workload.copies else "read"], arithmetic),
    )
    result.peers = {name: race.median(("peer", name)) for name in workload.peers if ("peer", name) in race.times}
    result.stages = {stage: race.median((kernel_set, stage)) for stage in workload.stages}
    if case.baseline:
        result.baselines = {case.baseline.name: race.median((kernel_set, None))}


def measure(
    machine: Machine, case: Case, kernel_sets: Sequence[str], seconds: float, wanted_peer: Callable[[str], bool]
) -> list[Result]:
    """Times a case on each kernel set, for about `seconds` in all. Whatever goes wrong ends up in the results."""
    results = [Result(case.name, dict(case.shape), kernel_set) for kernel_set in kernel_sets]
    try:
        race, copies = _Race(machine), _build(machine, case)
        baselines = _build(machine, case.baseline) if case.baseline else []
        for result in results:
            try:
                _enter_ours(race, machine, copies, baselines, result)
            except Exception as error:
                result.failure = explain(error)
        if passed := [result for result in results if not result.failure]:
            peer_failures = {} if case.baseline else _enter_peers(race, machine, copies, wanted_peer)
            race.run(seconds)
            for result in passed:
                _read_race(race, machine, case, copies[0], result)
                result.peer_failures = peer_failures
    except Exception as error:
        for result in results:
            result.failure, result.seconds = result.failure or explain(error), None
    return results
