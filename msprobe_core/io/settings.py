"""Turn what users wrote into typed settings: lenient about form, strict about meaning."""

from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from msprobe_core.errors import MsprobeError, did_you_mean

Settings = TypeVar("Settings", bound=msgspec.Struct)


def parse_settings(written: Any, kind: type[Settings], where: str) -> Settings:
    """Validate `written` as a `kind`. `where` names its origin in messages.

    Keys and choices may be in any letter case, a single value stands for a list of one, and null means the default.
    A `ValueError` from a `__post_init__` becomes the message.
    """
    tidy = _tidy(written, inspect.type_info(kind), where, "")
    try:
        return msgspec.convert(tidy, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise MsprobeError(f"{where}: {key.rstrip('`') + ': ' if key else ''}{problem.rstrip('.')}.") from None


def choose(word: Any, choices: Any, what: str) -> str:
    """The choice that `word` spells, in any letter case."""
    for choice in choices:
        if str(word).strip().lower() == str(choice).lower():
            return choice
    raise MsprobeError(
        f"{what} cannot be {word!r}.{did_you_mean(str(word), map(str, choices))}"
        f" The choices are {', '.join(map(str, choices))}."
    )


def by_lower_case(written: dict[Any, Any], where: str) -> dict[str, Any]:
    """The same items under keys in lower case. Two spellings of a key must agree."""
    lowered: dict[str, Any] = {}
    for key, value in written.items():
        if lowered.setdefault(str(key).strip().lower(), value) not in [value]:
            raise MsprobeError(f"{where} gives {key!r} twice, with different values. Keep one of them.")
    return lowered


def _tidy(value: Any, info: inspect.Type, where: str, key: str) -> Any:
    if isinstance(info, inspect.UnionType):
        kinds = [kind for kind in info.types if not isinstance(kind, inspect.NoneType)]
        return _tidy(value, kinds[0], where, key) if len(kinds) == 1 else value
    if isinstance(info, inspect.LiteralType):
        return choose(value, info.values, f"{where}: {key}")
    if isinstance(info, inspect.ListType):
        items = value if isinstance(value, list | tuple | range) else [value]
        return [_tidy(item, info.item_type, where, key) for item in items]
    if isinstance(info, inspect.StructType):
        return _tidy_struct(value, info, where, key)
    if isinstance(info, inspect.IntType) and isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)  # with any leading zeros
    if isinstance(info, inspect.StrType) and type(value) is int:
        return str(value)
    return value


def _tidy_struct(value: Any, info: inspect.StructType, where: str, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MsprobeError(f'{where}: {key or "the content"} must be keys with values, such as {{"key": 1}}.')
    fields = {field.encode_name.lower(): field for field in info.fields}
    tidy = {}
    by_lower_case(value, where)
    for name, item in value.items():
        field = fields.get(str(name).strip().lower())
        path = f"{key}.{name}" if key else str(name)
        if field is None:
            known = [field.encode_name for field in info.fields]
            hint = did_you_mean(str(name), known) or f" The keys are {', '.join(known)}."
            raise MsprobeError(f"{where}: unknown key {path!r}.{hint}")
        if item is not None:
            tidy[field.encode_name] = _tidy(item, field.type, where, path)
    return tidy
