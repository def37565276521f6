"""What the options choose on this machine. Anything that it lacks is a UsageError, before a case is run."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from .._calls import describe, devices
from .._types import Context, DeviceError, DeviceInfo
from .case import Case, Workload
from .device import Device
from .runner import explain
from .suite import UsageError, format_shape

# The libraries that the cases' peers are named after, and the modules that each needs.
PEERS = {
    "cpu": {"torch": ["torch"], "onnxruntime": ["onnxruntime", "onnx", "torch"]},
    "cuda": {"torch": ["torch"], "torch.compile": ["torch"], "cuDNN": ["torch"], "FlashMLA": ["flash_mla", "torch"]},
}


def device(name: str | None) -> DeviceInfo:
    """The first GPU by default, or else the CPU."""
    found = devices()
    if name is None:
        return found[min(1, len(found) - 1)]
    for info in found:
        if name in (info.device, info.device.partition(":")[0]):
            return info
    hint = " (a GPU needs a build with nvcc, a driver, and compute capability 8.0 or later)" * name.startswith("cuda")
    raise UsageError(f"there is no device {name!r}, only {', '.join(info.device for info in found)}{hint}")


def kernel_sets(found: Sequence[DeviceInfo], chosen: str) -> list[list[str]]:
    """Those of each device. A name must belong to one of the devices."""
    if chosen in ("best", "all"):
        return [list(info.kernel_sets[: 1 if chosen == "best" else None]) for info in found]
    names = dict.fromkeys(chosen.split(","))
    available = dict.fromkeys(name for info in found for name in info.kernel_sets)
    if unknown := [name for name in names if name not in available]:
        owner = found[0].device if len(found) == 1 else "this machine"
        raise UsageError(f"{owner} has no kernel set {unknown[0]!r}, only {', '.join(available)}")
    return [[name for name in names if name in info.kernel_sets] for info in found]


def _absent(modules: Sequence[str]) -> list[str]:
    return [module for module in modules if not importlib.util.find_spec(module)]


def absent_peers(device_type: str) -> list[str]:
    return [name for name, modules in PEERS[device_type].items() if _absent(modules)]


def _begins(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), f"{pattern.lower()}*")


def peers(device: Device, cases: Sequence[Case], chosen: str) -> Callable[[str], bool]:
    """Whether to time a peer. A pattern matches the start of "library/variant"."""
    if chosen.lower() == "none":
        return lambda _: False
    patterns, libraries = chosen.split(","), PEERS[device.type]
    for pattern in patterns if chosen != "*" else ():
        library, _, variant = pattern.partition("/")
        absent = [_absent(modules) for name, modules in libraries.items() if library and _begins(name, library)]
        if not absent:
            raise UsageError(f"--peers has {pattern!r}, expected 'none' alone, or some of {', '.join(libraries)}")
        if all(absent):
            raise UsageError(f"--peers has {pattern!r}, but {absent[0][0]} is not installed")
        # Only a case's workload knows its variants.
        variants = (name for case in cases if not case.baseline for name in _built(device, case).peers)
        if variant and not any(_begins(name, pattern) for name in variants):
            raise UsageError(f"--peers has {pattern!r}, but none of the cases has that variant")
    return lambda name: any(_begins(name, pattern) for pattern in patterns)


def _built(device: Device, case: Case, kernel_sets: Sequence[str] = ()) -> Workload:
    """A case's inputs, once the operators have accepted their shapes on each of `kernel_sets`."""
    try:
        workload = case.build(device, **case.shape)
        for call, kernel_set in itertools.product(workload.calls, kernel_sets):
            describe(call.operator, *call.args, **call.kwargs, context=Context(kernel_set=kernel_set))
    except DeviceError:
        raise
    except Exception as error:
        raise UsageError(f"{case.name} cannot take {format_shape(case.shape)}: {explain(error)}") from None
    return workload


def check_shapes(device: Device, cases: Sequence[Case], kernel_sets: Sequence[str]) -> None:
    """Which numbers go together is the operators' rule, so they are asked. No call runs."""
    for case in cases:
        for each in filter(None, (case, case.baseline)):
            _built(device, each, kernel_sets)
