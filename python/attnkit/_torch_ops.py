"""Registers the operators under `torch.ops.attnkit`. Like the C++ functions, they fill arrays that the caller made."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ._arrays import NO_GRADIENTS, Result, records_gradients
from ._dispatch import DESCRIBE, OPERATORS, PLAN, RUN, plan_directly
from ._torch_schemas import SIGNATURES, rebuild
from ._torch_views import guard_view
from ._types import ArgumentError, CallInfo

_NO_TANGENTS = "has a tangent, but attnkit has no forward-mode derivative: detach it"


def record(name: str, arguments: dict[str, Any]) -> None:
    """Runs an operator through torch's dispatcher. Each `Result` in `arguments` becomes an array."""
    for argument, value in list(arguments.items()):
        if isinstance(value, Result):
            arguments[argument] = value.allocate(name)
    if (flat := _flatten(name, arguments)) is None:
        OPERATORS[name](arguments, RUN, True)
        return
    signature = SIGNATURES[name]
    for argument, value in flat.items():
        if signature.leaves[argument].written:
            torch.ops.attnkit._guard_view.default(value, name, signature.leaves[argument].path)
    operands = [flat.pop(operand, None) for operand in signature.operands]
    getattr(torch.ops.attnkit, name).default(*operands, **flat)


def record_plan(name: str, arguments: dict[str, Any]) -> Any:
    """Likewise for `make_plan`, which needs no memory for results, and no workspace."""
    for argument, value in list(arguments.items()):
        if isinstance(value, Result) and isinstance(value.like, torch.Tensor):
            shape, dtype = value.layout()
            arguments[argument] = Result(value.like, (), dtype).allocate(name).expand(shape)
    if (flat := _flatten(name, arguments)) is None:
        return plan_directly(name, arguments, True)
    flat.pop("context_workspace", None)
    operands = [flat.pop(operand, None) for operand in SIGNATURES[name].operands]
    plan = getattr(torch.ops.attnkit, f"plan_{name}").default(*operands, **flat)
    return flat["plan"].copy_(plan) if "plan" in flat else plan


def _flatten(name: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by their names in the schema, or None if there is no tensor among them for torch to see."""
    signature = SIGNATURES[name]
    flat: dict[str, Any] = {}
    for argument, value in arguments.items():
        if argument not in signature.parts:
            raise TypeError(f"{name}() got an unexpected keyword argument '{argument}'")
        if value is not None:
            signature.parts[argument].flatten(value, flat)
    has_tensors, foreign = False, None
    for argument, value in flat.items():
        leaf = signature.leaves[argument]
        for item in value if leaf.type == "Tensor[]" else [value]:
            if not leaf.type.startswith("Tensor"):
                _refuse_derivatives(name, leaf.path, item)  # the dispatcher would see only its value
            elif isinstance(item, torch.Tensor):
                has_tensors = True
            else:
                foreign = leaf.path
    if has_tensors and foreign:
        raise ArgumentError(name, foreign, "is no torch tensor, so torch cannot trace or transform this call")
    return flat if has_tensors else None


def _refuse_derivatives(name: str, path: str, value: Any) -> None:
    if records_gradients(value):
        raise ArgumentError(name, path, NO_GRADIENTS)
    if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise ArgumentError(name, path, _NO_TANGENTS)


def _given(name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    flat = dict(zip(SIGNATURES[name].operands, operands, strict=True)) | options
    return {argument: value for argument, value in flat.items() if value is not None}


def _autograd(name: str, operator: Any, keys: Any, /, *operands: Any, **options: Any) -> Any:
    """Sees tensors before a transform or a subclass unwraps them."""
    leaves, given = SIGNATURES[name].leaves, _given(name, operands, options)
    for argument, value in given.items():
        for item in value if isinstance(value, list) else [value]:
            _refuse_derivatives(name, leaves[argument].path, item)
    with torch._C._AutoDispatchBelowAutograd():
        plan = operator.redispatch(keys & torch._C._after_autograd_keyset, *operands, **options)
    if plan is None:
        torch.autograd.graph.increment_version(value for argument, value in given.items() if leaves[argument].written)
    return plan


def _run(name: str, /, *operands: Any, **options: Any) -> None:
    OPERATORS[name](rebuild(SIGNATURES[name].parts, _given(name, operands, options)), RUN, True)


def _fake_run(*operands: Any, **options: Any) -> None:
    """There is no result to describe, and shapes are checked when the call runs."""


def _plan(name: str, /, *operands: Any, **options: Any) -> torch.Tensor:
    """A new plan, of the size of `plan` if there is one."""
    arguments = rebuild(SIGNATURES[name].parts, _given(name, operands, options))
    shape = (
        arguments["plan"].shape
        if "plan" in arguments
        else CallInfo(*OPERATORS[name](arguments, DESCRIBE, True)).plan_size
    )
    plan: torch.Tensor = arguments["q"].new_zeros(shape, dtype=torch.int32)
    OPERATORS[name](arguments | {"plan": plan}, PLAN, True)
    return plan


def _fake_plan(q: torch.Tensor, /, *operands: Any, plan: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    return q.new_empty([torch.library.get_ctx().new_dynamic_size()] if plan is None else plan.shape, dtype=torch.int32)


def _register(name: str, of: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, partial(kernel, of), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, partial(_autograd, of, getattr(torch.ops.attnkit, name).default), "Autograd", with_keyset=True)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")  # torch's fallback needs a result
    torch.library.register_fake(f"attnkit::{name}", fake, lib=_LIBRARY)


_LIBRARY = torch.library.Library("attnkit", "DEF")
_LIBRARY.define("_guard_view(Tensor written, str name, str argument) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
    _LIBRARY.impl("_guard_view", guard_view, _key)
for _name, _signature in SIGNATURES.items():
    _register(_name, _name, _signature.schema(), _run, _fake_run)
    if "plan" in _signature.parts:
        _register(f"plan_{_name}", _name, _signature.schema(plans=True), _plan, _fake_plan)
