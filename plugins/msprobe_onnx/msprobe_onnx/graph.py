"""A file's graph, with its nodes in order and its fused nodes taken apart. External data stays on the disk."""

import copy
import heapq
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from msprobe_core.numerics.dtypes import Array

PIECE = "#"
"""Follows the name of a node or a value in the names that are derived from it."""
_SKIP_NORMS = {
    "SkipLayerNormalization": ("LayerNormalization", 2),
    "SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 1),
}


class FileGraph:
    def __init__(self, source: str | bytes) -> None:
        """From a path or from a file's content."""
        if isinstance(source, bytes):
            self.folder, self.model = None, onnx.load_from_string(source)
        else:
            self.model = onnx.load(source, "protobuf", load_external_data=False)
            self.folder = _follow_links(self.model.graph, Path(source).parent)
        graph = self.model.graph
        nodes = _in_order([piece for node in graph.node for piece in _pieces(node)])
        del graph.node[:]
        graph.node.extend(nodes)
        self.nodes: list[NodeProto] = list(graph.node)
        self.outputs: list[str] = [output.name for output in graph.output]
        self.stored: dict[str, TensorProto] = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                self.readers[name].append(node)

    def read(self, name: str) -> Array:
        tensor = self.stored[name]
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = copy.copy(tensor)  # reading it puts the data into it
        return numpy_helper.to_array(tensor, str(self.folder or ""))

    def only_reader(self, node: NodeProto | None, *kinds: str) -> NodeProto | None:
        """The node that alone takes this node's result, if it is of one of these kinds."""
        readers = self.readers[node.output[0]] if node and node.output[0] not in self.outputs else []
        return readers[0] if len(readers) == 1 and readers[0].op_type in kinds else None

    def maker(self, node: NodeProto | None, kind: str) -> NodeProto | None:
        """The node of this kind that gives this node an input."""
        makers = (self.makers.get(name) for name in (node.input if node else ()))
        return next((maker for maker in makers if maker and maker.op_type == kind), None)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what the bodies of an If, a Loop or a Scan take from outside."""
    names = list(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        names += [name for inner in body.node for name in reads(inner) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def attributes(node: NodeProto) -> dict[str, Any]:
    """Those that are numbers, lists of them or words."""
    found = {}
    for attribute in node.attribute:
        if attribute.type == attribute.FLOAT:
            found[attribute.name] = np.float32(attribute.f)
        elif attribute.type == attribute.STRING:
            found[attribute.name] = attribute.s.decode(errors="replace")
        elif attribute.type in (attribute.INT, attribute.INTS):
            found[attribute.name] = helper.get_attribute_value(attribute)
    return found


def _follow_links(graph: GraphProto, folder: Path) -> Path:
    """In a hub's cache, external data lies behind links. Name the files themselves, and return their folder."""
    entries = [entry for tensor in _tensors(graph) for entry in tensor.external_data if entry.key == "location"]
    files = [(folder / entry.value).resolve() for entry in entries]
    shared = Path(os.path.commonpath([file.parent for file in files] or [folder]))
    for entry, file in zip(entries, files):
        entry.value = str(file.relative_to(shared))
    return shared


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from _tensors(attribute.g) if attribute.HasField("g") else [attribute.t]


def _pieces(node: NodeProto) -> Iterator[NodeProto]:
    """A fused node takes in the bias of the layer before it and the add of its parent. Those get their own nodes."""

    def add(first: str, second: str, role: str, result: str = "") -> NodeProto:
        result = result or f"{node.output[0]}{PIECE}{role}"
        return helper.make_node("Add", [first, second], [result], f"{node.name}{PIECE}{result}")

    given, made = [*node.input, *[""] * 5], [*node.output, *[""] * 3]
    if node.op_type in _SKIP_NORMS and not (made[1] or made[2]):
        kind, weights = _SKIP_NORMS[node.op_type]
        if bias := given[2 + weights]:
            yield (biased := add(given[0], bias, "biased"))
            given[0] = biased.output[0]
        yield (total := add(given[0], given[1], "sum", made[3]))
        operands = [total.output[0], *filter(None, given[2 : 2 + weights])]
        yield helper.make_node(kind, operands, made[:1], node.name, epsilon=attributes(node).get("epsilon", 1e-12))
    elif node.op_type in ("BiasGelu", "FastGelu") and given[1]:
        yield (biased := add(given[0], given[1], "biased"))
        yield helper.make_node(node.op_type.removeprefix("Bias"), biased.output, made[:1], node.name, None, node.domain)
    else:
        yield node


def _in_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """As in the file, but each after the nodes that it reads. Converters append their nodes at the end."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    awaited = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    followers = defaultdict(list)
    for place, earlier in enumerate(awaited):
        for maker in earlier:
            followers[maker].append(place)
    ready, ordered = [place for place, earlier in enumerate(awaited) if not earlier], []
    while ready:
        ordered.append(nodes[place := heapq.heappop(ready)])
        for follower in followers[place]:
            awaited[follower].remove(place)
            if not awaited[follower]:
                heapq.heappush(ready, follower)
    return ordered
