"""Find the definition that a call is judged against."""

from collections.abc import Mapping
from functools import partial

from msprobe_core.check.calls.arguments import is_cast
from msprobe_core.check.calls.cases import UNKNOWN_OP, RecordedCall, Unjudgeable
from msprobe_core.check.reference.operators import Function, Operators, load_operators
from msprobe_core.plugins import Plugins

REFERENCE_FRAMEWORK = "pytorch"


class References:
    """PyTorch on the CPU, and the definitions that the plugins offer."""

    def __init__(self, plugins: Plugins) -> None:
        self.operators = load_operators(plugins, REFERENCE_FRAMEWORK, "cpu")
        self._plugins = plugins
        self._tables: dict[str, tuple[dict[str, Function], dict[str, str]]] = {}

    def find(self, case: RecordedCall) -> Function:
        if is_cast(case):
            return cast_function(self.operators)
        definitions, namesakes = self._table(case.framework)
        op = case.bare_op
        func = definitions.get(f"{case.prefix}.{op}") or definitions.get(op)
        if func is not None:
            # A primitive is an object, and the arguments that it was made with are recorded as its defaults.
            return partial(func, case.forward.defaults) if case.prefix == "Primitive" else func
        func = self.operators.find(namesakes[case.prefix], op, {}) if case.prefix in namesakes else None
        if func is None:
            raise Unjudgeable(f"{UNKNOWN_OP}: there is no reference for it ({case.prefix}.{op})")
        return func

    def _table(self, framework: str) -> tuple[Mapping[str, Function], Mapping[str, str]]:
        if framework not in self._tables:
            definitions, namesakes = self._tables[framework] = ({}, {})
            for registry in self._plugins.api_registries(framework):
                definitions.update(registry.references() if registry.references else {})
                namesakes.update(registry.namesakes)
        return self._tables[framework]


def cast_function(operators: Operators) -> Function:
    func = operators.find("Tensor", "to", {})
    assert func is not None
    return func
