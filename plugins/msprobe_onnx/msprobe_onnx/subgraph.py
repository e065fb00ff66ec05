"""Cut the nodes of a cause out of a file."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from msprobe_core.compare.verdict import Cause
from msprobe_core.errors import MsprobeError
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_onnx.execution import typed
from msprobe_onnx.graph import reads
from msprobe_onnx.runner import SessionRunner


def write_subgraph(cause: Cause, model: Any, inputs: Any, folder: str | os.PathLike[str]) -> Path:
    """Write the nodes of the cause's call as `model.onnx`, with `inputs.npz` and `outputs.npz` from the real run.

    `model` and `inputs` are what `compare_models` was given. The files hold the call's weights and activations.
    """
    runner = SessionRunner(model)
    with tempfile.TemporaryDirectory() as scratch, DumpBuilder(scratch, runner.framework) as dump:
        runner.run(inputs, {}, dump)
    run, graph = runner.last, runner.exposed.graph
    assert run is not None
    call = run.records.get(cause.record) or run.records.get(cause.golden_record or "")
    if call is None:
        raise MsprobeError(f"This model has no call {cause.record}. Give the model and the inputs that were compared.")
    border = set(call.inputs)
    if cause.rule == "rewritten_call":  # it takes all the nodes that the optimiser has joined
        border = set(run.observed.real)
    outputs = call.outputs
    needed, nodes = set(outputs), list[onnx.NodeProto]()
    for node in reversed(graph.nodes):
        is_inside = any(name in outputs or (name in needed and name not in border) for name in node.output)
        if is_inside and node.op_type not in ("Shape", "Size"):
            nodes.insert(0, node)
            needed.update(reads(node))
    given = sorted(needed.difference(name for node in nodes for name in node.output))
    feeds = {name: run.finder.array(name) for name in given if name not in run.finder.fixed}
    results = {name: run.finder.array(name) for name in outputs}
    stored = [numpy_helper.from_array(run.finder.array(name), name) for name in given if name not in feeds]
    ends = ([typed(name, array, array.shape) for name, array in arrays.items()] for arrays in (feeds, results))
    part = helper.make_model(
        helper.make_graph(nodes, cause.module or "model", next(ends), next(ends), stored),
        ir_version=max(graph.model.ir_version, 4),
        opset_imports=graph.model.opset_import,
        functions=graph.model.functions,
    )
    for node in part.graph.node:  # the exporter's notes name the paths of the user's machine
        node.doc_string = ""
        del node.metadata_props[:]
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if taken := [name for name in ("model.onnx", "inputs.npz", "outputs.npz") if (folder / name).exists()]:
        raise MsprobeError(f"{folder / taken[0]} exists already. Choose a new folder.")
    onnx.save(part, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "outputs.npz", **results)
    return folder / "model.onnx"
