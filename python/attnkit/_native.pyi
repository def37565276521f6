from typing import Any

bench: Any

# Each operator as f(arguments, stage, from_torch). python/binding/module.cpp describes it.
operators: Any
# Each operator's arguments, from src/ops/signatures.h.
tables: dict[str, list[tuple[str, str, int, Any]]]

def devices() -> list[tuple[str, str, list[str]]]: ...
def layout_of(array: Any) -> tuple[tuple[int, ...], str]: ...
