"""Where a call goes once its results are allocated: straight to the extension, or through `torch.ops.attnkit`."""

from typing import Any

from . import _native
from ._arrays import is_traced
from ._types import Array


def operators_for(array: Array) -> Any:
    """`_native`, or its twin that torch can record. Eager calls skip the dispatcher, which costs more than they do."""
    if not is_traced(array):
        return _native
    from ._torch_ops import RECORDED

    return RECORDED
