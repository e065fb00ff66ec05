"""Bash's integer arithmetic. tree-sitter's trees for it have other precedences: `-a % 3` and `2 ** 3 ** 2` differ."""

import operator
import re
from collections.abc import Callable

from msprobe_core.config_check.shell.state import ShellState

_DEEPEST = 16  # variables that hold expressions
_TOKEN = re.compile(r"[\w#]+|(?:\+\+|--)(?![\d(])|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_ASSIGNMENT = re.compile(r"([-+*/%&|^]|<<|>>|)=")
_LEVELS = [",", "=", "?", "||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")


def _divide(left: int, right: int) -> int:
    """Towards zero, as in C."""
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("bash has no negative exponents")
    return pow(base, exponent, 1 << 64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "**": _power,
    "<<": lambda left, right: left << (right % 64),
    ">>": lambda left, right: left >> (right % 64),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
    ",": lambda left, right: right,
}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "~": operator.invert, "!": operator.not_}


def calculate(expression: str, state: ShellState) -> str:
    """The value of an expression whose `$` have been expanded, or a token. It may assign to variables."""
    trial = state.copy()
    try:
        result = _Calculation(expression, trial, 0).result()
    except (ValueError, IndexError, ZeroDivisionError):
        token = state.depending_on(" ".join(_TOKEN.findall(expression)))
        for before, after in _ASSIGNED.findall(expression):
            state.set(before or after, token)
        return token
    state.variables, state.exported = trial.variables, trial.exported
    return str(result)


class _Calculation:
    """Evaluates by precedence climbing. Raises where it meets anything that is not resolved."""

    def __init__(self, expression: str, state: ShellState, depth: int) -> None:
        if depth > _DEEPEST or (re.search(r"&&|\|\||\?", expression) and _ASSIGNED.search(expression)):
            raise ValueError("we evaluate both sides of a condition, so neither may assign")
        self._tokens = ["", *reversed(_TOKEN.findall(expression) or ["0"])]
        self._state, self._depth = state, depth

    def result(self) -> int:
        value = self._expression(0)
        self._expect("")
        return value

    def _expect(self, token: str) -> None:
        if self._tokens.pop() != token:
            raise ValueError(token)

    def _expression(self, least: int) -> int:
        value = self._operand()
        while _PRECEDENCE.get(self._tokens[-1], -1) >= least:
            sign = self._tokens.pop()
            level = _PRECEDENCE[sign]
            if sign == "?":
                then = self._expression(0)
                self._expect(":")
                otherwise = self._expression(level)
                value = then if value else otherwise
            elif sign in _BINARY:
                value = int(_BINARY[sign](value, self._expression(level if sign == "**" else level + 1)))
                value = (value + (1 << 63)) % (1 << 64) - (1 << 63)
            else:
                raise ValueError(sign)
        return value

    def _operand(self) -> int:
        token = self._tokens.pop()
        if token == "(":
            value = self._expression(0)
            self._expect(")")
            return value
        if token in _UNARY:
            return int(_UNARY[token](self._operand()))
        if token in ("++", "--"):
            name = self._tokens.pop()
            return self._assign(name, _BINARY[token[0]](self._variable(name), 1))
        if not token.isidentifier():
            return _integer(token)
        if self._tokens[-1] in ("++", "--"):
            before = self._variable(token)
            self._assign(token, _BINARY[self._tokens.pop()[0]](before, 1))
            return before
        if match := _ASSIGNMENT.fullmatch(self._tokens[-1]):
            self._tokens.pop()
            value = self._expression(_PRECEDENCE["="])
            return self._assign(token, _BINARY[match[1]](self._variable(token), value) if match[1] else value)
        return self._variable(token)

    def _variable(self, name: str) -> int:
        return _Calculation(self._state.text(name), self._state, self._depth + 1).result()

    def _assign(self, name: str, value: int) -> int:
        self._state.set(name, str(value))
        return value


def _integer(token: str) -> int:
    base, mark, digits = token.partition("#")
    if mark:
        return int(digits, int(base))
    return int(token, 16 if token.lower().startswith("0x") else 8 if token.startswith("0") else 10)
