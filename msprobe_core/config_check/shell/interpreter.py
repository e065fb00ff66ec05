"""Follow a script's statements. Where only a run could tell which way it goes, follow both ways."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

from tree_sitter import Node

from msprobe_core.config_check.shell import conditions
from msprobe_core.config_check.shell.files import absolute, read_named
from msprobe_core.config_check.shell.state import (
    HOME_FOLDER,
    SCRIPT_FOLDER,
    START_FOLDER,
    Array,
    ShellState,
    Status,
    Value,
    as_array,
    is_resolved,
    unresolved,
)
from msprobe_core.config_check.shell.syntax import Span, code_of, inside, leaves, parse, text_of, words_of
from msprobe_core.config_check.shell.words import LONGEST_TEXT, Expander, TooLongError

_MOST_STATEMENTS = 200_000
_MOST_ROUNDS = 256  # of one loop
_LOG = re.compile(r"/dev/.*|\d|-|.*\.(log|out|err)", re.DOTALL)


@dataclass
class ShellCommand:
    """A command that the script may start, or something else that it does and that can affect one."""

    words: list[str]
    exports: dict[str, str] = field(default_factory=dict)
    condition: str = ""
    """A token, if it is not known whether the script gets here."""
    input: str = ""


class ShellJump(Exception):
    """`break`, `continue`, `return` or `exit`."""

    def __init__(self, kind: str, status: Status = True) -> None:
        self.kind, self.status = kind, status


class Interpreter(Expander):
    """`call` carries out a simple command, given its expanded words."""

    def __init__(
        self, script: Path, environment: Mapping[str, str], call: Callable[["Interpreter", list[str]], Status]
    ) -> None:
        name = f"{SCRIPT_FOLDER}/{script.name}"
        self.state = ShellState(environment, {"0": name, "BASH_SOURCE": name, "PWD": START_FOLDER, "HOME": HOME_FOLDER})
        self.commands: list[ShellCommand] = []
        self.input = ""
        """What the present command is given to read."""
        self.is_substituting = False
        self.status: Status = True
        self.hidden: list[dict[str, tuple[bool, Value]]] = []
        """For each open function, whether the variables that its `local` ones hide were set, and to what."""
        self._script, self._call = script.absolute(), call
        self._output: list[str] = []
        self.conditions: list[str] = []
        """The tokens of the open branches that may or may not be taken."""
        self._roots: list[Node] = []
        self._written: dict[str, str] = {}
        self._statements = 0
        self._open_jumps = 0

    def run_text(self, text: str) -> Status:
        root = parse(text)
        self._roots.append(root)
        if root.has_error:
            self.give_up()
        return self.run_all(root.children)

    def give_up(self) -> str:
        """For what we cannot follow and what may affect anything: all code so far is compared as text too."""
        token = self.state.depending_on("\n".join(map(code_of, self._roots)))
        if not any(command.words == ["unparsed", token] for command in self.commands):
            self.record(["unparsed", token])
        return token

    def run_all(self, nodes: Iterable[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                status = self.run(node)
        return status

    def run(self, node: Node) -> Status:
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise TooLongError
        self.status = getattr(self, f"_run_{node.type}", self._run_unknown)(node)
        self.state.variables["?"] = self.status if isinstance(self.status, str) else str(int(not self.status))
        return self.status

    def record(self, words: list[str], exports: dict[str, str] | None = None) -> None:
        condition = unresolved(self.conditions) if self.conditions else ""
        self.commands.append(ShellCommand(words, exports or {}, condition, self.input))

    def print(self, text: str) -> None:
        self._output.append(unresolved(self.conditions, text) if self.conditions else text)

    def write(self, name: str, text: str) -> None:
        """A file that the script writes may be the configuration of what it starts."""
        if name != "/dev/null":
            self._written[self.path(name)] = unresolved(self._written.get(self.path(name)), text)
        if text and not _LOG.fullmatch(name):
            self.record(["write", name, text])

    def path(self, name: str) -> str:
        return absolute(self.state.text("PWD"), name)

    def read(self, name: str) -> list[str]:
        path = self.path(name)
        return [self._written[path]] if path in self._written else read_named(path, self._script)

    def content(self, name: str) -> str:
        texts = self.read(name)
        return texts[0] if len(texts) == 1 else unresolved(name, texts)

    def output_of(self, substitution: Node) -> str:
        outer = self.is_substituting, self.conditions
        self.is_substituting, self.conditions = True, []
        try:
            with self._capturing() as output:
                self.in_subshell(partial(self.run_all, substitution.children))
        finally:
            self.is_substituting, self.conditions = outer
        return "".join(output)

    def in_subshell(self, body: Callable[[], Status]) -> Status:
        outer, hidden = self.state, self.hidden
        self.state, self.hidden = outer.copy(), []
        try:
            return body()
        except ShellJump as jump:
            return jump.status
        finally:
            self.state, self.hidden = outer, hidden

    def branch(self, status: Status, then: Callable[[], Status], otherwise: Callable[[], Status]) -> Status:
        if isinstance(status, bool):
            return then() if status else otherwise()
        before, states, results = self.state, [], []
        for number, body in enumerate((then, otherwise)):
            self.state = before.copy()
            self.conditions.append(f"{status}{number}")
            try:
                results.append(body())
                states.append(self.state)
            except ShellJump as jump:
                self._note_open_jump(jump, before)
            finally:
                self.conditions.pop()
        if len(states) == 2:
            functions = [state.functions for state in states]
            if any(functions[1].get(name, body) != body for name, body in functions[0].items()):
                self.give_up()
            self.state = states[0].merged(status, states[1])
        else:
            self.state = states[0] if states else before
        return results[0] if len(states) == 2 and results[0] == results[1] else unresolved(status, results)

    def _note_open_jump(self, jump: ShellJump, before: ShellState) -> None:
        """We go on as if the script had not jumped, so what it set on the way to the jump is compared here."""
        self._open_jumps += 1
        if jump.kind != "exit":
            changed = {name: value for name, value in self.state.variables.items() if value != before.get(name)}
            self.record([jump.kind, unresolved(changed, jump.status)])

    @contextmanager
    def _capturing(self, given: str | None = None) -> Iterator[list[str]]:
        outer = self._output, self.input
        self._output, self.input = [], self.input if given is None else given
        try:
            yield self._output
        finally:
            self._output, self.input = outer

    def _run_unknown(self, node: Node) -> Status:
        token = self.give_up()
        if node.type == "ERROR":
            self.run_all(child for child in node.children if hasattr(self, f"_run_{child.type}"))
        return token

    # Commands and assignments

    def _run_command(self, node: Node, more: Iterable[str] = ()) -> Status:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        redirects = [child for child in node.children if child.type.endswith("_redirect")]
        rest = [child for child in node.children if child not in assignments and child not in redirects]
        words = [*self.arguments(words_of(node, rest)), *more]
        if not words:
            return self.run_all(assignments)
        before = self.state.copy()
        names = [self.assign(assignment) for assignment in assignments]
        self.state.exported |= set(names)
        try:
            return self._redirected(redirects, partial(self._call, self, words))
        finally:
            for name in names:
                self.restore(name, name in before.variables, before.get(name))
            self.state.exported -= set(names) - before.exported

    def restore(self, name: str, was_set: bool, value: Value) -> None:
        self.state.variables[name] = value
        if not was_set:
            del self.state.variables[name]

    def _run_variable_assignment(self, node: Node) -> Status:
        self.status = True
        self.assign(node)
        return self.status

    def assign(self, node: Node) -> str:
        """Returns the variable's name."""
        target, sign = node.children[:2]
        name = text_of(target).partition("[")[0]
        old = self.state.get(name)
        kept = old if sign.type == "+=" else None
        if node.children[-1].type == "array":
            self.state.set(name, self._array(name, node.children[-1], as_array(kept)))
            return name
        text = self.text(Span(node, sign.end_byte, node.end_byte))
        if name in self.state.integers:
            text = self.calculate(f"{as_array(kept).get('0', '')}+({text or 0})")
            kept = None
        if target.type == "subscript" or isinstance(old, dict):
            index = self.index(name, inside(target, len(name) + 1, 1)) if target.type == "subscript" else "0"
            array = as_array(old) | {index: as_array(kept).get(index, "") + text}
            self.state.set(name, dict(sorted(array.items(), key=lambda item: (len(item[0]), item[0]))))
        else:
            self.state.set(name, as_array(kept).get("0", "") + text)
        return name

    def _array(self, name: str, node: Node, kept: Array) -> Array:
        array = dict(kept)
        position = max((int(index) + 1 for index in array if index.isdecimal()), default=0)
        for word in words_of(node, node.children[1:-1]):
            if match := re.match(rb"\[([^\]]*)\]=", word.text.encode()):
                index = self.index(name, Span(node, word.start + 1, word.start + match.end(1)))
                array[index] = self.text(word._replace(start=word.start + match.end()))
                position = int(index) + 1 if index.isdecimal() else position
                continue
            for item in self.arguments([word]):
                array[str(position)] = item
                position += 1
        if sum(len(item) + 8 for item in array.values()) > LONGEST_TEXT:
            raise TooLongError
        return array

    def _run_declaration_command(self, node: Node) -> Status:
        """`export`, `local`, `declare`, `typeset` and `readonly`."""
        keyword, options = node.children[0].type, ""
        for word in words_of(node, node.children[1:]):
            child = next(child for child in node.children if child.start_byte == word.start)
            if child.type == "variable_assignment" and child.end_byte == word.end:
                self._declare(keyword, options, text_of(child.children[0]).partition("[")[0])
                self.assign(child)
                continue
            for text in self.arguments([word]) if child.type != "variable_assignment" else [self.text(word)]:
                name, sign, value = text.partition("=")
                if text.startswith("-"):
                    options += text
                elif not name.isidentifier():
                    self.record([keyword, text])
                else:
                    self._declare(keyword, options, name)
                    if sign or (self.hidden and keyword == "local"):
                        self.state.set(name, value if sign else None)
        if set(options) - set("-aAgirx"):  # references to other variables, and changes of case
            self.give_up()
        return True

    def _declare(self, keyword: str, options: str, name: str) -> None:
        if self.hidden and keyword in ("local", "declare", "typeset") and "g" not in options:
            self.hidden[-1].setdefault(name, (name in self.state.variables, self.state.get(name)))
        if keyword == "export" or "x" in options:
            self.state.exported |= {name}
        if "A" in options:
            self.state.associative |= {name}
        if "i" in options:
            self.state.integers |= {name}

    def _run_unset_command(self, node: Node) -> Status:
        for name in self.arguments(words_of(node, node.children[1:])):
            if name.isidentifier():
                self.state.set(name, None)
            elif match := re.fullmatch(r"(\w+)\[(\d+)\]", name):
                items = as_array(self.state.get(match[1])).items()
                self.state.set(match[1], {index: item for index, item in items if index != match[2]})
            elif name != "-v":
                self.give_up()
        return True

    def _run_function_definition(self, node: Node) -> Status:
        self.state.functions[text_of(node.named_children[0])] = node.children_by_field_name("body")[0]
        return True

    # Redirections and pipes

    def _run_redirected_statement(self, node: Node) -> Status:
        bodies = node.children_by_field_name("body")
        redirects = [child for child in node.named_children if child.type.endswith("_redirect")]
        if bodies and bodies[0].type == "list":  # in `a && b > file`, the file is that of `b` alone
            return self._run_list(bodies[0], partial(self._with_redirects, redirects))
        return self._with_redirects(redirects, bodies[0] if bodies else None)

    def _with_redirects(self, redirects: list[Node], body: Node | None) -> Status:
        """tree-sitter puts all that follows a redirection on its line inside it: arguments, pipes and lists."""
        redirects = redirects + [inner for outer in redirects for inner in outer.children_by_field_name("redirect")]
        more, piped, following = [], [], []
        for redirect in redirects:
            later = words_of(redirect, redirect.children_by_field_name("destination"))[1:]
            more += self.arguments(later + words_of(redirect, redirect.children_by_field_name("argument")))
            piped += [stage for child in redirect.children if child.type == "pipeline" for stage in child.children]
            following += redirect.children_by_field_name("right")

        def run_body() -> Status:
            if body is not None and body.type == "command":
                return self._run_command(body, more)
            if more:
                self.record(["arguments", *more])
            return True if body is None else self.run(body)

        first = partial(self._redirected, redirects, run_body)
        status = self._pipe(first, piped) if piped else first()
        return self.run_all(following) if following else status

    def _redirected(self, redirects: list[Node], body: Callable[[], Status]) -> Status:
        given, written = None, None
        for redirect in redirects:
            sign = next(child.type for child in redirect.children if not child.is_named)
            targets = words_of(redirect, redirect.children_by_field_name("destination"))
            if redirect.type == "heredoc_redirect":
                given = self._here_document(redirect)
            elif redirect.type == "herestring_redirect":
                given = self.text(words_of(redirect, redirect.named_children)[0]) + "\n"
            elif targets and sign == "<":
                given = self.content(self.text(targets[0]))
            elif targets and not text_of(redirect).lstrip().startswith("2"):
                written = self.text(targets[0])
        output: list[str] = []
        try:
            with self._capturing(given) as output:
                return body()
        finally:
            if written is None:
                self._output += output
            else:
                self.write(written, "".join(output))

    def _run_file_redirect(self, node: Node) -> Status:
        """As in `$(< file)`."""
        return self._redirected([node], partial(self._call, self, ["cat"]))

    def _here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        if "heredoc_body" not in parts:
            return self.state.depending_on(text_of(redirect))
        is_literal = re.search(r"""['"\\]""", text_of(parts["heredoc_start"]))
        return text_of(parts["heredoc_body"]) if is_literal else self.text(inside(parts["heredoc_body"]), True)

    def _run_pipeline(self, node: Node) -> Status:
        return self._pipe(partial(self.run, node.children[0]), node.children[1:])

    def _pipe(self, first: Callable[[], Status], later: list[Node]) -> Status:
        given = None
        stages: list[Callable[[], Status]] = [partial(self.run_all, [node]) for node in later if node.is_named]
        for stage in [first, *stages]:
            with self._capturing(given) as output:
                status = self.in_subshell(stage)
            given = "".join(output)
        self._output += output
        return status

    # Branches and loops

    def _run_list(self, node: Node, run_last: Callable[[Node], Status] | None = None) -> Status:
        status = self.run(node.children[0])
        run_right = partial(run_last or self.run, node.children[-1])
        if any(child.type == "&&" for child in node.children):
            return self.branch(status, run_right, lambda: False)
        if status is True and re.match(r"(cd|mkdir|chmod)\s", text_of(node)):  # elsewhere we take these to succeed
            status = unresolved("status")
        return self.branch(status, lambda: True, run_right)

    def _run_negated_command(self, node: Node) -> Status:
        return conditions.negated(self.run_all(node.children))

    def _run_subshell(self, node: Node) -> Status:
        return self.in_subshell(partial(self.run_all, node.children))

    def _run_compound_statement(self, node: Node) -> Status:
        if node.children[0].type == "((":
            return conditions.is_nonzero(self.number(Span(node, node.children[0].end_byte, node.end_byte - 2)))
        return self.run_all(node.children)

    _run_do_group = _run_variable_assignments = _run_else_clause = _run_compound_statement

    def _run_test_command(self, node: Node) -> Status:
        if node.children[0].type == "((":
            return self._run_compound_statement(node)
        words = words_of(node, leaves(node.children[1:-1]))
        if node.children[0].type == "[":
            return conditions.evaluate_test([conditions.ConditionOperand(text) for text in self.arguments(words)])
        operands = []
        for place, word in enumerate(words):
            is_number = any(other.text in conditions.COMPARISONS for other in words[max(place - 1, 0) : place + 2])
            text = self.number(word) if is_number and word.text.isidentifier() else self.text(word)
            is_plain = not re.search(r"""["'\\]|\[:""", word.text + text)
            operands.append(conditions.ConditionOperand(text, self.pattern(word), is_plain))
        status = conditions.evaluate_test(operands)
        if "=~" in text_of(node):
            self.state.set("BASH_REMATCH", self.state.depending_on(text_of(node)))
        return status

    def _run_if_statement(self, node: Node) -> Status:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        return self._clauses([node, *clauses])

    def _clauses(self, clauses: list[Node]) -> Status:
        if not clauses:
            return True
        children = [child for child in clauses[0].children if child not in clauses]
        kinds = [child.type for child in children]
        if "then" not in kinds:
            return self.run_all(children)
        status = self.run_all(children[: kinds.index("then")])
        body = partial(self.run_all, children[kinds.index("then") :])
        return self.branch(status, body, partial(self._clauses, clauses[1:]))

    def _run_case_statement(self, node: Node) -> Status:
        subject = "".join(map(self.text, words_of(node, node.children_by_field_name("value"))))
        return self._case_items(subject, [child for child in node.children if child.type == "case_item"])

    def _case_items(self, subject: str, items: list[Node], falls_through: bool = False) -> Status:
        if not items:
            return True
        item, patterns = items[0], items[0].children_by_field_name("value")
        others = partial(self._case_items, subject, items[1:])

        def body() -> Status:
            status = self.run_all(child for child in item.children if child not in patterns)
            ending = item.children[-1].type
            return others(falls_through=ending == ";&") if ending in (";&", ";;&") else status

        found = [conditions.matches(subject, self.pattern(word)) for word in words_of(item, patterns)]
        return self.branch(falls_through or conditions.any_of(found), body, others)

    def _run_for_statement(self, node: Node) -> Status:
        name = text_of(node.children_by_field_name("variable")[0])
        words = words_of(node, node.children_by_field_name("value"))
        has_list = any(child.type == "in" for child in node.children)
        items = self.arguments(words) if has_list else list(self.state.arguments)
        remaining = list(reversed(items))

        def advance() -> Status:
            if not remaining:
                return False
            if is_resolved(remaining[-1]) and not re.search(r"[*?]|\{.*\.\.", remaining[-1]):
                self.state.set(name, remaining.pop())
                return True
            self.state.set(name, token := unresolved(remaining))
            return token

        return self._loop(node, advance, lambda: True, unresolved(items))

    def _run_while_statement(self, node: Node) -> Status:
        def holds() -> Status:
            status = self.run_all(node.children_by_field_name("condition"))
            return conditions.negated(status) if node.children[0].type == "until" else status

        return self._loop(node, holds, lambda: True)

    def _run_c_style_for_statement(self, node: Node) -> Status:
        marks = [child for child in node.children if child.type in ("((", ";", "))")][:4]
        first, test, update = (Span(node, left.end_byte, right.start_byte) for left, right in pairwise(marks))
        self.number(first)
        return self._loop(node, lambda: conditions.is_nonzero(self.number(test)), partial(self.number, update))

    def _loop(self, node: Node, holds: Callable[[], Status], update: Callable[[], object], items: str = "") -> Status:
        def one_round() -> Status:
            try:
                self.run_all(node.children_by_field_name("body"))
            except ShellJump as jump:
                if jump.kind != "continue":
                    raise
            update()
            return True

        jumps = self._open_jumps
        try:
            for rounds in range(_MOST_ROUNDS + 1):
                status = holds()
                if status is False:
                    return True
                is_retry = node.type == "while_statement" and self._open_jumps > jumps
                if status is not True or rounds == _MOST_ROUNDS or is_retry:
                    break
                one_round()
            # The number of further rounds is not known, so whatever they set depends on the whole loop.
            return self.branch(
                unresolved(status, items, self.state.depending_on(code_of(node))), one_round, lambda: True
            )
        except ShellJump as jump:
            if jump.kind != "break":
                raise
        return True
