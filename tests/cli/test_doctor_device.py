import torch

from msprobe_core.cli import main
from msprobe_core.workflow.device_check import check_device
from msprobe_torch.accelerator.trial import TorchTrial


def test_every_check_passes_on_the_processor(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("\n  ok ") == 5


def test_a_device_that_is_absent_is_named(capsys):
    assert main(["doctor", "--device"]) == main(["doctor", "--device", "cuda"]) == 2
    said = capsys.readouterr().err
    assert "No accelerator was found" in said and "The device cuda cannot be used" in said


class FaultyTrial(TorchTrial):
    """A device that rounds what it summarises, and whose convolutions are off by 1% while they are recorded."""

    dtypes, models = ("float32",), ("CNN",)

    def __init__(self):
        super().__init__("cpu")
        self.device = "cpu:0"

    def summarise(self, array, transposed):
        return super().summarise(array * array.dtype.type(0.9999), transposed)

    def train(self, model, device, around):
        def faulty(module):
            if device == self.device and around.__name__ != "nullcontext":
                conv = module[3]
                conv.forward = lambda x: torch.nn.Conv2d.forward(conv, x) * 1.01
            return around(module)

        return super().train(model, device, faulty)


def test_each_check_can_fail():
    summaries, bits, verdict = check_device("pytorch", FaultyTrial())
    assert summaries.status == bits.status == verdict.status == "FAILED"
    assert "float32" in summaries.evidence and "results changed" in bits.evidence and "diverged" in verdict.evidence
