"""Go through a dump.json in any layout, one record at a time. Parsed whole, it would take ten times its size."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any

_parse = json.JSONDecoder().raw_decode  # msgspec does not know NaN and Infinity
_NO_SPACE = re.compile(r"[^ \n\t\r]|\Z")


class NotJson(Exception):
    """The message says what was expected, and in which line."""


class MemberReader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self.sections: set[str] = set()
        """Those that it has met."""

    def members(self, sections: Container[str]) -> Iterator[tuple[str | None, str, Any]]:
        """The key and the value of each member of `sections`, after its section; and of the others, after None."""
        try:
            for key in self._keys():
                if key in sections and self._peek() == "{":
                    self.sections.add(key)
                    for name in self._keys():
                        yield key, name, self._value()
                else:
                    yield None, key, self._value()
            if self._peek():
                raise json.JSONDecodeError("Extra data", self._text, self._at)
        except (ValueError, RecursionError) as error:
            raise NotJson(str(error)) from None

    def _keys(self) -> Iterator[str]:
        """Of the object that begins here. The caller takes each one's value."""
        self._take("{")
        is_first = True
        while self._peek() != "}":
            if not is_first:
                self._take(",")
            if self._peek() != '"':
                raise json.JSONDecodeError("Expecting a name", self._text, self._at)
            key, is_first = self._value(), False
            self._take(":")
            yield key
        self._take("}")

    def _value(self) -> Any:
        self._peek()
        value, self._at = _parse(self._text, self._at)
        return value

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise json.JSONDecodeError(f"Expecting {mark!r}", self._text, self._at)
        self._at += 1

    def _peek(self) -> str:
        """The next character that is no space; empty at the end."""
        found = _NO_SPACE.search(self._text, self._at)
        assert found is not None
        self._at = found.start()
        return found[0]
