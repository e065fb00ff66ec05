"""What a setting's value means, and the form in which it may be written into a pack."""

import re
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any

from msprobe_core.config_check.shell.state import is_resolved, unset_name
from msprobe_core.errors import MsprobeError
from msprobe_core.io.free_text import conceal, digest, is_digest, is_setting
from msprobe_core.io.yaml_files import load_yaml

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_WORDS: dict[str, Hashable] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null"), None),
    **{spelling: name for short, name in DTYPES.items() for spelling in (short, name, f"torch.{name}")},
}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?"
_UNSET = re.compile(r"<unset:\$\w+>")
_IN_KEY = re.compile(r"<text:[0-9a-f]{12}>|[^\s._:()#-]+")
_KEY_WORD = re.compile(
    r"[a-z]{0,15}\d{0,4}|[a-z]{1,12}\d{1,2}[a-z]{1,12}\d{0,2}|\d{1,2}[a-z]{1,4}"
    r"|[A-Z]{1,16}\d{0,2}|[A-Z]?[a-z]{2,15}([A-Z][a-z]{2,14}){0,3}\d{0,2}"
)
# The keys under such a section are the secrets themselves, or the people who own them.
_CREDENTIALS = re.compile(
    r"(?<![a-z])((api|access|secret)[_-]?(key|token)s?|secrets?|passwords?|credentials|logins|users|accounts)\.",
    re.IGNORECASE,
)


def meaning(value: Any) -> Hashable:
    """Equal for `1e-4` and `0.0001`, `True` and `true`, `0.9 0.95` and `[0.9, 0.95]`. Other text counts as it is."""
    value = _structure(value) if isinstance(value, str) else value
    if isinstance(value, Mapping):
        return frozenset((str(key), meaning(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        items = tuple(map(meaning, value))
        return items[0] if len(items) == 1 and isinstance(items[0], Decimal) else items
    text = str(value)
    return Decimal(text) if re.fullmatch(_NUMBER, text, re.ASCII) else _WORDS.get(text.lower(), text)


def conceal_setting(value: Any, section: str = "") -> Any:
    """JSON data in which all that is not plainly a setting is a digest. Concealing twice changes nothing."""
    # Groups of digits with spaces between them may be a card's or a telephone's number.
    if isinstance(value, str) and not is_setting(value) and not re.fullmatch(r"[\d +]+", value):
        value = _structure(value)
    if isinstance(value, Mapping):
        concealed = conceal if _CREDENTIALS.search(section) else conceal_name
        return {concealed(str(key)): conceal_setting(item, f"{section}{key}.") for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [conceal_setting(item, section) for item in value]
    if isinstance(value, bool | float | None) or (isinstance(value, int) and is_setting(str(value))):
        return value
    text = str(value)
    if name := unset_name(text):
        return f"<unset:{name}>"
    return text if _UNSET.fullmatch(text) else conceal(text)


def conceal_name(key: str) -> str:
    """A key stays readable if it is made of words. A path, a URL or a token may be a key too."""
    if section := _CREDENTIALS.search(key):
        key = key[: section.end()] + conceal(key[section.end() :])
    parts = _IN_KEY.findall(key)
    is_plain = all(is_digest(part) or _KEY_WORD.fullmatch(part) or is_setting(part) for part in parts)
    return key if is_plain else digest(key)


def is_known(value: Any) -> bool:
    """False if a script's value holds something that only a run could tell."""
    return all(map(is_known, value)) if isinstance(value, list) else is_resolved(str(value))


def _structure(text: str) -> Any:
    """The list or mapping that the text spells, or else the text."""
    if re.fullmatch(rf"{_NUMBER}(,? {_NUMBER})+|[\w.+-]+(,[\w.+-]+)+", text):
        return re.split(", | |,", text)
    if re.fullmatch(r"\([^()]*,[^()]*\)", text):
        return _parsed(f"[{text[1:-1]}]", text)
    return _parsed(text, text) if re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL) else text


def _parsed(flow: str, text: str) -> Any:
    if re.search(r"[#&*!]", flow):  # YAML would drop comments, anchors and tags
        return text
    try:
        parsed = load_yaml(flow, "a value")
    except MsprobeError:
        return text
    # YAML takes all of `{some text}` or `{key:text}` for a key without a value, and keys stay readable.
    return parsed if _count_nulls(parsed) <= len(re.findall(r"\bnull\b", flow)) else text


def _count_nulls(value: Any) -> int:
    if isinstance(value, Mapping | list):
        return sum(map(_count_nulls, value.values() if isinstance(value, Mapping) else value))
    return int(value is None)
