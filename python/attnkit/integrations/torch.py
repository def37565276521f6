"""Importing this registers the operators under `torch.ops.attnkit`. docs/pytorch.md describes them."""

from .. import _torch_ops  # noqa: F401

__all__: list[str] = []
