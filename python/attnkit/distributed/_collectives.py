"""Everything that travels between ranks. Each function is one collective that both gloo and NCCL have."""

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None

_ALIGNMENT = 4  # elements; each rank's first array then suits 16-byte loads


def gather(own: torch.Tensor, group: Group) -> torch.Tensor:
    """Every rank's array, stacked."""
    stacked = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(stacked), own.contiguous(), group)
    return stacked


def exchange(arrays: list[torch.Tensor], group: Group) -> list[torch.Tensor]:
    """Sends row r of each array of 4-byte elements to rank r, and returns the arrays with row r from rank r.

    If the arrays have one row, it goes to every rank.
    """
    rows = [array.flatten(1).view(torch.int32) for array in arrays]
    sizes = [row.shape[1] for row in rows]
    padding = rows[0].new_zeros((len(rows[0]), _ALIGNMENT - sum(sizes) % _ALIGNMENT))
    sent = torch.cat([*rows, padding], dim=1)
    if len(sent) == 1:
        received = gather(sent[0], group)
    else:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
    parts = received[:, : sum(sizes)].split(sizes, dim=1)
    return [part.view(like.dtype).unflatten(1, like.shape[1:]) for part, like in zip(parts, arrays, strict=True)]
