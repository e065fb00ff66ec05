"""Put into words the lines of code that only one of the runs took on the way to a value."""

from pathlib import PureWindowsPath

from msprobe_core.compare.rules.case import named
from msprobe_core.dump.records import Call
from msprobe_core.dump.stacks import source_lines
from msprobe_core.io.phrases import counted, first_of
from msprobe_core.numerics.grouping import grouped

_MOST_LINES = 2
_MOST_OPS = 5
_LONGEST_LINE = 120


def one_sided_lines(ours: list[Call], theirs: list[Call]) -> str:
    """For the calls of each run that have no partner. One run may have none."""
    if ours and theirs:
        return f"this run has {_lines(ours)} where the golden run has {_lines(theirs)}"
    return f"only this run has {_lines(ours)}" if ours else f"only the golden run has {_lines(theirs)}"


def _lines(calls: list[Call]) -> str:
    by_source = list(grouped(calls, lambda call: call.source).values())
    shown = [_line(own) for own in by_source[:_MOST_LINES]]
    others = len(by_source) - len(shown)
    return " and ".join([*shown, counted(others, "more line")] if others else shown)


def _line(calls: list[Call]) -> str:
    """Such as `x = act(x)` (gelu, at model.py:12). A dump without stacks has only the ops."""
    call = calls[0]
    names = list(dict.fromkeys(_name(own) for own in calls))
    ops = first_of(names, _MOST_OPS)
    text = source_lines(call.stack).get(call.source, "")
    place = PureWindowsPath(call.source).name  # which splits at both kinds of slash
    if not text:
        return f"a call of {ops}" + (f" at {place}" if place else "")
    shortened = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]} ..."
    return f"`{shortened}` ({ops}, at {place})"


def _name(call: Call) -> str:
    name = named(call) if call.kind == "api" else call.op
    return "a cast" if name == "to" else name
