import mindspore as ms

from msprobe_core.testing import BackendConformance


class TestMindSpore(BackendConformance):
    framework = "mindspore"
    module_class = ms.nn.Cell
    forward_method = "construct"

    def tensor(self, array):
        return ms.Tensor(array)

    def parameter(self, array):
        return ms.Parameter(ms.Tensor(array))

    def differentiate(self, model, x, parameters):
        return ms.value_and_grad(model, None, parameters)(x)
