"""A small transformer block in PyTorch, and files of it that are written node by node."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

WIDTH = 32
IDS = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0))


class Output(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden, residual):
        return self.norm(self.dense(hidden) + residual)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.up = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act, self.output = nn.GELU(), Output()

    def forward(self, x):
        mixed = torch.softmax(self.query(x) @ self.key(x).transpose(1, 2) * 0.25, -1) @ x
        return self.output(self.act(self.up(mixed)), x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(50, WIDTH), nn.Sequential(Block(), Block())

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def seeded(kind, *args):
    """With no two weights alike, as after training."""
    torch.manual_seed(0)
    model = kind(*args).eval()
    for weight in filter(torch.is_floating_point, model.state_dict().values()):
        weight.add_(0.1 * torch.randn_like(weight))
    return model


def traced(model, *inputs, opset=20, **options):
    """By the TorchScript exporter, which takes a few milliseconds."""
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:
        torch.onnx.export(model, inputs, file, dynamo=False, opset_version=opset, **options)
        return onnx.load_from_string(file.getvalue())


def built(nodes, inputs, outputs, weights):
    """`inputs` has an array for each name."""
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "graph", given, [onnx.ValueInfoProto(name=name) for name in outputs], stored)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def session(file, level="ALL", **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if level is None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(file.SerializeToString(), options)


def node_named(file, name):
    (node,) = [node for node in file.graph.node if node.name == name]
    return node


def change_constant(file, node, change):
    """The node's stored operand, whether that is a weight or the result of a Constant."""
    stored = {tensor.name: tensor for tensor in file.graph.initializer}
    stored |= {other.output[0]: other.attribute[0].t for other in file.graph.node if other.op_type == "Constant"}
    tensor = next(stored[name] for name in node_named(file, node).input if name in stored)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array), array.dtype, order="C"), tensor.name))
    return file
