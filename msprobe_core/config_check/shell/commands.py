"""What a simple command does: a function, a builtin, or a program that is noted and not started."""

import posixpath
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msprobe_core.config_check.shell import conditions
from msprobe_core.config_check.shell.interpreter import Interpreter, ShellCommand, ShellJump
from msprobe_core.config_check.shell.state import Status, is_resolved, unresolved
from msprobe_core.config_check.shell.syntax import descendants, parse, text_of, words_of

Builtin = Callable[[Interpreter, list[str]], Status | None]
"""Takes the arguments. Returns None where it cannot follow them, and the command is then taken for a program."""

# They change nothing that a training reads. What they print is still followed into variables and files.
_WITHOUT_EFFECT = frozenset(": true mkdir sleep wait ulimit umask sync kill pkill killall chmod".split())
_ONLY_LOOKING = frozenset(
    """
    date hostname nproc whoami uname which type hash ls ps df du free grep egrep wc cut tr head tail sort uniq bc
    printenv nvidia-smi npu-smi ifconfig printf seq expr cat dirname basename realpath readlink
    """.split()
)
_WRAPPERS = frozenset(("nohup", "exec", "time", "command", "builtin"))
_HIDDEN_IN_FIRST_PACKS = re.compile(r"(^|_)(TOKEN|KEY|PASS|PAT|AUTH|AK|SK)(_|$)", re.IGNORECASE)
PYTHON = re.compile(r"(.*/)?python[\d.]*|.*\.py")


def commands_of(text: str, script: Path, environment: Mapping[str, str]) -> list[ShellCommand]:
    shell = Interpreter(script, environment, _call)
    shell.in_subshell(partial(shell.run_text, text))
    return shell.commands


def commands_as_written(text: str, script: Path) -> tuple[list[list[str]], dict[str, str]]:
    """The commands and the last values of the variables, if every line ran once and no other file were read."""
    shell = Interpreter(script, {}, lambda shell, words: True)
    found = []
    for node in descendants(parse(text)):
        if node.type == "variable_assignment":
            # The first packs lack what follows arithmetic in an array.
            head, cut, _ = text_of(node).partition("))")
            if cut and node.children[-1].type == "array" and "$((" in head:
                shell.run_text(head.rpartition("$((")[0] + ")")
            elif _HIDDEN_IN_FIRST_PACKS.search(name := shell.assign(node)):
                shell.state.set(name, "<redacted>")
        elif node.type == "command":
            found.append(shell.arguments(words_of(node, node.children)))
    return found, {name: shell.state.text(name) for name in shell.state.variables}


def _call(shell: Interpreter, words: list[str]) -> Status:
    name, *arguments = words
    if name in shell.state.functions:
        return _call_function(shell, name, arguments)
    if name in _WRAPPERS and not arguments:
        return True
    if name in _WRAPPERS and not arguments[0].startswith("-"):
        return _call(shell, arguments)
    if name in ("break", "continue", "return", "exit"):
        return _jump(shell, name, arguments)
    if name in _WITHOUT_EFFECT:
        return True
    builtin = _BUILTINS.get(posixpath.basename(name))
    status = builtin(shell, arguments) if builtin else None
    if status is None and name.endswith(".sh"):
        status = _bash(shell, words)
    return _program(shell, words) if status is None else status


def _program(shell: Interpreter, words: list[str]) -> Status:
    is_python = any(map(PYTHON.fullmatch, words))
    only_looks = words[0] in _ONLY_LOOKING or words[:2] == ["command", "-v"]
    if not only_looks and (is_python or not shell.is_substituting):
        shell.record(words, shell.state.exports())
    if only_looks or shell.is_substituting:
        files = [shell.read(word) for word in words[1:]]
        exports = [item for item in shell.state.exports().items() if item[0] in " ".join(words)]
        shell.print(result := unresolved(words, files, exports, shell.input))
        return result
    return unresolved("status", posixpath.basename(words[0]))


