"""A line of the user's code as we quote it: without its comment, its free text and its identifying numbers."""

import re

from msprobe_core.io.free_text import conceal_name, is_setting, may_identify

_LEFT_OUT = "..."
# A string may go on in the next line. The tokenizer of Python refuses such a line, and others that are cut short.
_STRING_OR_COMMENT = re.compile(
    r"""(?P<quote>"{3}|'{3}|"|')(?P<text>(?:\\.?|[^\\])*?)(?P<end>(?P=quote)|$)|\#(?P<comment>.*)"""
)
_LIST_OF_IDS = re.compile(r"(?<=\[)\s*(?=[\d,\s]*\d{3})\d+(\s*,\s*\d+){4,}")
_INTEGER = re.compile(r"(?<![\w.])\d(_?\d){0,199}(?![\w.])")
_NAMES_A_KEY = re.compile(r"([\w\])]\[|\.get\(|\.pop\(|etattr\([\w.]+, ?)$")


def conceal_code(line: str) -> str:
    line = _LIST_OF_IDS.sub(_LEFT_OUT, _STRING_OR_COMMENT.sub(_concealed, line)).rstrip()
    return _INTEGER.sub(lambda match: _LEFT_OUT if may_identify(int(match[0])) else match[0], line)


def _concealed(match: re.Match[str]) -> str:
    if match["comment"] is not None:
        return ""
    text, before, after = match["text"], match.string[: match.start()], match.string[match.end() :]
    is_key = _NAMES_A_KEY.search(before) or after.startswith(":")
    is_kept = is_setting(text) or (is_key and conceal_name(text) == text)
    return match[0] if is_kept else f"{match['quote']}{_LEFT_OUT}{match['end']}"
