"""Questions about a call: where it can run, which kernel it gets, what memory it needs, and its plan."""

from collections.abc import Callable
from typing import Any

from . import _native
from ._arrays import is_compiling
from ._dispatch import DESCRIBE, OPERATORS, capture, plan_directly
from ._types import ArgumentError, Array, CallInfo, DeviceInfo

_PLANNED = [name for name, table in _native.tables.items() if any(field[0] == "plan" for field in table)]


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU that this build can use."""
    return [DeviceInfo(device, name, tuple(kernel_sets)) for device, name, kernel_sets in _native.devices()]


def describe(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CallInfo:
    """The kernel, workspace and plan size of `operator(*args, **kwargs)`. No array's memory is read or written."""
    name, arguments = capture("describe", operator, args, kwargs)
    return CallInfo(*OPERATORS[name](arguments, DESCRIBE, True))


def make_plan(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Array:
    """Plans the attention call `operator(*args, **kwargs)`, reading only its lengths.

    Pass the result as `plan=` to every call with the same lengths, shapes and windows. If this call is given a `plan`,
    that one is refilled in place, which a CUDA graph can capture.
    """
    name, arguments = capture("make_plan", operator, args, kwargs)
    if name not in _PLANNED:
        raise ArgumentError("make_plan", "operator", "takes no plan")
    if is_compiling() or (plan := plan_directly(name, arguments, False)) is None:
        from ._torch_ops import record_plan

        return record_plan(name, arguments)
    return plan
