"""Questions about a call: where it can run, which kernel it gets, what memory it needs, and its plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import empty
from ._types import ArgumentError, Array, CallInfo, Context, DeviceInfo

_DESCRIBE, _PLAN = 1, 2  # attnkit::Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class _StagedContext(Context):
    stage: int
    on_result: Callable[[str, int, int], None]


def _run_stage(stage: int, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInfo:
    results: list[CallInfo] = []
    context = _StagedContext(
        **vars(kwargs.get("context") or Context()), stage=stage, on_result=lambda *info: results.append(CallInfo(*info))
    )
    operator(*args, **{**kwargs, "context": context})
    return results[0]


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU that this build can use."""
    return [DeviceInfo(device, name, tuple(kernel_sets)) for device, name, kernel_sets in _native.devices()]


def describe(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CallInfo:
    """The kernel, workspace and plan size of `operator(*args, **kwargs)`. No array's memory is read or written."""
    return _run_stage(_DESCRIBE, operator, args, kwargs)


def make_plan(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Array:
    """Plans the attention call `operator(*args, **kwargs)`, reading only its lengths.

    Pass the result as `plan=` to every call with the same lengths, shapes and windows. If this call is given a `plan`,
    that one is refilled in place, which a CUDA graph can capture.
    """
    if kwargs.get("plan") is None:
        size = describe(operator, *args, **kwargs).plan_size
        if size == 0:
            raise ArgumentError("make_plan", "operator", "takes no plan")
        kwargs["plan"] = empty("make_plan", args[0] if args else kwargs["q"], (size,), "int32")
    _run_stage(_PLAN, operator, args, kwargs)
    return kwargs["plan"]
