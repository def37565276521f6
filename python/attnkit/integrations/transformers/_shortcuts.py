"""When a shortcut may stand in for a model's code: the code is known to the letter, and nothing is attached to it."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.modules import module as every_module

ACCELERATED = "attnkit_accelerated"


def is_accelerated(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == ACCELERATED


def source_of(module: Any) -> Any:
    """The file of the model's code."""
    return inspect.getmodule(type(module))


def override(module: Any, name: str, function: Callable[..., Any], *args: Any) -> None:
    """Makes `function(module, *args, ...)` a method of this one object, unless it already has one of its own."""
    if name not in vars(module):
        method = partial(function, module, *args)
        method.__signature__ = inspect.signature(getattr(module, name))  # type: ignore[attr-defined]
        setattr(module, name, method)


def is_ours(method: Any) -> bool:
    return isinstance(method, partial) and method.func.__module__.startswith(__package__)


@cache
def fingerprint(*functions: Any) -> str:
    """A digest of the functions' statements. It is empty if their source is not to be had, or is not the libraries'."""
    statements: list[str] = []
    for function in functions:
        if hasattr(function, "kernel_layer_name"):  # the module that `kernels` makes of a function that it can replace
            function = inspect.getclosurevars(function.forward).nonlocals.get("func")
        innermost = inspect.unwrap(function, stop=lambda wrapper: not _is_the_libraries(wrapper))
        if not _is_the_libraries(innermost):
            return ""
        try:
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(innermost))).body[0]
        except OSError:
            return ""
        statements += map(ast.unparse, definition.body[ast.get_docstring(definition) is not None :])
    return hashlib.sha256("\n".join(statements).encode()).hexdigest()[:12]


def _is_the_libraries(function: Any) -> bool:
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("transformers.", "torch.", "kernels."))


def attachment(module: torch.nn.Module) -> str | None:
    """What would be left out if `module` were not called."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a hook"
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return "has a hook, as every module does"
    if "forward" in vars(module):
        return "has a patched forward"
    return None


def why_not_a_matrix(linear: Any) -> str | None:
    """Adapters, quantisers, parametrisations and shards wrap a layer or its weight."""
    if type(linear) is not torch.nn.Linear or not _is_the_libraries(torch.nn.Linear.forward):
        return f"is a {type(linear).__module__}.{type(linear).__name__}"
    if type(linear.weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"has a {type(linear.weight).__name__} as its weight"
    return None if linear.bias is None else "has a bias"
