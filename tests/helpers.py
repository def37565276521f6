"""What tests of every operator share. Inputs are made on the host, so that each back end gets the same ones."""

import contextlib
import dataclasses
import itertools
import os
import socket
import subprocess
import sys

import pytest
import torch

import attnkit
from attnkit import Cache, Compressor, Format, KeyStream, Layout, MlaWeights, Projection

BF16, FP16, FP32, FP8, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8
PACKED_BYTES = {Format.FP8_V32: 656, Format.FP8_V4: 584, Format.FP8_INDEXER: 132}


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype)


def offsets(lengths, dtype=torch.int32):
    return ints([0, *itertools.accumulate(lengths)], dtype)


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def poisoned(shape, dtype, device="cpu"):
    """All bits set: NaN in every float type, as a float8 code, and as a packed cache's scale."""
    return torch.full(tuple(shape), -1, dtype=getattr(torch, f"int{8 * dtype.itemsize}"), device=device).view(dtype)


def bits(tensor):
    """A host copy as integers, to compare bit for bit."""
    return tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}")).cpu().clone()


def to_device(value, device):
    """Moves the tensors in a record, list, tuple or dict. Unlike Tensor.to, it keeps strides and gaps."""
    if isinstance(value, torch.Tensor) and value.device != device:
        storage = value.untyped_storage().to(device=device)
        moved = torch.empty(0, dtype=value.dtype, device=device)
        return moved.set_(storage, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, Cache | Compressor | KeyStream | MlaWeights | Projection):
        return dataclasses.replace(value, **to_device(vars(value), device))
    if isinstance(value, dict):
        return {name: to_device(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(to_device(item, device) for item in value)
    return value


def empty_cache(
    pages, page_size, heads, width, dtype=BF16, *, layout=Layout.BSND, scale=None, offset=False, rope=0, rope_dtype=BF16
):
    """A poisoned cache of `width` channels, of which the last `rope` are stored apart. Its pages have gaps between.

    `dtype` is a torch type or a packed Format. `scale` is None, "tensor", "head", "channel" or "token"; the fixed
    ones suit standard normal values and are no powers of two.
    """

    def storage(channels, element):
        strip = min(32 // element.itemsize, channels & -channels)
        shape = {
            Layout.BSND: (page_size, heads, channels),
            Layout.BNSD: (heads, page_size, channels),
            Layout.NZ: (heads, channels // strip, page_size, strip),
        }[layout]
        size = page_size * heads * channels
        return poisoned((pages, size + 64), element)[:, :size].unflatten(1, shape)

    if isinstance(dtype, Format):
        return Cache(
            storage(PACKED_BYTES.get(dtype) or dtype.row_bytes(width), torch.uint8), format=dtype, layout=layout
        )
    codes = width - rope
    step = 0.037 if dtype == INT8 else 0.0123
    scales = {
        None: lambda: None,
        "tensor": lambda: step,
        "head": lambda: step * (1 + torch.rand(heads)),
        "channel": lambda: step * (1 + torch.rand(heads, codes)),
        "token": lambda: poisoned((pages, page_size, heads), FP32),
    }
    return Cache(
        storage(codes, dtype),
        layout=layout,
        scale=scales[scale](),
        offset=torch.randint(-9, 10, (heads, codes), dtype=torch.int32) if offset else None,
        rope=storage(rope, rope_dtype) if rope else None,
    )


def shuffled_table(lengths, page_size):
    """A page table whose spare entries are -1, and the pages that its cache needs. Page 0 is nobody's."""
    counts = [-(-length // page_size) for length in lengths]
    order = (torch.randperm(sum(counts) + 1) + 1).int()
    table = torch.full((len(lengths), max(counts, default=0) + 1), -1, dtype=torch.int32)
    for row, pages in zip(table, order[:-1].split(counts), strict=True):
        row[: len(pages)] = pages
    return table, sum(counts) + 2


def slots_of(table, lengths, page_size):
    """The slots of each request's keys, one request after another."""
    positions = torch.arange(table.shape[1] * page_size)
    slots = table.long()[:, positions // page_size] * page_size + positions % page_size
    return slots[positions < ints(lengths)[:, None]]


@contextlib.contextmanager
def refused(argument, match=None, *, untouched=()):
    """The block must raise an ArgumentError that names `argument`, and leave the `untouched` tensors as they were."""
    before = [bits(tensor) for tensor in untouched]
    with pytest.raises(attnkit.ArgumentError, match=match) as caught:
        yield
    assert caught.value.argument == argument, str(caught.value)
    for tensor, old in zip(untouched, before, strict=True):
        assert torch.equal(bits(tensor), old), f"{caught.value}, but it had already written"


def torchrun(ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*launcher, *address, *command], env=os.environ | loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    return done.stdout