def _jump(shell: Interpreter, kind: str, arguments: list[str]) -> Status:
    if kind == "exit" and arguments not in ([], ["0"]) and is_resolved(*arguments) and not shell.conditions:
        return False  # a check of arguments or variables that we lack, and that the real run has passed
    if kind in ("break", "continue") and arguments:
        shell.record([kind, *arguments])
    if arguments not in ([], ["0"], ["1"]):
        raise ShellJump(kind, unresolved("status", arguments))
    raise ShellJump(kind, arguments == ["0"] if arguments else shell.status)


def _call_function(shell: Interpreter, name: str, arguments: list[str]) -> Status:
    shell.hidden.append({})
    try:
        return _with_arguments(shell, arguments, partial(shell.run, shell.state.functions[name]))
    finally:
        for variable, (was_set, value) in shell.hidden.pop().items():
            shell.restore(variable, was_set, value)


def _with_arguments(shell: Interpreter, arguments: list[str] | None, body: Callable[[], Status]) -> Status:
    """Run a function or a file, up to its `return`."""
    outer = shell.state.arguments
    if arguments is not None:
        shell.state.arguments = tuple(arguments)
    try:
        return body()
    except ShellJump as jump:
        if jump.kind != "return":
            raise
        return jump.status
    finally:
        if arguments is not None:
            shell.state.arguments = outer


def _source(shell: Interpreter, arguments: list[str]) -> Status | None:
    texts = shell.read(arguments[0]) if arguments else []
    if not texts:
        shell.record(["source", *arguments])
        return unresolved("status", "source")
    if len(texts) > 1:
        shell.record(["source", unresolved(texts)])
    outer = shell.state.get("BASH_SOURCE")
    shell.state.set("BASH_SOURCE", shell.path(arguments[0]))
    try:
        return _with_arguments(shell, arguments[1:] or None, partial(shell.run_text, texts[0]))
    finally:
        shell.state.set("BASH_SOURCE", outer)


def _bash(shell: Interpreter, arguments: list[str]) -> Status | None:
    """Another shell, which sees only the variables that are exported."""
    while arguments and re.fullmatch("-[eux]+", arguments[0]):
        arguments = arguments[1:]
    is_inline = len(arguments) == 2 and arguments[0] == "-c"
    if not is_inline and not (arguments and shell.read(arguments[0])):
        return None

    def child() -> Status:
        inherited = shell.state.exported | {"HOME", "PWD"}
        shell.state.variables = {name: value for name, value in shell.state.variables.items() if name in inherited}
        shell.state.arguments = ()
        if is_inline:
            return shell.run_text(arguments[1])
        shell.state.set("0", shell.path(arguments[0]))
        return _source(shell, arguments) or False

    return shell.in_subshell(child)


def _eval(shell: Interpreter, arguments: list[str]) -> Status | None:
    if arguments and not is_resolved(arguments[0][:1]):
        return None
    return shell.run_text(" ".join(arguments))


def _set(shell: Interpreter, arguments: list[str]) -> Status:
    for place, argument in enumerate(arguments):
        if argument == "allexport" or re.fullmatch(r"[-+][a-z]*a[a-z]*", argument):
            shell.state.exports_all = arguments[place - 1 if argument == "allexport" else place].startswith("-")
        elif argument == "--" or not (argument.startswith(("-", "+")) or (place and arguments[place - 1][-1] == "o")):
            shell.state.arguments = tuple(arguments[place + 1 if argument == "--" else place :])
            break
    return True


def _shift(shell: Interpreter, arguments: list[str]) -> Status | None:
    count = arguments[0] if arguments else "1"
    if not count.isdecimal():
        return None
    shell.state.arguments = shell.state.arguments[int(count) :]
    return True


def _read(shell: Interpreter, arguments: list[str]) -> Status:
    """`read`, `mapfile` and `getopts` set the variables that they name."""
    token = unresolved(arguments, shell.input, shell.state.arguments, shell.state.variables.get("IFS"))
    for name in [*filter(str.isidentifier, arguments), "REPLY", "OPTARG", "MAPFILE"]:
        shell.state.set(name, unresolved(token, name))
    return token


