"""Stops a call short of running: attnkit::Stage, which Python keeps out of the public `Context`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._types import CallInfo, Context

DESCRIBE, PLAN = 1, 2


@dataclass(frozen=True, eq=False, kw_only=True)
class StagedContext(Context):
    stage: int
    on_result: Callable[[str, int, int], None]


def run_stage(stage: int, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInfo:
    results: list[CallInfo] = []
    context = StagedContext(
        **vars(kwargs.get("context") or Context()), stage=stage, on_result=lambda *info: results.append(CallInfo(*info))
    )
    operator(*args, **{**kwargs, "context": context})
    return results[0]
