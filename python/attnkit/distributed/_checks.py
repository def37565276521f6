"""What a sharded call refuses, beyond what the call on one machine does."""

from typing import Any

import torch

from .._arrays import NO_GRADIENTS, records_gradients
from ..compat._translate import BadArgumentError, check_shape
from ._shard import Tokens


def check_tensor(name: str, given: Any, least_rank: int = 0) -> None:
    if not isinstance(given, torch.Tensor):
        raise BadArgumentError(name, f"is a {type(given).__name__}, but torch.distributed needs a torch tensor")
    if given.ndim < least_rank:
        raise BadArgumentError(name, f"has shape {list(given.shape)}, expected at least {least_rank} axes")
    if records_gradients(given):
        raise BadArgumentError(name, NO_GRADIENTS)


def check_table(name: str, table: Any) -> None:
    """It says which rank holds what, so every stream needs one."""
    check_shape(name, table, "[requests, pages]", None, None)
    check_tensor(name, table)


def check_owners(name: str, tokens: Tokens, found: torch.Tensor, selected: torch.Tensor) -> None:
    """The ranks must have found as many rows between them as each token selects."""
    for token in (found != selected).nonzero()[:1].tolist():
        request, held, wanted = (int(values[tuple(token)]) for values in (tokens.request, found, selected))
        problem = f"gives the ranks {held} keys between them for a query of request {request}, which selects {wanted}"
        raise BadArgumentError(name, f"{problem}: each page must be on one rank, and -1 on the others")
