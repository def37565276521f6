"""Tensors that are not made unless a model's own code uses them.

A mask, the rows of a cache and MLA's expanded keys travel through the model in this form. One that reaches the
attention function untouched still means what it was made to mean, so a shortcut is safe. Any other use gets the real
tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda")),
}
_CONVERSIONS = {Tensor.to, Tensor.type_as}


class Recipe:
    """Says how to make one or more tensors."""

    made: Sequence[Tensor] | None = None

    def make(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def tensors(self) -> Sequence[Tensor]:
        if self.made is None:
            self.made = self.make()
        return self.made

    def lazy(self, part: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Lazy":
        """Stands for `tensors()[part]`."""
        lazy: Lazy = Tensor._make_wrapper_subclass(Lazy, shape, dtype=dtype, device=device)
        lazy.recipe, lazy.part = self, part
        return lazy

    def indexed(self, index: Any) -> Tensor | None:
        """The result of indexing, if that can stay lazy too."""
        return None


class Lazy(Tensor):
    recipe: Recipe
    part: int

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and type(first := args[0]) is Lazy and first.recipe.made is None:
            if func is Tensor.contiguous:
                return first
            if func in _CONVERSIONS:
                empty = torch.empty(0, dtype=first.dtype, device=first.device)
                if func(empty, *args[1:], **kwargs) is empty:
                    return first
            if func is Tensor.__getitem__ and (result := first.recipe.indexed(args[1])) is not None:
                return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def real(x: Tensor) -> Tensor:
    return x.recipe.tensors()[x.part] if type(x) is Lazy else x


Kind = TypeVar("Kind", bound=Recipe)


def untouched(kind: type[Kind], *tensors: Tensor | None) -> Kind | None:
    """The recipe of that kind whose parts `tensors` are, in order, if nothing has used them."""
    recipe = getattr(tensors[0], "recipe", None)
    if not isinstance(recipe, kind) or recipe.made is not None:
        return None
    for part, x in enumerate(tensors):
        if type(x) is not Lazy or x.recipe is not recipe or x.part != part:
            return None
    return recipe
