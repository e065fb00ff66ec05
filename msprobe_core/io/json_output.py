"""JSON of results, whose names and paths may hold any text."""

import json
from typing import Any

import msgspec


def encode_json(data: Any, indent: int | None = None) -> bytes:
    """NaN and Inf become null."""
    try:
        text = msgspec.json.encode(data)
    except UnicodeEncodeError:  # half of a surrogate pair in a name or a path
        plain = json.loads(json.dumps(msgspec.to_builtins(data)), parse_constant=lambda _: None)
        return json.dumps(plain, indent=indent).encode()
    return text if indent is None else msgspec.json.format(text, indent=indent)
