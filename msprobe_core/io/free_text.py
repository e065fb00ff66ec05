"""Free text is written as a digest, which can be compared but not read. Only what is plainly a setting stays in clear.

A value is judged by its form and its words, never by the name that it is stored under: names fail both ways.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.io.portable_paths import with_portable_paths
from msprobe_core.io.setting_words import WORDS

_DIGEST = re.compile(r"<text:[0-9a-f]{12}>")
_ROUNDS = 2000  # about a millisecond for each new text, and for each guess at one
_LONGEST_SETTING = 200
_LONGEST_NAME = 48
_FEWEST_IDS = 5
_LEAST_IDENTIFIER = 10**9
_LARGEST_IDENTIFIER = 10**_LONGEST_SETTING
_LARGEST_AXIS = 8
_MOST_WORDS = 6  # in one item, such as `cosine_with_min_lr`
_MOST_SPACED_ITEMS = 3  # `0.9 0.95` is a setting; more may be a sentence or a card's number

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?[kmgb%]?", re.ASCII | re.IGNORECASE)
_VERSION = re.compile(r"v?\d{1,2}\.\d{1,2}\.\d{1,2}", re.ASCII)
_ITEM = re.compile(r"[^\s,;\[\]()'\"]+")
_JOINED = re.compile(r"[\w.:=+-]+", re.ASCII)
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_EQUATION = re.compile(r"([A-Za-z0-9_,.() ]*)->([A-Za-z0-9_.() ]*)")
_IMPLICIT_EQUATION = re.compile(r"(\.\.\.)?[a-z]{1,4}(, ?(\.\.\.)?[a-z]{1,4})+")
_NAME = re.compile(
    r"_*([A-Za-z][a-z]{0,13}|[A-Z]{1,8})\d{0,2}([_./-]*[A-Z][a-z]{2,13}|[_./-]+([A-Za-z]{1,14}\d{0,2}|\d{1,3}))*_*"
)
_SNAKE_CASE = re.compile(r"_*[a-z]{1,14}([_.]+([a-z]{1,14}|\d{1,3}))*_*")


def conceal(text: str) -> str:
    """The text itself if it is plainly a setting, else its digest. Concealing twice changes nothing."""
    return text if is_setting(text) else digest(text)


def conceal_key(key: str) -> str:
    """As `conceal`, for a mapping's key. A name such as `my_side_output` stays, whatever its words."""
    return key if is_name(key) and ("_" in key or "." in key) else conceal(key)


def conceal_name(text: str) -> str:
    """As `conceal`, where a name is expected: an operator's argument, or the key of a tensor. Any short name stays."""
    return text if len(text) <= _LONGEST_NAME and _NAME.fullmatch(text) else conceal(text)


def conceal_sequence(items: Sequence[Any]) -> Any:
    """A list with its texts and identifiers concealed, or one digest in place of what may be token ids."""
    if may_be_token_ids(items):
        return digest(repr(list(items)))
    return [conceal(str(item)) if isinstance(item, str) or may_identify(item) else item for item in items]


def conceal_identifiers(value: Any) -> Any:
    """A long integer, or a list that holds one, as it is recorded. Any other value stays as it is."""
    if isinstance(value, list) and any(map(may_identify, value)):
        return conceal_sequence(value)
    return conceal(str(value)) if may_identify(value) else value


def may_identify(value: Any) -> bool:
    """Whether it is an integer like an account's or a telephone's number: too long for a size, not round, no limit."""
    if type(value) is not int or not _LEAST_IDENTIFIER <= value < _LARGEST_IDENTIFIER:
        return False
    return not (is_setting(str(value)) or is_setting(str(value + 1)))


def may_be_token_ids(items: Sequence[Any]) -> bool:
    """Of a list of integers, or of such lists. Sizes are mostly round, axes are small, and offsets are in order."""
    if items and type(items[0]) is list and all(type(row) is list for row in items):
        items = [item for row in items for item in row]
    if len(items) < _FEWEST_IDS or any(type(item) is not int for item in items):
        return False
    irregular = sum(item > _LARGEST_AXIS and item % 8 != 0 for item in set(items))
    return irregular > 2 and list(items) != sorted(items)


