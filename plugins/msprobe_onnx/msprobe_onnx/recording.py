"""Add the calls of one run to a dump."""

from collections import defaultdict
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.building.quantised import Quantiser
from msprobe_onnx.calls import CallTree, GraphCall
from msprobe_onnx.execution import Observed, Values, is_numeric
from msprobe_onnx.graph import FileGraph
from msprobe_onnx.ops import GraphOp, Operand, OpFinder
from msprobe_onnx.scopes import Scopes, source_of

_BUFFERS = ("running_mean", "running_var")
_CLASSES = {kind: kind for kind in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "LayerNorm")} | {
    "LayerNormalization": "LayerNorm"
}
"""Of a module that is one such op, where the file does not say. Without it, a layer may pair with its parent."""


class RecordedRun:
    """Making one records the run."""

    def __init__(self, graph: FileGraph, feeds: Values, observed: Observed, dump: DumpBuilder) -> None:
        self.observed, self._dump = observed, dump
        self.finder = OpFinder(graph, observed.values)
        ops = self.finder.ops()
        self._scopes = Scopes(ops)
        self.calls: dict[str, list[GraphCall]] = defaultdict(list)
        """By path."""
        self.records: dict[str, GraphOp | GraphCall] = {}
        """By their names in the dump."""
        root = GraphCall("", ops, CallTree(ops, self._scopes, graph.outputs).parts, list(feeds), graph.outputs)
        self._add_call(root)

    def _add_call(self, call: GraphCall) -> None:
        weights: dict[str, Array] = {}
        for part in call.parts:
            if isinstance(part, GraphCall):
                self._add_call(part)
                continue
            for role, array in self._add_op(part).items():
                name = part.weights[role].name.removeprefix(f"{call.path}.")
                weights[name if role in weights else role] = array
        call.inputs = [name for name in call.inputs if name not in self.finder.fixed] or call.inputs
        call.outputs = list(self._arrays(call.outputs))
        own = [part for part in call.parts if isinstance(part, GraphOp)]
        kind, source = self._scopes.modules.get(call.path, ("", ""))
        layers = [op for op in own if len(call.ops) == 1 or (op.kind.endswith("Norm") and own == call.ops)]
        if call.path and len(call.ops) == 1:
            kind = kind or _CLASSES.get(call.ops[0].kind, "")
        inputs, outputs = self._arrays(call.inputs), self._arrays(call.outputs)
        added = self._dump.add_call(
            call.path,
            kind,
            sorted(inputs.values(), key=lambda array: array.dtype.kind != "f") if call.path else inputs,
            [*outputs.values()] if call.path else outputs,
            {role: array for role, array in weights.items() if role not in _BUFFERS},
            source or (source_of(own[0] if own else call.ops[-1]) if call.path else ""),
            settings=layers[0].settings if len(layers) == 1 else {},
            buffers={role: array for role, array in weights.items() if role in _BUFFERS},
            rewritten=self._rewritten(own),
            quantised=quantiser if any(quantiser := self._quantiser(call)) and inputs else None,
        )
        self.calls[call.path].append(call)
        self.records[added.name] = call

    def _add_op(self, op: GraphOp) -> dict[str, Array]:
        """Returns its weights."""
        weights = {role: np.asarray(weight.read(), order="C") for role, weight in op.weights.items()}
        if self._dump.wants_ops:
            arrays: dict[Operand, Any] = {op.weights[role]: array for role, array in weights.items()}
            arrays |= {name: self._arrays([name]).get(name) for name in op.inputs}
            inputs = {label: arrays.get(operand, operand) for label, operand in op.operands.items()}
            inputs |= {role: array for role, array in weights.items() if op.weights[role] not in op.operands.values()}
            outputs, path = [*self._arrays(op.outputs).values()], self._scopes.paths[op]
            added = self._dump.add_op(
                path,
                op.kind,
                inputs,
                outputs,
                weights if op.kind == "Embedding" and not path else {},  # so that its rows get no sketch
                source_of(op),
                settings=op.settings,
                rewritten=self._rewritten([op]),
                quantised=Quantiser(output=op.quantiser.output) if op.quantiser.output else None,
            )
            self.records[added.name] = op
        return weights

    def _quantiser(self, call: GraphCall) -> Quantiser:
        last = next((op for op in call.ops if op.outputs[:1] == call.outputs[:1]), None)
        if last is None or call.parts == [last]:
            return last.quantiser if last else Quantiser()
        return Quantiser(output=last.quantiser.output)

    def _arrays(self, names: list[str]) -> dict[str, Any]:
        return {name: array for name in names if is_numeric(array := self.finder.array(name))}

    def _rewritten(self, ops: list[GraphOp]) -> tuple[str, float] | None:
        found = (self.observed.rewritten.get(name) for op in ops for node in op.nodes for name in node.output)
        return max(filter(None, found), key=lambda rewritten: rewritten[1], default=None)
