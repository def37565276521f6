"""Keeps autograd and the compiler out of attention. A model must not be trained as if it had none."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """For code that decides on the host, and so must run anew at each call of a compiled model."""
    return cast(Function, torch.compiler.disable(function))


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[], Any], *inputs: Any) -> Any:
        return function()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError("attnkit is for inference: its attention has no backward pass")


def without_backward(function: Callable[[], Any], inputs: Iterable[Any]) -> Any:
    """`function()`, which reads `inputs` and may run while autograd is on. A backward pass to any of them raises."""
    return _WithoutBackward.apply(function, *inputs) if torch.is_grad_enabled() else function()


def working_type(x: torch.Tensor) -> torch.dtype:
    """That of a product with `x`. Under autocast, norms and rotations leave some operands in float32."""
    device = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
