"""Expand a word as bash does: quotes, variables, arrays, arithmetic, and splitting into arguments."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from msprobe_core.config_check.shell.arithmetic import calculate
from msprobe_core.config_check.shell.state import (
    HOME_FOLDER,
    ShellState,
    as_array,
    is_resolved,
    unresolved,
    unset_variable,
)
from msprobe_core.config_check.shell.syntax import Span, inside, text_of

LONGEST_TEXT = 1 << 20  # characters of a script, and of a word
_LONGEST_SEARCHED = 2000  # characters in which a pattern is looked for
_IN_LITERAL = re.compile(r"\\(.)|\$([A-Za-z_]\w*|[\d@*#?$!])|(\$[({]|`)|[^\\$`]+|.", re.DOTALL)
_PARAMETER = re.compile(r"\$\{([#!](?=[\w@*]))?(\w+|[@*#?$!])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|)")
_RANGE = re.compile(r"\{(0|[1-9]\d{0,3})\.\.(0|[1-9]\d{0,3})\}")
_ALTERNATIVES = re.compile(r"([\w./=-]*)\{([\w./-]*(?:,[\w./-]*)+)\}([\w./-]*)")


class TooLongError(Exception):
    pass


class WordPiece(NamedTuple):
    text: str
    is_quoted: bool
    is_split: bool = False
    """True for the result of an expansion outside quotes."""
    starts_argument: bool = False
    """True for the later items of `"${array[@]}"`."""


class Expander(ABC):
    state: ShellState

    @abstractmethod
    def output_of(self, substitution: Node) -> str:
        """What the commands in `$(...)` print."""

    def arguments(self, words: list[Span]) -> list[str]:
        found: list[str] = []
        for word in words:
            found += _braces(word.text) or self._split(self.pieces(word))
        return found

    def text(self, word: Span, is_quoted: bool = False) -> str:
        """Without splitting, as in an assignment."""
        pieces = self.pieces(word, is_quoted)
        return "".join(f" {piece.text}" if piece.starts_argument else piece.text for piece in pieces)

    def pattern(self, word: Span) -> str:
        """For `fnmatch`. What is quoted matches only itself."""
        if re.search(r"""[?*+@!]\(|\[[:^]""", word.text):  # `fnmatch` has no extended patterns or classes
            return self.state.depending_on(word.text)
        return "".join(glob.escape(piece.text) if piece.is_quoted else piece.text for piece in self.pieces(word))

    def calculate(self, expression: str) -> str:
        return calculate(expression, self.state)

    def number(self, expression: Span) -> str:
        return self.calculate(self.text(expression, is_quoted=True))

    def index(self, name: str, subscript: Span) -> str:
        return self.text(subscript) if name in self.state.associative else self.number(subscript)

    def pieces(self, word: Span, is_quoted: bool = False) -> list[WordPiece]:
        found: list[WordPiece] = []
        position = word.start
        if not is_quoted and re.match(r"~(/|$)", word.text):
            found.append(WordPiece(HOME_FOLDER, True))
            position += 1
        for part in word.parts():
            found += self._literal(Span(word.node, position, part.start_byte).text, is_quoted)
            found += self._part(part, is_quoted)
            position = part.end_byte
        found += self._literal(Span(word.node, position, word.end).text, is_quoted)
        if sum(len(piece.text) + 1 for piece in found) > LONGEST_TEXT:
            raise TooLongError
        return found

    def _split(self, pieces: list[WordPiece]) -> list[str]:
        separators = self.state.variables.get("IFS")
        separators = separators if isinstance(separators, str) else " \t\n"
        arguments: list[str | None] = [None]
        for piece in pieces:
            if piece.starts_argument:
                arguments.append(None)
            is_split = piece.is_split and separators
            for count, text in enumerate(
                re.split(f"[{re.escape(separators)}]", piece.text) if is_split else [piece.text]
            ):
                if count:
                    arguments.append(None)
                if text or piece.is_quoted:
                    arguments[-1] = (arguments[-1] or "") + text
        return [argument for argument in arguments if argument is not None]

    def _literal(self, text: str, is_quoted: bool) -> Iterator[WordPiece]:
        for match in _IN_LITERAL.finditer(text):
            escaped, name, unparsed = match.groups()
            if name:
                yield from _as_pieces(self._lookup(name, None), is_quoted)
            elif unparsed or (not is_quoted and not escaped and re.search("[\"']", match[0])):
                yield WordPiece(self.state.depending_on(text), True)  # tree-sitter leaves patterns unparsed
            elif escaped is None or (is_quoted and escaped not in '$`"\\\n'):
                yield WordPiece(match[0], is_quoted)
            elif escaped != "\n":
                yield WordPiece(escaped, True)

    def _part(self, node: Node, is_quoted: bool) -> list[WordPiece]:
        text = text_of(node)
        indent = len(text) - len(text.lstrip())  # inside quotes, tree-sitter counts leading blanks to the node
        blanks, text = [WordPiece(text[:indent], is_quoted)] if indent else [], text[indent:]
        if node.type == "string":
            pieces = self.pieces(inside(node, indent + 1, 1), True)
            return pieces if pieces or "@" in text else [WordPiece("", True)]
        if node.type == "raw_string":
            return list(self._literal(text, True)) if is_quoted else [WordPiece(text[1:-1], True)]
        if node.type == "ansi_c_string":
            return [
                WordPiece(re.sub(r"\\([nt'\\])", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]), text[2:-1]), True)
            ]
        if node.type == "expansion":
            return blanks + self._expansion(inside(node, indent), is_quoted)
        if text.startswith("$((") and text.endswith("))"):  # in a default, tree-sitter takes this for a subshell
            result = self.number(inside(node, indent + 3, 2))
        elif node.type == "arithmetic_expansion":
            result = self.number(inside(node, indent + 2, 1))
        elif node.type == "command_substitution":
            result = self.output_of(node).rstrip("\n")
        else:
            result = unresolved("file", self.output_of(node))
        return blanks + _as_pieces(result, is_quoted)

    def _lookup(self, name: str, subscript: Span | None) -> str | list[str]:
        """A list for `$@` and `${array[@]}`."""
        if name == "#":
            arguments = self.state.arguments
            return str(len(arguments)) if is_resolved(*arguments) else unresolved("count", arguments)
        if name in ("@", "*"):
            return list(self.state.arguments) if name == "@" else " ".join(self.state.arguments)
        if subscript is None or (self.state.get(name) is None and name not in self.state.variables):
            return self.state.text(name)
        array = as_array(self.state.get(name))
        if subscript.text == "@":
            return list(array.values())
        if subscript.text == "*":
            return as_array(self.state.variables.get("IFS")).get("0", " ")[:1].join(array.values())
        index = self.index(name, subscript)
        if not is_resolved(index, *array, *array.values()):
            return unresolved(array, index)
        if re.fullmatch(r"-\d+", index) and all(map(str.isdecimal, array)):
            index = str(max(map(int, array), default=0) + 1 + int(index))
        return array.get(index, "")

    def _expansion(self, whole: Span, is_quoted: bool) -> list[WordPiece]:
        """`${...}`."""
        match = _PARAMETER.match(whole.text)
        if match is None or not match[0].isascii() or not whole.text.endswith("}"):
            return [WordPiece(self.state.depending_on(whole.text), True)]
        prefix, name, _, operation = match.groups()
        subscript = None if match[3] is None else Span(whole.node, *(whole.start + at for at in match.span(3)))
        operand = Span(whole.node, whole.start + match.end(), whole.end - 1)
        value = self._lookup(name, subscript)
        result: str | list[str] | None
        if prefix:
            result = None if operation or operand.text else self._prefixed(prefix, name, value)
        elif operation.endswith(("-", "=", "+")):
            return self._default(name, value, operation, operand, is_quoted)
        elif operation.endswith("?") or not (operation or operand.text):
            result = value
        else:
            result = self._edited(name, value, operation, operand)
        return _as_pieces(self.state.depending_on(whole.text) if result is None else result, is_quoted)

    def _prefixed(self, prefix: str, name: str, value: str | list[str]) -> str | list[str] | None:
        if not is_resolved(*([value] if isinstance(value, str) else value)):
            return None
        if prefix == "#":
            return str(len(value))
        if isinstance(value, list):
            return list(as_array(self.state.get(name)))
        return self.state.text(value) if re.fullmatch(r"\w+", value) else None

    def _default(
        self, name: str, value: str | list[str], operation: str, operand: Span, is_quoted: bool
    ) -> list[WordPiece]:
        """`${name:-default}`, `${name:=default}` and `${name:+alternative}`."""
        text = value if isinstance(value, str) else "".join(value)
        is_unset = name not in "@*#" and self.state.get(name) is None
        is_missing = is_unset or (not text and (operation.startswith(":") or value == []))
        if operation.endswith("+"):
            if not is_resolved(text):
                return [WordPiece(unresolved(text, operation, self.text(operand, is_quoted)), True)]
            if is_missing:
                return _as_pieces("", is_quoted)
        elif not is_missing:
            if is_resolved(text) or text == unset_variable(name):
                return _as_pieces(value, is_quoted)
            return _as_pieces(value, is_quoted) + self._if_empty(operand, is_quoted)
        if operation.endswith("="):
            self.state.set(name, self.text(operand, is_quoted))
        pieces = [piece._replace(is_split=not piece.is_quoted) for piece in self.pieces(operand, is_quoted)]
        return pieces or _as_pieces("", is_quoted)

    def _if_empty(self, default: Span, is_quoted: bool) -> list[WordPiece]:
        """A value that is not resolved may turn out empty, and so it depends on the default too."""
        fallback = self.text(default, is_quoted)
        return [WordPiece(unresolved("or", fallback), True)] if fallback else []

    def _edited(self, name: str, value: str | list[str], operation: str, operand: Span) -> str | list[str] | None:
        """A slice, a change of case, or the removal or replacement of a pattern. None if it is not resolved."""
        if operation == ":":
            bounds = [self.calculate(bound) for bound in self.text(operand).split(":")]
            if not is_resolved(*bounds, *value) or len(bounds) > 2:
                return None
            rest = (["", *value] if name == "@" else value)[int(bounds[0]) :]
            return rest[: int(bounds[1])] if len(bounds) == 2 else rest
        pattern = self.pattern(operand)
        if isinstance(value, list) or not is_resolved(value, pattern) or len(value) > _LONGEST_SEARCHED:
            return None
        if operation in ("^^", ",,") and not pattern:
            return value.upper() if operation == "^^" else value.lower()
        if operation.startswith("/"):
            old, _, new = pattern.partition("/")
            is_plain = old and not re.search(r"[*?[\\&]|^[#%]", pattern + operand.text)
            return value.replace(old, new, 1 if operation == "/" else -1) if is_plain else None
        cuts = range(len(value) + 1) if operation in ("#", "%%") else range(len(value), -1, -1)
        if operation.startswith("#"):
            return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
        if operation.startswith("%"):
            return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)
        return None


def _as_pieces(value: str | list[str], is_quoted: bool) -> list[WordPiece]:
    items = [value] if isinstance(value, str) else value
    return [WordPiece(item, is_quoted, not is_quoted, count > 0) for count, item in enumerate(items)]


def _braces(text: str) -> list[str]:
    """The words that `{1..3}` or `a{b,c}` stands for."""
    if match := _RANGE.fullmatch(text):
        first, last = map(int, match.groups())
        step = 1 if first <= last else -1
        return [str(number) for number in range(first, last + step, step)]
    if match := _ALTERNATIVES.fullmatch(text):
        return [match[1] + choice + match[3] for choice in match[2].split(",")]
    return []
