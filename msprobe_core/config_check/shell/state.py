"""What a script has set so far. A value that only a run could tell is a token that stands for the text behind it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from msprobe_core.config_check.shell.syntax import code_of

Array = dict[str, str]
Value = str | Array | None
Status = bool | str
"""Whether a command succeeds, or a token if that is not known."""

# These stand for folders, so that one script reads the same on two machines.
SCRIPT_FOLDER, START_FOLDER, HOME_FOLDER = "/<script>", "/<start>", "/<home>"
_OPEN, _CLOSE = "\ue000", "\ue001"  # from Unicode's private range
_UNSET = re.compile(rf"{_OPEN}(\$\w+){_CLOSE}")
# They differ between any two machines or jobs, so they are compared by name.
_OF_THE_MACHINE = re.compile(
    r"PATH|PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|USER|LOGNAME|HOSTNAME|TMPDIR|OLDPWD|SLURM_JOB_?ID|SLURM_\w*NODELIST"
)


def unresolved(*sources: object) -> str:
    """A token that is equal in two scripts only if all that it depends on is."""
    return f"{_OPEN}{hashlib.sha256(ascii(sources).encode()).hexdigest()[:24]}{_CLOSE}"


def unset_variable(name: str) -> str:
    return f"{_OPEN}${name}{_CLOSE}"


def unset_name(text: str) -> str | None:
    """`$NAME` if the text is the token of a variable that nothing sets."""
    match = _UNSET.fullmatch(text)
    return match[1] if match else None


def is_resolved(*texts: str) -> bool:
    return not any(_OPEN in text for text in texts)


def starts_unresolved(text: str) -> bool:
    return text.startswith(_OPEN)


def as_array(value: Value) -> Array:
    if value is None:
        return {}
    return {"0": value} if isinstance(value, str) else value


@dataclass
class ShellState:
    environment: Mapping[str, str]
    variables: dict[str, Value] = field(default_factory=dict)
    """Those that the script has set, or with None unset. An array is replaced, never changed in place."""
    exported: frozenset[str] = frozenset()
    associative: frozenset[str] = frozenset()
    integers: frozenset[str] = frozenset()
    exports_all: bool = False
    arguments: tuple[str, ...] = ()
    functions: dict[str, Node] = field(default_factory=dict)

    def get(self, name: str) -> Value:
        if name.isdecimal() and name != "0":
            return self.arguments[int(name) - 1] if 0 < int(name) <= len(self.arguments) else None
        if name in self.variables:
            return self.variables[name]
        return unset_variable(name) if _OF_THE_MACHINE.fullmatch(name) else self.environment.get(name)

    def text(self, name: str) -> str:
        """What `$name` gives."""
        value = self.get(name)
        if value is None and name not in self.variables:
            return unset_variable(name)
        return as_array(value).get("0", "")

    def set(self, name: str, value: Value) -> None:
        self.variables[name] = value
        if self.exports_all or name in self.environment:
            self.exported |= {name}

    def exports(self) -> dict[str, str]:
        """What the script adds to the environment of a command."""
        return {name: self.text(name) for name in sorted(self.exported) if name in self.variables}

    def copy(self) -> "ShellState":
        return replace(self, variables=dict(self.variables), functions=dict(self.functions))

    def depending_on(self, text: str) -> str:
        """A token for code that is not followed: its text, with the variables and functions that it names."""
        sources: list[object] = [text, self.arguments if re.search(r"\$\{?[\d@*#]", text) else ()]
        names = list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*", text)))
        for name in names:
            value = self.get(name)
            sources.append(value)
            named = [value] if isinstance(value, str) and value.isidentifier() else []  # as in `${!name}`
            if name in self.functions:
                sources.append(code := code_of(self.functions[name]))
                named += re.findall(r"[A-Za-z_]\w*", code)
            names += [other for other in dict.fromkeys(named) if other not in names]
        return unresolved(*sources)

    def merged(self, condition: str, other: "ShellState") -> "ShellState":
        """The state after a branch that may have led to this one or to the other."""
        state = self.copy()
        state.exported |= other.exported
        state.associative |= other.associative
        state.functions = other.functions | self.functions
        for name in {**self.variables, **other.variables}:
            state.variables[name] = _either(condition, self.get(name), other.get(name))
        if self.arguments != other.arguments:
            state.arguments = (unresolved(condition, self.arguments, other.arguments),)
        return state


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    unequal = (place for place, (ours, theirs) in enumerate(zip(first, second)) if ours != theirs)
    return next(unequal, min(len(first), len(second)))


def _either(condition: str, first: Value, second: Value) -> Value:
    """The items or words that both begin with stay known, since branches often add to a list of arguments."""
    if first == second:
        return first
    if isinstance(first, dict) or isinstance(second, dict):
        sides = [list(as_array(value).items()) for value in (first, second)]
        shared = _shared_length(*sides)
        rest = unresolved(condition, [[item for _, item in side[shared:]] for side in sides])
        return dict(sides[0][:shared]) | {str(shared): rest}
    words = [re.split(r"(?<=\S)(?=\s)", value or "") for value in (first, second)]
    shared = _shared_length(*words)
    rest = unresolved(condition, [side[shared:] for side in words])
    return f"{''.join(words[0][:shared])} {rest}" if shared else rest
