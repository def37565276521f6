"""Where a call goes: straight to the extension, or through `torch.ops.attnkit` if torch must see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import empty, is_compiling
from ._types import ArgumentError, Array, CallInfo, Context

RUN, DESCRIBE, PLAN = range(3)  # attnkit::Stage

OPERATORS: dict[str, Callable[[dict[str, Any], int, bool], Any]] = vars(_native.operators)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Probe(Context):
    """Stops a call just short of the extension, and keeps its arguments."""

    calls: list[tuple[str, dict[str, Any]]]


def run(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Runs an operator. Returns its arguments, in which each `Result` has become an array."""
    if type(context := arguments.get("context")) is _Probe:
        context.calls.append((name, arguments))
    # torch's dispatcher costs several times what a small call does.
    elif is_compiling() or not OPERATORS[name](arguments, RUN, False):
        from ._torch_ops import record

        record(name, arguments)
    return arguments


def plan_directly(name: str, arguments: dict[str, Any], from_torch: bool) -> Array | None:
    """Fills the call's plan, or a new one. None if torch must see the call."""
    if (plan := arguments.get("plan")) is None:
        if not (info := OPERATORS[name](arguments, DESCRIBE, from_torch)):
            return None
        plan = empty("make_plan", arguments["q"], (CallInfo(*info).plan_size,), "int32")
    return plan if OPERATORS[name](arguments | {"plan": plan}, PLAN, from_torch) else None


def capture(
    asker: str, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """What `operator(*args, **kwargs)` would hand to `run`."""
    probe = _Probe(calls=[])
    operator(*args, **{**kwargs, "context": probe})
    if len(probe.calls) != 1:
        raise ArgumentError(asker, "operator", f"makes {len(probe.calls)} calls with its context, expected one")
    name, arguments = probe.calls[0]
    return name, arguments | {"context": kwargs.get("context")}
