"""The readings in C give the same dump as those in Python."""

import torch

from msprobe_core.record.values import readings
from tests.pytorch.models import Tiny, train_tiny


def program(model):
    train_tiny(model)
    x = torch.arange(24.0).reshape(3, 8)
    model.norm(x)
    x.numpy()[0] = 5  # no counter sees this
    masked = model.norm(x).masked_fill(x > 20, -torch.inf)
    return masked.softmax(-1).argmax(), (x - 9).log().bfloat16().T.abs(), torch.empty(0).sum(), x.relu_() * x


def test_each_entry_and_each_sketch_is_the_same(recording, monkeypatch):
    assert readings._readings is not None
    found = []
    for native in (readings._readings, None):
        monkeypatch.setattr(readings, "_readings", native)
        run, model = recording(), Tiny()
        with run.step(model):
            program(model)
        dump = run.dump()
        entries = {leaf.row: leaf.entry for call in dump.calls for leaf in call.leaves if leaf.is_tensor}
        for row in (row for row in entries if "forward" not in row):
            del entries[row]["origin"]  # a gradient is known again only if it happens to get the same id
        found.append((repr(entries), (dump.folder / "sketches.bin").read_bytes()))
    assert found[0] == found[1]
