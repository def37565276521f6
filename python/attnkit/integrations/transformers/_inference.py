"""Keeps autograd and the compiler out of the attention layers. A model must not be trained as if it had none."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..._types import ArgumentError

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """For code that decides on the host, and so must run anew at each call of a compiled model."""
    return cast(Function, torch.compiler.disable(function))


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError("attnkit is for inference: its attention has no backward pass")


def without_backward(function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """`function(*inputs)`, which may run while autograd is on. A backward pass through it raises."""
    if torch.is_grad_enabled():
        return _WithoutBackward.apply(function, *inputs)
    return function(*inputs)


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise ArgumentError("attention", "dropout", f"is {dropout}, but attnkit is for inference: call model.eval()")
