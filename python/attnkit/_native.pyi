from typing import Any

bench: Any

# Each operator as f(arguments, stage, from_torch). python/binding/module.cpp describes it.
operators: Any
# Each operator's arguments, from src/ops/signatures.h.
tables: dict[str, list[tuple[str, str, int, Any]]]
# The channels and the bytes of each packed format's smallest row.
format_blocks: tuple[tuple[int, int], ...]

def row_bytes(format: int, channels: int) -> int: ...
def devices() -> list[tuple[str, str, list[str]]]: ...
def torch_is_watching() -> bool: ...
def layout_of(array: Any) -> tuple[tuple[int, ...], str]: ...
