import msadapter  # noqa: F401
import torch

from msprobe_core.testing import BackendConformance


class TestMindTorch(BackendConformance):
    framework = "mindtorch"
    module_class = torch.nn.Module

    def tensor(self, array):
        return torch.tensor(array)

    def parameter(self, array):
        return torch.nn.Parameter(torch.tensor(array))

    def differentiate(self, model, x, parameters):
        loss = model(x)
        loss.backward()
        return loss, [parameter.grad for parameter in parameters]