def _getopts(shell: Interpreter, arguments: list[str]) -> Status:
    return _read(shell, arguments[1:]) if shell.state.arguments or len(arguments) > 2 else False


def _let(shell: Interpreter, arguments: list[str]) -> Status:
    return conditions.is_nonzero(shell.calculate(",".join(arguments)))


def _cd(shell: Interpreter, arguments: list[str]) -> Status:
    folder = next((argument for argument in arguments if argument not in ("--", "-P", "-L")), shell.state.text("HOME"))
    shell.state.variables["PWD"] = shell.path(folder)
    if not shell.is_substituting:
        shell.record(["cd", folder])
    return True


def _printf(shell: Interpreter, arguments: list[str]) -> Status | None:
    if arguments[:1] != ["-v"] or len(arguments) < 3:
        return None
    shell.state.set(arguments[1], unresolved(arguments[2:]))
    return True


def _tee(shell: Interpreter, arguments: list[str]) -> Status:
    for name in arguments:
        if not name.startswith("-"):
            shell.write(name, shell.input)
    shell.print(shell.input)
    return True


def _printing(result: Callable[[Interpreter, list[str]], str | None]) -> Builtin:
    """A command that prints what `result` gives for its arguments."""

    def builtin(shell: Interpreter, arguments: list[str]) -> Status | None:
        text = result(shell, [argument for argument in arguments if argument != "--"])
        if text is None:
            return None
        shell.print(text)
        return True

    return builtin


def _echo(shell: Interpreter, arguments: list[str]) -> Status:
    if arguments[:1] == ["-n"]:
        shell.print(" ".join(arguments[1:]))
    else:
        shell.print(unresolved(arguments) if arguments[:1] == ["-e"] else " ".join(arguments) + "\n")
    return True


def _cat(shell: Interpreter, names: list[str]) -> str:
    return "".join(shell.input if name == "-" else shell.content(name) for name in names or ["-"])


def _dirname(shell: Interpreter, names: list[str]) -> str | None:
    return (posixpath.dirname(names[0].rstrip("/")) or ".") + "\n" if len(names) == 1 and is_resolved(*names) else None


def _basename(shell: Interpreter, names: list[str]) -> str | None:
    return posixpath.basename(names[0].rstrip("/")) + "\n" if len(names) == 1 and is_resolved(*names) else None


def _realpath(shell: Interpreter, names: list[str]) -> str | None:
    return shell.path(names[-1]) + "\n" if names and names[:-1] in ([], ["-f"]) else None


def _expr(shell: Interpreter, words: list[str]) -> str | None:
    expression = " ".join(words)
    return shell.calculate(expression) + "\n" if re.fullmatch(r"[1-9]\d*( [-+*/%] [1-9]\d*)*", expression) else None


def _seq(shell: Interpreter, bounds: list[str]) -> str | None:
    with suppress(ValueError):
        first, last = map(int, ["1", *bounds] if len(bounds) == 1 else bounds)
        if last - first < 10_000:
            return "".join(f"{number}\n" for number in range(first, last + 1))
    return None


_BUILTINS: dict[str, Builtin] = {
    "source": _source,
    ".": _source,
    "bash": _bash,
    "sh": _bash,
    "eval": _eval,
    "set": _set,
    "shift": _shift,
    "read": _read,
    "mapfile": _read,
    "readarray": _read,
    "getopts": _getopts,
    "let": _let,
    "cd": _cd,
    "printf": _printf,
    "tee": _tee,
    "echo": _echo,
    "shopt": lambda shell, arguments: shell.give_up() if "nocasematch" in arguments else True,
    "false": lambda shell, arguments: False,
    "test": lambda shell, arguments: conditions.evaluate_test(
        [conditions.ConditionOperand(text) for text in arguments]
    ),
    "pwd": _printing(lambda shell, arguments: shell.state.text("PWD") + "\n"),
    "cat": _printing(_cat),
    "dirname": _printing(_dirname),
    "basename": _printing(_basename),
    "realpath": _printing(_realpath),
    "readlink": _printing(_realpath),
    "expr": _printing(_expr),
    "seq": _printing(_seq),
}
