"""The tests in `[ ... ]` and `[[ ... ]]`. Those of files are left open: the files may come and go before the run."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from msprobe_core.config_check.shell.state import Status, is_resolved, unresolved

COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


class ConditionOperand(NamedTuple):
    text: str
    pattern: str | None = None
    """Inside `[[ ]]`, the word as a pattern."""
    is_plain: bool = False
    """Whether Python reads it as the same regular expression as bash does."""


def negated(status: Status) -> Status:
    return not status if isinstance(status, bool) else unresolved("not", status)


def is_nonzero(number: str) -> Status:
    return number != "0" if is_resolved(number) else number


def any_of(statuses: list[Status]) -> Status:
    if True in statuses:
        return True
    open_ones = [status for status in statuses if isinstance(status, str)]
    return unresolved("any", open_ones) if open_ones else False


def matches(text: str, pattern: str) -> Status:
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_resolved(text, pattern) else unresolved(text, "=", pattern)


def evaluate_test(words: list[ConditionOperand]) -> Status:
    texts = [word.text for word in words]
    if any(text.startswith("(") for text in texts):
        return unresolved(texts)
    for joints in (("||", "-o"), ("&&", "-a")):
        for place, text in enumerate(texts[1:-1], 1):
            if text in joints:
                sides = [evaluate_test(words[:place]), evaluate_test(words[place + 1 :])]
                return any_of(sides) if "||" in joints else negated(any_of([negated(side) for side in sides]))
    if len(words) > 1 and texts[0] == "!":
        return negated(evaluate_test(words[1:]))
    if not is_resolved(*texts):
        return unresolved(["=" if text == "==" else text for text in texts])
    match texts:
        case []:
            return False
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            pattern = words[2].pattern
            is_equal = left == right if pattern is None else matches(left, pattern)
            return negated(is_equal) if sign == "!=" else is_equal
        case [text, "=~", expression] if words[2].is_plain:
            with suppress(re.error):
                return re.search(expression, text) is not None
        case [left, sign, right] if sign in COMPARISONS and re.fullmatch(r"-?\d{1,19} -?\d{1,19}", f"{left} {right}"):
            return COMPARISONS[sign](int(left), int(right))
    return unresolved(texts)
