"""Pins the public Python names and signatures, and the command's options. tests/cpp/surface_test.cpp pins C++'s.

A line of public_surface.txt may gain an optional argument at its end, and may otherwise neither change nor go. After an
addition, `python tests/test_public_surface.py` writes the file again.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import typing
from pathlib import Path

import attnkit
from attnkit.__main__ import _parser

PINNED = Path(__file__).with_name("public_surface.txt")


def public_modules():
    root = Path(attnkit.__file__).parent
    paths = [path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py")]
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    return [importlib.import_module(name) for name in sorted(names) if "._" not in name]


def signature(function):
    """Without annotations, which Python versions print differently."""
    parameters = [given.replace(annotation=given.empty) for given in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def entries(name, value):
    if typing.is_typeddict(value):
        yield from (f"{name}[{key!r}]" for key in sorted(value.__annotations__))
    elif isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif value is typing.Any:
        yield name
    elif inspect.isclass(value):
        arguments = signature(value) if dataclasses.is_dataclass(value) or "__init__" in vars(value) else ""
        yield f"{name}{arguments}: {value.__base__.__name__}"
        for member in sorted(vars(value)):
            if not member.startswith("_") and inspect.isroutine(method := getattr(value, member)):
                yield f"{name}.{member}{signature(method)}"
    else:
        yield f"{name}{signature(value)}"


def command_line():
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions:
            yield f"$ attnkit {name} {'|'.join(action.option_strings) or action.metavar}"


def surface():
    for module in public_modules():
        yield module.__name__
        for name in sorted(getattr(module, "__all__", [])):
            yield from entries(f"{module.__name__}.{name}", getattr(module, name))
    yield from command_line()


def test_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_every_public_module_says_what_it_exports():
    containers = ["attnkit.compat", "attnkit.compat.flash_attn.layers", "attnkit.integrations"]
    assert [module.__name__ for module in public_modules() if not hasattr(module, "__all__")] == containers


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
