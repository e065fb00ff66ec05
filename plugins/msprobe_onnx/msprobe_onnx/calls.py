"""Gather the ops into calls of modules. A call's inputs and outputs are the values that cross its border."""

from collections import Counter
from dataclasses import dataclass

from msprobe_onnx.ops import GraphOp
from msprobe_onnx.scopes import Scopes


@dataclass(eq=False)
class GraphCall:
    path: str
    ops: list[GraphOp]
    """All inside it, at any depth."""
    parts: list["GraphOp | GraphCall"]
    """Its own ops and the calls directly inside it, each after those that it reads."""
    inputs: list[str]
    outputs: list[str]


class CallTree:
    def __init__(self, ops: list[GraphOp], scopes: Scopes, outputs: list[str]) -> None:
        self._chains = {op: scopes.chain(op) for op in ops}
        self._uses = Counter([*outputs, *(name for op in ops for name in op.inputs)])
        self.parts = self._parts(ops, 0)

    def _parts(self, ops: list[GraphOp], depth: int) -> list[GraphOp | GraphCall]:
        """A call has ended when an op outside it reads one of its values, or when its first layer runs again."""
        parts: list[GraphOp | GraphCall] = []
        running: dict[str, list[GraphOp]] = {}
        makers: dict[str, list[GraphOp]] = {}
        for op in ops:
            path = self._chains[op][depth] if depth < len(self._chains[op]) else None
            for inside in (makers[name] for name in op.inputs if name in makers):
                other = self._chains[inside[0]][depth]
                if other != path and running.get(other) is inside:
                    parts.append(self._call(other, running.pop(other), depth))
            if path is None:
                parts.append(op)
                continue
            if self._begins_again(running.get(path, []), op):
                parts.append(self._call(path, running.pop(path), depth))
            running.setdefault(path, []).append(op)
            makers.update(dict.fromkeys(op.outputs, running[path]))
        return [*parts, *(self._call(path, inside, depth) for path, inside in running.items())]

    def _begins_again(self, inside: list[GraphOp], op: GraphOp) -> bool:
        first = next((earlier for earlier in inside if earlier.weights), None)
        if first is None or (first.kind, self._chains[first]) != (op.kind, self._chains[op]):
            return False
        return [weight.name for weight in first.weights.values()] == [weight.name for weight in op.weights.values()]

    def _call(self, path: str, ops: list[GraphOp], depth: int) -> GraphCall:
        made = dict.fromkeys(name for op in reversed(ops) for name in op.outputs)
        read = Counter(name for op in ops for name in op.inputs)
        outputs = [name for name in made if self._uses[name] > read[name]]
        return GraphCall(path, ops, self._parts(ops, depth + 1), [name for name in read if name not in made], outputs)
