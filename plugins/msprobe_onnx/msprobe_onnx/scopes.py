"""The module that each op lies in, from whatever the exporter has left of it."""

import ast
import re
from collections import defaultdict
from typing import NamedTuple

from msprobe_core.ops.paths import prefixes
from msprobe_onnx.graph import PIECE
from msprobe_onnx.ops import GraphOp

_FRAME = re.compile(r'File "(.+)", line (\d+)|^(\S.*\.py)\((\d+)\): ', re.MULTILINE)
_IN_PYTORCH = re.compile(r"(^|[/\\])torch[/\\]")
_TRACED_VALUE = re.compile(r"(/.*)_output_\d+")
_FUSION = re.compile(r"/\w+Fusion(/|_|$).*")
_LATER_CALL = re.compile(r"_\d+$")
_DOTTED_NAME = re.compile(r"([\w.]+)\.[a-zA-Z]\w*")


class ModuleFacts(NamedTuple):
    kind: str = ""
    source: str = ""


class Scopes:
    def __init__(self, ops: list[GraphOp]) -> None:
        self.modules: dict[str, ModuleFacts] = {}
        """By path, those that are known to have been called."""
        self.paths: dict[GraphOp, str] = {}
        traced = {op: path for op in ops if not self._read_metadata(op) and (path := self._read_name(op)) is not None}
        self._join_later_calls(traced)
        for op in ops:
            if op.weights and op not in self.paths:
                owners = (_DOTTED_NAME.fullmatch(weight.name) for weight in op.weights.values())
                if path := next((owner[1] for owner in owners if owner), None):
                    self.paths[op], self.modules[path] = path, self.modules.get(path, ModuleFacts())
        unnamed = {op for op in ops if op.weights and op not in self.paths}
        self._place_nameless(ops)
        # The diagnosis knows a layer by its weights, and a quantised one only as a module of its own.
        quantised = {self.paths[op] for op in ops if op.quantiser.bits}
        kinds: dict[str, set[str]] = defaultdict(set)
        for op in ops:
            if op.kind == "Reshape" and self.paths[op] in quantised:
                self.paths[op] = self.paths[op].rpartition(".")[0]
            for path in prefixes(self.paths[op]):
                kinds[path].add(op.weights["weight"].name if op.quantiser.bits else "")
        for op in ops:
            if op in unnamed or (op.quantiser.bits and (len(kinds[self.paths[op]]) > 1 or not self.paths[op])):
                self.paths[op] = f"{self.paths[op]}.{node_name(op).replace('.', '_')}".lstrip(".")
                self.modules[self.paths[op]] = ModuleFacts()

    def chain(self, op: GraphOp) -> list[str]:
        """The modules around it, the outermost first."""
        return [path for path in reversed(prefixes(self.paths[op])) if path and path in self.modules]

    def _read_metadata(self, op: GraphOp) -> bool:
        """That of the dynamo exporter, whose lists begin with the model and end with the operator."""
        notes = _notes(op)
        if "name_scopes" not in notes or "class_hierarchy" not in notes:
            return False
        paths, kinds = (ast.literal_eval(notes[key])[1:-1] for key in ("name_scopes", "class_hierarchy"))
        if kinds and "BatchNorm" in kinds[-1] and op.kind.startswith(("Conv", "Linear")):
            return False  # the norm was folded into this layer, whose weight still has its name
        lines, outer = _lines(op), ""
        for depth, (path, kind) in enumerate(zip(paths, kinds)):
            # A module that two parents share has the path under which the first one holds it.
            outer = path if not outer or path.startswith(f"{outer}.") else f"{outer}.{path.rpartition('.')[2]}"
            line = lines[depth] if len(lines) == len(paths) + 1 else ""
            self.modules.setdefault(outer, ModuleFacts(kind, "" if _IN_PYTORCH.search(line) else line))
        self.paths[op] = outer
        return True

    def _read_name(self, op: GraphOp) -> str | None:
        """That of the TorchScript exporter, such as `/encoder/layer.0/Add`. A fused node keeps it in its result's."""
        name = _FUSION.sub("", op.nodes[0].name)
        if not name.startswith("/") and (value := _TRACED_VALUE.fullmatch(op.outputs[0])):
            name = value[1]
        if not name.startswith("/") or PIECE in name or op.kind == "QuantizeLinear":
            return None
        path = previous = ""
        for part in name.split("/")[1:-1]:
            # The children of a Sequential repeat its name: `/layers/layers.0`.
            is_item = previous and re.fullmatch(rf"{re.escape(previous)}(\.\d+)+(_\d+)?", part)
            path = path + part.removeprefix(previous) if is_item else f"{path}.{part}".lstrip(".")
            self.modules.setdefault(path, ModuleFacts())
            previous = part
        return path

    def _join_later_calls(self, traced: dict[GraphOp, str]) -> None:
        """TorchScript calls the second call of `act` `act_1`. A module that has this name has its own weights."""
        weights: dict[str, set[str]] = defaultdict(set)
        for op, path in traced.items():
            for outer in prefixes(path):
                weights[outer].update(weight.name for weight in op.weights.values())
        for op, path in traced.items():
            first = _LATER_CALL.sub("", path)
            self.paths[op] = first if first in self.modules and weights[path] <= weights[first] else path

    def _place_nameless(self, ops: list[GraphOp]) -> None:
        """In the innermost module that holds both the op before it and one that takes its result or its operands."""
        readers: dict[str, set[str]] = defaultdict(set)
        for op in reversed(ops):
            paths = {self.paths[op]} if op in self.paths else set().union(*(readers[name] for name in op.outputs))
            for name in op.inputs:
                readers[name] |= paths
        makers: dict[str, int] = {}
        for place, op in enumerate(ops):
            if op not in self.paths:
                latest = max((makers[name] for name in op.inputs if name in makers), default=None)
                before = "" if latest is None else self.paths[ops[latest]]
                near = {path for name in (*op.inputs, *op.outputs) for path in readers[name]}
                around = {outer for path in near for outer in prefixes(path)}
                self.paths[op] = next((outer for outer in prefixes(before) if outer in around), "")
            makers.update(dict.fromkeys(op.outputs, place))


def node_name(op: GraphOp) -> str:
    return op.nodes[0].name.partition(PIECE)[0] or op.outputs[0].partition(PIECE)[0]


def source_of(op: GraphOp) -> str:
    """The innermost line outside PyTorch, where the file keeps any."""
    own = [line for line in _lines(op) if not _IN_PYTORCH.search(line)]
    return own[-1] if own else f"node {node_name(op)}"


def _notes(op: GraphOp) -> dict[str, str]:
    entries = next((node.metadata_props for node in op.nodes if node.metadata_props), ())
    return {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in entries}


def _lines(op: GraphOp) -> list[str]:
    """The outermost first, which TorchScript writes last."""
    frames = _FRAME.findall(_notes(op).get("stack_trace", "")) or _FRAME.findall(op.nodes[0].doc_string)[::-1]
    return [":".join(filter(None, frame)) for frame in frames]
