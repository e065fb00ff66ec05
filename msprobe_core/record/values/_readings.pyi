from typing import Any

def read_tensor(
    state: tuple[Any, ...], record: Any, found: list[tuple[str, Any]] | None, produced: bool, tensor: Any, path: str, /
) -> dict[str, Any]: ...
