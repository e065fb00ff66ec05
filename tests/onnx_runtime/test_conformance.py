from onnx import helper

from msprobe_core.testing import RunnerConformance
from tests.onnx_runtime.graphs import built, session


class TestOnnxRuntime(RunnerConformance):
    framework = "onnxruntime"

    def model(self, first, second):
        nodes = [
            helper.make_node("MatMul", ["x", "folded"], ["hidden"], "/first/MatMul"),
            helper.make_node("Tanh", ["hidden"], ["active"], "/act/Tanh"),
            helper.make_node("Gemm", ["active", "second.weight"], ["y"], "/second/Gemm", transB=1),
        ]
        return session(built(nodes, {"x": first}, ["y"], {"folded": first.T, "second.weight": second}))

    def call(self, model, x):
        return model.run(None, {"x": x})
