"""Parse bash with tree-sitter, and group its nodes into words."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_LINE_END = re.compile(rb"[ \t]*\n|[ \t]+#")
# The nodes that have a meaning of their own inside a word. The rest of a word is taken from the source.
_WORD_PARTS = frozenset(
    "string raw_string ansi_c_string expansion command_substitution arithmetic_expansion process_substitution".split()
)


class Span(NamedTuple):
    """A range of bytes inside a node: one word, or a part of one."""

    node: Node
    start: int
    end: int

    @property
    def text(self) -> str:
        offset = self.node.start_byte
        return (self.node.text or b"")[self.start - offset : self.end - offset].decode(errors="replace")

    def parts(self) -> Iterator[Node]:
        """The quotations and expansions directly inside the range."""
        for leaf in leaves(self.node.children):
            if leaf.type in _WORD_PARTS and self.start <= leaf.start_byte and leaf.end_byte <= self.end:
                yield leaf


def parse(text: str) -> Node:
    source = f"{text}\n".encode(errors="replace")
    root = Parser(_BASH).parse(source).root_node
    # tree-sitter joins a line such as `A=1 B=2` to the next one, unless a semicolon ends it.
    ends = [node.end_byte for node in descendants(root) if _ends_line_of_assignments(node, source)]
    for end in reversed(ends):
        source = source[:end] + b";" + source[end:]
    return Parser(_BASH).parse(source).root_node if ends else root


def _ends_line_of_assignments(node: Node, source: bytes) -> bool:
    if node.type != "variable_assignment" or node.parent is None or node.parent.type not in ("command", "ERROR"):
        return False
    return _LINE_END.match(source, node.end_byte) is not None


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def code_of(node: Node) -> str:
    """The node's text without its comments and blank lines."""
    kept, position = [], node.start_byte
    for comment in descendants(node):
        if comment.type == "comment":
            kept.append(Span(node, position, comment.start_byte).text)
            position = comment.end_byte
    kept.append(Span(node, position, node.end_byte).text)
    return "\n".join(line.strip() for line in "".join(kept).split("\n") if line.strip())


def inside(node: Node, opening: int = 0, closing: int = 0) -> Span:
    """The node without its first `opening` and its last `closing` bytes."""
    return Span(node, node.start_byte + opening, node.end_byte - closing)


def descendants(node: Node) -> Iterator[Node]:
    """In the order of the text."""
    for child in node.children:
        yield child
        yield from descendants(child)


def leaves(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in _WORD_PARTS or not node.children:
            yield node
        else:
            yield from leaves(node.children)


def words_of(parent: Node, nodes: Iterable[Node]) -> list[Span]:
    """Nodes that touch are one word. tree-sitter splits some, such as `$A-$B/c`, in two."""
    words: list[Span] = []
    for node in nodes:
        if node.type == "comment":
            continue
        if words and not Span(parent, words[-1].end, node.start_byte).text.replace("\\\n", ""):
            words[-1] = words[-1]._replace(end=node.end_byte)
        else:
            words.append(Span(parent, node.start_byte, node.end_byte))
    return words
