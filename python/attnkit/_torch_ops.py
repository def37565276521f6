"""Registers the operators under `torch.ops.attnkit`. Like the C++ functions, they fill arrays that the caller made."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from . import _native
from ._arrays import NO_GRADIENTS, records_gradients
from ._stages import DESCRIBE, PLAN, StagedContext, run_stage
from ._torch_schemas import SIGNATURES, rebuild
from ._types import ArgumentError, Context

_CONTEXT_FIELDS = tuple(field.name for field in fields(Context))


@dataclass(frozen=True, eq=False, kw_only=True)
class _PlanRequest(Context):
    """Turns an attention call into its `plan_` operator, whose result joins `plans`."""

    plans: list[torch.Tensor]


def _record(name: str, /, **arguments: Any) -> None:
    """What `_native.<name>(**arguments)` does, in a form that torch can record."""
    signature, context = SIGNATURES[name], arguments.get("context")
    if isinstance(context, StagedContext):  # `describe` returns no tensor, so no graph can hold it
        getattr(_native, name)(**arguments)
        return
    flat: dict[str, Any] = {}
    for argument, value in arguments.items():
        if argument not in signature.parts:
            raise TypeError(f"{name}() got an unexpected keyword argument '{argument}'")
        if value is not None:
            signature.parts[argument].flatten(value, flat)
    for argument in signature.written:
        if argument in flat:
            torch.ops.attnkit._guard_view.default(flat[argument], name, argument)
    operands = [flat.pop(operand, None) for operand in signature.operands]
    if not isinstance(context, _PlanRequest):
        getattr(torch.ops.attnkit, name).default(*operands, **flat)
    elif "plan" in signature.parts:
        flat.pop("context_workspace", None)  # planning needs none
        context.plans.append(getattr(torch.ops.attnkit, f"plan_{name}").default(*operands, **flat))
    else:
        raise ArgumentError("make_plan", "operator", "takes no plan")


RECORDED = SimpleNamespace(**{name: partial(_record, name) for name in SIGNATURES})


def plan_through_torch(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    context = kwargs.get("context") or Context()
    request = _PlanRequest(**{field: getattr(context, field) for field in _CONTEXT_FIELDS}, plans=[])
    operator(*args, **{**kwargs, "context": request})
    given: torch.Tensor | None = kwargs.get("plan")
    return request.plans[0] if given is None else given.copy_(request.plans[0])


def _given(name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    flat = dict(zip(SIGNATURES[name].operands, operands, strict=True)) | options
    return {argument: value for argument, value in flat.items() if value is not None}


def _run(name: str, /, *operands: Any, **options: Any) -> None:
    getattr(_native, name)(**rebuild(SIGNATURES[name].parts, _given(name, operands, options)))


def _fake_run(name: str, /, *operands: Any, **options: Any) -> None:
    """There is no result to describe, and shapes are checked when the call runs."""
    for argument, value in _given(name, operands, options).items():
        if any(map(records_gradients, value if isinstance(value, list) else [value])):
            raise ArgumentError(name, argument, NO_GRADIENTS)


def _plan(name: str, /, *operands: Any, **options: Any) -> torch.Tensor:
    """A new plan, of the size of `plan` if there is one."""
    operator, arguments = getattr(_native, name), rebuild(SIGNATURES[name].parts, _given(name, operands, options))
    shape = arguments["plan"].shape if "plan" in arguments else run_stage(DESCRIBE, operator, (), arguments).plan_size
    plan: torch.Tensor = arguments["q"].new_zeros(shape, dtype=torch.int32)
    run_stage(PLAN, operator, (), arguments | {"plan": plan})
    return plan


def _fake_plan(q: torch.Tensor, /, *operands: Any, plan: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    return q.new_empty([torch.library.get_ctx().new_dynamic_size()] if plan is None else plan.shape, dtype=torch.int32)


def _guard_view(written: torch.Tensor, name: str, argument: str) -> None:
    """Keeps torch from misplacing a view that a graph takes and an operator writes, such as `pool[:, 1]`.

    torch 2.11 to 2.16 lower such a view's offset as 0 if it is symbolic, and count that of its base twice. This is an
    operator so that it runs during functionalisation, when views of a graph's inputs can be told from the inputs.
    """
    if not isinstance(written, FunctionalTensor):
        return
    base = written._inference_mode_base if torch.is_inference_mode_enabled() else written._base
    if base is None:
        return
    if base.storage_offset() != 0:
        problem = (
            "is a view of an input that is itself a slice, which torch would compile to a write in the wrong place"
        )
        raise ArgumentError(name, argument, f"{problem}: pass the view to the compiled function, or the whole array")
    offset: Any = written.storage_offset()
    if not isinstance(offset, int):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)  # makes it a constant of this graph


def _register(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkit::{name}", fake, lib=_LIBRARY)


_LIBRARY = torch.library.Library("attnkit", "DEF")
_LIBRARY.define("_guard_view(Tensor written, str name, str argument) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("_guard_view", _guard_view, "CompositeImplicitAutograd")
for _name, _signature in SIGNATURES.items():
    _register(_name, _signature.schema(), partial(_run, _name), partial(_fake_run, _name))
    if "plan" in _signature.parts:
        _register(f"plan_{_name}", _signature.schema(plans=True), partial(_plan, _name), _fake_plan)
