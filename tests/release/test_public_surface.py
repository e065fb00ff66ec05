"""What the docs show keeps working. `public_surface.txt` lists it, and is edited by hand.

A line is a command with its flags, or a name with its arguments. The code may have more of both.
"""

import argparse
import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from msprobe_core import cli

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
COMMANDS = [line for line in PINNED if line.startswith("msprobe ")]
NAMES = [line for line in PINNED if line not in COMMANDS]
DOCS = "\n".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))


def parameters_of(value):
    """In order: the name of each argument, its default, and whether it can be given by position."""
    return [
        (parameter.name, parameter.default, parameter.kind is not parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "cls")
    ]


def resolve(name):
    """A debugger's methods may also be called on its class, through a descriptor that hides their arguments."""
    module, _, path = name.partition(":")
    owner, _, member = path.rpartition(".")
    value = resolve_name(name)
    if owner:
        return getattr(inspect.getattr_static(resolve_name(f"{module}:{owner}"), member), "_method", value)
    return value


def check_name(line):
    call = ast.parse(line.replace(":", ".", 1)).body[0].value
    value = resolve(line.partition("(")[0])
    if not isinstance(call, ast.Call):
        return
    parameters = parameters_of(value)
    positional = [name for name, _, is_positional in parameters if is_positional]
    assert positional[: len(call.args)] == [argument.id for argument in call.args], line
    defaults = {name: default for name, default, _ in parameters}
    for keyword in call.keywords:
        assert keyword.arg in defaults, line
        default = ast.literal_eval(keyword.value)
        assert default is ... or default == defaults[keyword.arg], line


def test_each_name_keeps_its_arguments():
    """`f(a, b, b=1, c=...)` takes `a` and `b` in this order, `b` defaults to 1, and there is a keyword `c`."""
    for line in NAMES:
        check_name(line)


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[1])
def test_each_command_keeps_its_flags(line):
    _, command, *flags = line.split()
    assert set(flags) <= set(flags_of(command))


def flags_of(command):
    module = cli._OLDER_NAMES.get(command, command)
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"msprobe_core.cli.{module}").configure(parser)
    return parser._option_string_actions


def test_only_what_the_docs_show_is_pinned():
    shown = set(re.findall(r"\w+", DOCS))
    assert [line for line in NAMES if re.split("[:.]", line.partition("(")[0])[-1] not in shown] == []


def test_each_import_in_the_docs_is_pinned():
    pinned = {line.partition("(")[0] for line in NAMES}
    for module, names in re.findall(r"^ *from (msprobe(?:_core)?(?:\.[\w.]+)?) import ([\w, ]+)", DOCS, re.MULTILINE):
        assert {f"{module}:{name.strip()}" for name in names.split(",")} <= pinned
