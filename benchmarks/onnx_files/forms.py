"""What people do to a file before they run it. Each form uses up a model, and returns a session from the folder."""

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer

LEVELS = onnxruntime.GraphOptimizationLevel


def optimised(model, folder, level=LEVELS.ORT_ENABLE_ALL, saved_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, saved_as
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def plain(model, folder):
    return optimised(model, folder, LEVELS.ORT_DISABLE_ALL)


def saved_optimised(model, folder):
    optimised(model, folder, LEVELS.ORT_ENABLE_EXTENDED, str(folder / "saved.onnx"))
    return optimised(onnx.load(folder / "saved.onnx"), folder)


def fused(model, folder):
    """By onnxruntime.transformers."""
    return optimised(optimizer.optimize_model(model, opt_level=0).model, folder)


def half(model, folder):
    return optimised(float16.convert_float_to_float16(model, keep_io_types=True), folder)


def int8(model, folder):
    del model.graph.value_info[:]
    quantization.quantize_dynamic(model, folder / "saved.onnx", weight_type=quantization.QuantType.QUInt8)
    return optimised(onnx.load(folder / "saved.onnx"), folder)


def nameless(model, folder):
    """As from an old exporter, with numbers for names."""
    graph = model.graph
    names = {name: name for name in ("", *(value.name for value in (*graph.input, *graph.output)))}
    del graph.value_info[:]
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, str(len(names)))
    for number, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{number}"
        del node.metadata_props[:]
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, str(len(names))) for name in values]
    return optimised(model, folder)
