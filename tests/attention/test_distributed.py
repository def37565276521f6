"""Starts real processes with torchrun, on loopback. Each runs the tests of sharded_cases.py as one rank."""

from pathlib import Path

import pytest
import torch
from helpers import randn, torchrun

from attnkit import reference
from attnkit.distributed._attention import merge


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_sharded_calls(ranks, best_backend):
    if ranks == 1 and best_backend.kind != "cuda":
        pytest.skip("one rank is for trying NCCL on a machine with one GPU")
    cases = Path(__file__).with_name("sharded_cases.py")
    options = ["-q", "-x", "-p", "no:cacheprovider", f"--device={best_backend.kind}"]
    assert torchrun(ranks, "-m", "pytest", cases, *options).count(" passed") == ranks


def test_more_ranks_than_one_merge_takes(best_backend):
    outs, lses = randn(131, 2, 3, 8, dtype=torch.float32), torch.randn(131, 2, 3)
    out, lse = merge(list(outs.to(best_backend.device)), list(lses.to(best_backend.device)), None, return_lse=True)
    expected = reference.merge_attention(outs, lses, return_lse=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), tuple(torch.tensor(array).float() for array in expected))
