import tinynet

from msprobe_core.testing import BackendConformance


class TestTinynet(BackendConformance):
    framework = "tinynet"
    module_class = tinynet.Module

    def tensor(self, array):
        return tinynet.Tensor(array)

    def parameter(self, array):
        return tinynet.Parameter(array)

    def differentiate(self, model, x, parameters):
        loss = model(x)
        return loss, tinynet.gradients(loss, parameters)
