from collections.abc import Callable
from typing import Any

bench: Any

def devices() -> list[tuple[str, str, list[str]]]: ...

# Each operator takes its arguments, outputs included, by keyword.
def __getattr__(operator: str) -> Callable[..., None]: ...
