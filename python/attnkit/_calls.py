"""Questions about a call: where it can run, which kernel it gets, what memory it needs, and its plan."""

from collections.abc import Callable
from typing import Any

from . import _native
from ._arrays import empty, is_traced
from ._stages import DESCRIBE, PLAN, run_stage
from ._types import ArgumentError, Array, CallInfo, DeviceInfo


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU that this build can use."""
    return [DeviceInfo(device, name, tuple(kernel_sets)) for device, name, kernel_sets in _native.devices()]


def describe(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CallInfo:
    """The kernel, workspace and plan size of `operator(*args, **kwargs)`. No array's memory is read or written."""
    return run_stage(DESCRIBE, operator, args, kwargs)


def make_plan(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Array:
    """Plans the attention call `operator(*args, **kwargs)`, reading only its lengths.

    Pass the result as `plan=` to every call with the same lengths, shapes and windows. If this call is given a `plan`,
    that one is refilled in place, which a CUDA graph can capture.
    """
    like = args[0] if args else kwargs.get("q")
    if is_traced(like):
        from ._torch_ops import plan_through_torch

        return plan_through_torch(operator, args, kwargs)
    if kwargs.get("plan") is None:
        size = describe(operator, *args, **kwargs).plan_size
        if size == 0:
            raise ArgumentError("make_plan", "operator", "takes no plan")
        kwargs["plan"] = empty("make_plan", like, (size,), "int32")
    run_stage(PLAN, operator, args, kwargs)
    return kwargs["plan"]
