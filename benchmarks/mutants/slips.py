"""The slips of one token that the lines of a running program could hold, and running the program with one of them."""

import ast
import copy
import gc
import inspect
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

_OPPOSITES = {ast.Add: ast.Sub, ast.Mult: ast.Div, ast.Lt: ast.LtE, ast.Gt: ast.GtE}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_LIKE_NAMES = 4  # two variables are mistaken for one another if they end in so many equal letters


class Slip(NamedTuple):
    definition: ast.stmt
    """The class or function at the top of the file that holds it."""
    code: CodeType
    right: ast.AST
    wrong: ast.AST
    modules: list[str]
    """The paths of the modules whose own code runs the line."""

    @property
    def source(self):
        return f"{Path(self.code.co_filename).name}:{self.right.lineno}"

    def __str__(self):
        return f"{self.source} `{ast.unparse(self.right):.70}` to `{ast.unparse(self.wrong):.70}`"


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _of_constant(node, _):
    if isinstance(node.value, bool):
        return [ast.Constant(not node.value)]
    if isinstance(node.value, int):
        return [ast.Constant(node.value + 1)]
    return [ast.Constant(2 * node.value or 0.5)] if isinstance(node.value, float) else []


def _of_arithmetic(node, _):
    opposite = _OPPOSITES.get(type(node.op))
    return [_with(node, op=opposite()), node.left, node.right] if opposite else []


def _of_comparison(node, _):
    opposite = _OPPOSITES.get(type(node.ops[0]))
    return [_with(node, ops=[opposite(), *node.ops[1:]])] if opposite else []


def _of_call(node, _):
    if len(node.args) < 2 or not all(isinstance(argument, ast.Name) for argument in node.args[:2]):
        return []
    return [_with(node, args=[node.args[1], node.args[0], *node.args[2:]])]


def _of_assignment(node, _):
    if not (isinstance(node.targets[0], ast.Name) and isinstance(node.value, ast.Call | ast.BinOp)):
        return []
    return [ast.Pass(), _with(node, value=ast.Call(ast.Attribute(node.value, "detach", ast.Load()), [], []))]


def _of_variable(node, variables):
    if not isinstance(node.ctx, ast.Load) or node.id not in variables:
        return []
    ending = node.id[-_LIKE_NAMES:]
    return [ast.Name(name, ast.Load()) for name in variables if name != node.id and name[-_LIKE_NAMES:] == ending]


_MISTAKES = {
    ast.Constant: _of_constant,
    ast.BinOp: _of_arithmetic,
    ast.Compare: _of_comparison,
    ast.UnaryOp: lambda node, _: [node.operand],
    ast.Call: _of_call,
    ast.Assign: _of_assignment,
    ast.Name: _of_variable,
}


def _executed_lines(file, model, run):
    """By line: its function's code, and the innermost modules that were running at the time.

    In a model's own file, a line outside every module is a backward kernel's, whose module is not known here.
    """
    paths = {id(module): path for path, module in model.named_modules()}
    codes, modules = {}, defaultdict(set)

    def owner(frame):
        while frame is not None and id(frame.f_locals.get("self")) not in paths:
            frame = frame.f_back
        return paths[id(frame.f_locals["self"])] if frame else None

    def on_event(frame, event, _):
        if frame.f_code.co_filename != file:
            return None
        if event == "line" and "<" not in frame.f_code.co_qualname:  # a nested function has no lasting object
            codes[frame.f_lineno] = frame.f_code
            modules[frame.f_lineno].add(owner(frame))
        return on_event

    earlier = sys.gettrace()
    sys.settrace(on_event)
    try:
        run(model)
    finally:
        sys.settrace(earlier)
    if file != inspect.getsourcefile(type(model)):
        return {line: (code, [""]) for line, code in codes.items()}
    return {line: (code, sorted(modules[line])) for line, code in codes.items() if None not in modules[line]}


class Source:
    """A file, with every slip in the lines of it that `run(model)` executes."""

    def __init__(self, file, model, run):
        lines = _executed_lines(file, model, run)
        self.slips = []
        for definition in ast.parse(Path(file).read_text()).body:
            for node in ast.walk(definition):
                if type(node) in _MISTAKES and node.lineno in lines:
                    code, modules = lines[node.lineno]
                    mistakes = _MISTAKES[type(node)](node, code.co_varnames)
                    self.slips += [Slip(definition, code, node, wrong, modules) for wrong in mistakes]
        functions = (found for found in gc.get_objects() if type(found) is FunctionType)
        self._functions = [function for function in functions if function.__code__.co_filename == file]

    @contextmanager
    def holding(self, slip):
        """The changed function keeps its file name and its line numbers."""
        wrong = ast.copy_location(copy.deepcopy(slip.wrong), slip.right)
        definition = copy.deepcopy(slip.definition, {id(slip.right): wrong})
        module = compile(ast.fix_missing_locations(ast.Module([definition], [])), slip.code.co_filename, "exec")
        changed = next(code for code in _nested(module) if _identity(code) == _identity(slip.code))
        functions = [function for function in self._functions if function.__code__ is slip.code]
        try:
            for function in functions:
                function.__code__ = changed
            yield
        finally:
            for function in functions:
                function.__code__ = slip.code


def _identity(code):
    return code.co_qualname, code.co_firstlineno


def _nested(code):
    inside = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(deeper for inner in inside for deeper in _nested(inner))]
