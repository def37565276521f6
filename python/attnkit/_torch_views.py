"""Keeps torch.compile from misplacing a write to a view, as torch 2.11 to 2.16 do in the ways below."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ._types import ArgumentError

_WRITER = "attnkit_writer"


def guard_view(written: torch.Tensor, name: str, argument: str) -> None:
    """An operator, so that it runs twice: as Dynamo traces, and in functionalisation, once all inputs are known."""
    if isinstance(written, FakeTensor):
        vars(written.untyped_storage())[_WRITER] = name, argument
    if not isinstance(written, FunctionalTensor):
        return
    _refuse_shared_inputs()
    base = written._inference_mode_base if torch.is_inference_mode_enabled() else written._base
    if base is None:
        return
    if base.storage_offset() != 0:  # torch counts it twice
        problem = "is a view of an input that is itself a slice, so torch would misplace the write"
        raise ArgumentError(name, argument, f"{problem}: pass the whole array to the compiled function")
    offset: Any = written.storage_offset()
    if not isinstance(offset, int):  # torch lowers it as 0
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)  # makes it a constant of this graph


def _refuse_shared_inputs() -> None:
    """torch rebuilds such inputs from a copy of their storage, at the offsets of the first call, and guards none."""
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
    owners: dict[int, FakeTensor] = {}
    for each in getattr(getattr(mode, "shape_env", None), "tracked_fakes", None) or ():
        if not isinstance(each.fake, FakeTensor) or getattr(each.source, "member", "") == "_base":
            continue
        storage = each.fake.untyped_storage()
        if (writer := vars(storage).get(_WRITER)) and owners.setdefault(id(storage), each.fake) is not each.fake:
            problem = (
                "shares its storage with another input of the compiled function, so torch would misplace the write"
            )
            raise ArgumentError(
                writer[0], writer[1], f"{problem}: pass the whole array, and take the views inside the function"
            )