def conceal_values(content: Any) -> Any:
    """JSON data with each text concealed. The keys stay: they name the settings."""
    if isinstance(content, Mapping):
        return {key: conceal_values(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [conceal_values(item) for item in content]
    if isinstance(content, bool | int | float | None):
        return content
    return conceal(str(content))


@lru_cache(maxsize=16384)
def digest(text: str) -> str:
    """The same in every run and release. A digest is its own digest, so a text in clear can be compared with one."""
    if is_digest(text):
        return text
    hashed = hashlib.pbkdf2_hmac("sha256", text.encode(errors="backslashreplace"), b"msprobe text", _ROUNDS)
    return f"<text:{hashed[:6].hex()}>"


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def same_text(first: str, second: str) -> bool:
    """Either may be a digest: an older file has the text in clear."""
    return first == second or (is_digest(first) != is_digest(second) and digest(first) == digest(second))


def describe_error(error: BaseException) -> str:
    """For a file. The message of an exception from the user's code may quote any value."""
    if isinstance(error, MsprobeError):
        message = with_portable_paths(str(error))
    elif isinstance(error, OSError) and error.errno:
        message = os.strerror(error.errno)
    else:
        message = conceal(str(error))
    return f"{type(error).__name__}: {message}"


def is_name(text: str) -> bool:
    """Whether it has the form of a variable's name in lower case. `hunter2` and access tokens do not."""
    return len(text) <= _LONGEST_SETTING and _SNAKE_CASE.fullmatch(text) is not None


def is_setting(text: str) -> bool:
    """True for numbers, known words and their compounds (`gelu_new`, `cuda:0`), lists of those, and equations."""
    return len(text) <= _LONGEST_SETTING and _is_short_setting(text)


@lru_cache(maxsize=16384)
def _is_short_setting(text: str) -> bool:
    if _is_equation(text):
        return True
    items = _ITEM.findall(text)
    if len(items) > _MOST_SPACED_ITEMS and text.count(",") < len(items) - 1:
        return False
    return all(_is_number(item) or _VERSION.fullmatch(item) or _is_compound(item) for item in items)


def _is_number(text: str) -> bool:
    """A long integer that is not round may be a PIN, an account or a telephone number."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        return False
    if not match[1].isdigit():
        return True
    digits = match[1]
    return len(digits) <= 5 or len(digits.rstrip("0")) <= 3 or int(digits) % (128 if len(digits) == 6 else 1024) == 0


def _is_compound(item: str) -> bool:
    """Known words, with a few single letters and small numbers among them: `float8_e4m3fn`, `RMSNorm`, `O2`."""
    if not _JOINED.fullmatch(item):
        return False
    parts = []
    for run in re.findall(r"[A-Za-z]+|\d+", item):
        parts += [run] if run.lower() in WORDS else _PART.findall(run)
    numbers = [part for part in parts if part.isdigit()]
    letters = [part for part in parts if part.isalpha() and len(part) == 1]
    words = [part for part in parts if part.isalpha() and len(part) > 1]
    if len(words) > _MOST_WORDS or len(letters) > 2 or len(numbers) > 3:
        return False
    if not words and numbers and (len(item) > 5 or not letters):  # `w8a16` is as long as these get
        return False
    are_sizes = all(len(number) <= 2 or (len(number) <= 4 and int(number) % 32 == 0) for number in numbers)
    return are_sizes and all(word.lower() in WORDS for word in words)


def _is_equation(text: str) -> bool:
    """Of einsum or einops: the result's axes are among the operands', or two operands share an axis."""
    if match := _EQUATION.fullmatch(text):
        operands, result = match.groups()
        is_short = all(len(name) <= 8 for name in re.findall(r"\w+", text))
        return is_short and set(re.findall("[A-Za-z]", result)) <= set(operands)
    if not _IMPLICIT_EQUATION.fullmatch(text):
        return False
    axes = re.findall("[a-z]", text)
    return len(set(axes)) < len(axes)
