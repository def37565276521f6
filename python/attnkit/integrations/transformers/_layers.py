"""Finds a model's attention layers by what their code does."""

import inspect
from functools import cache
from types import CodeType
from typing import Any

import torch


@cache
def _calls_to_attention(kind: Any) -> list[CodeType]:
    """The class's methods that look up transformers' attention function."""
    methods = (
        inspect.unwrap(value) for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)
    )
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    return [code for code in codes if "ALL_ATTENTION_FUNCTIONS" in code.co_names]


def attention_layers(model: torch.nn.Module) -> dict[str, Any]:
    """By name. Whole models mention the attention functions too, to check an implementation's name."""
    modules: dict[str, Any] = dict(model.named_modules())
    return {
        name: module
        for name, module in modules.items()
        if not hasattr(module, "set_attn_implementation")
        and hasattr(module, "config")
        and _calls_to_attention(module.__class__)
    }
