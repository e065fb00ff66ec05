"""A line of the user's code as we quote it: without the free text in its strings and its comment."""

import re

from msprobe_core.io.free_text import conceal_name, is_name, is_setting

_LEFT_OUT = "..."
# A string may go on in the next line. The tokenizer of Python refuses such a line, and others that are cut short.
_STRING_OR_COMMENT = re.compile(
    r"""(?P<quote>"{3}|'{3}|"|')(?P<text>(?:\\.?|[^\\])*?)(?P<end>(?P=quote)|$)|\#(?P<comment>.*)"""
)
_LIST_OF_IDS = re.compile(r"(?<=\[)\s*(?=[\d,\s]*\d{3})\d+(\s*,\s*\d+){4,}")
_PLAIN_WORD = re.compile(r"\W*([A-Z]?[a-z]{1,14}|[A-Z]{1,5})('[a-z]+)?\W*|\W+")
_NAMES_A_KEY = re.compile(r"([\w\])]\[|\.get\(|\.pop\(|etattr\([\w.]+, ?)$")


def conceal_code(line: str) -> str:
    return _LIST_OF_IDS.sub(_LEFT_OUT, _STRING_OR_COMMENT.sub(_concealed, line))


def _concealed(match: re.Match[str]) -> str:
    if match["comment"] is not None:
        return "#" + _comment(match["comment"])
    text, before, after = match["text"], match.string[: match.start()], match.string[match.end() :]
    is_key = _NAMES_A_KEY.search(before) or after.startswith(":")
    is_kept = is_setting(text) or (is_key and conceal_name(text) == text)
    return match[0] if is_kept else f"{match['quote']}{_LEFT_OUT}{match['end']}"


def _comment(text: str) -> str:
    """It is kept as far as it is plain words. After a colon, an equals sign or a quote comes a value."""
    prose, *values = re.split(r"(?<=[:=\"])", text, maxsplit=1)
    words = prose.split(" ")
    for place, word in enumerate(words):
        if not (is_setting(word) or is_name(word) or _PLAIN_WORD.fullmatch(word)):
            return " ".join([*words[:place], _LEFT_OUT])
    return text if all(map(is_setting, values)) else f"{prose} {_LEFT_OUT}"
