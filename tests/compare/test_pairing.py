import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.pair import matching
from msprobe_core.dump.reader import read_dump
from msprobe_core.plugins import Plugins

PLUGINS = Plugins()


def pairing_of(target, golden):
    dumps = (read_dump(folder / "step0" / "rank0" / "dump.json") for folder in (target, golden))
    return Diagnosis(*dumps, PLUGINS).pairing


class Branches(nn.Module):
    """Sums its layers' outputs, calling them in the order of their names' positions."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        return sum(layer(x) for layer in self.layers.values())


@settings(max_examples=25)
@given(
    order=st.permutations(range(12)),
    names=st.permutations(range(12)),
    kept=st.integers(8, 12),
    nested=st.sets(st.integers(0, 11)),
)
def test_layers_are_known_by_their_weights_whatever_their_names_order_and_depth(
    tmp_path_factory, order, names, kept, nested
):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8) for _ in range(12)]
    golden = Branches({f"g{index}": layer for index, layer in enumerate(layers)})
    moved = {f"t{names[i]}": nn.Sequential(layers[i]) if i in nested else layers[i] for i in order[:kept]}
    folder, batch = tmp_path_factory.mktemp("pairing"), torch.randn(4, 8)
    for name, model in (("target", Branches(copy.deepcopy(moved))), ("golden", golden)):
        with PrecisionDebugger(dump_path=folder / name, level="mix", model=model):
            model(batch)
    pairing = pairing_of(folder / "target", folder / "golden")
    found = {call.module: other.module for call, other in pairing.partner.items() if call.op == "Linear"}
    assert found == {f"layers.t{names[i]}" + ".0" * (i in nested): f"layers.g{i}" for i in order[:kept]}
    assert len(set(pairing.partner.values())) == len(pairing.partner)


def test_an_inserted_call_does_not_shift_the_rest(record):
    def chain(extra):
        def loss(model, x):
            for step in range(6):
                x = torch.sin(model(x))
                if extra and step == 1:
                    torch.sin(x * 3)
            return x.sum()

        return loss

    model, batch = nn.Linear(8, 8), torch.randn(4, 8)
    pairing = pairing_of(record(model, batch, chain(True)), record(model, batch, chain(False)))
    sines = {call.number: other.number for call, other in pairing.partner.items() if call.op == "sin"}
    assert sines == {0: 0, 1: 1, 3: 2, 4: 3, 5: 4, 6: 5}
    assert [[call.op.strip("_") for call in calls] for calls in pairing.unpaired] == [["mul", "sin"], []]


@pytest.mark.parametrize("related", [True, False])
def test_work_grows_in_step_with_the_records(record, monkeypatch, related):
    scored = []
    monkeypatch.setattr(matching, "score", lambda *args, real=matching.score: scored.append(1) or real(*args))

    def run(count, seed):
        values = torch.from_numpy(np.random.default_rng(0 if related else seed).normal(size=(count + seed, 40)))
        return record(nn.Linear(1, 1), list(values), lambda _, rows: [row.sin() for row in rows][-1], level="L1")

    work = []
    for count in (60, 600):
        scored.clear()
        pairing_of(run(count, 0), run(count, 1))
        work.append(len(scored))
    assert 0 < work[1] <= 16 * work[0]  # 100 times, if every call met every other


def test_a_last_layer_is_not_taken_for_the_body_that_ends_with_it(record):
    layers, batch = [nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)], torch.randn(4, 8)
    flat, nested = nn.Sequential(*layers), nn.Sequential(nn.Sequential(*layers[:3]), layers[3])
    pairing = pairing_of(record(flat, batch), record(nested, batch))
    found = {call.module: other.module for call, other in pairing.partner.items() if call.kind == "module"}
    assert found == {"": "", "0": "0.0", "1": "0.1", "2": "0.2", "3": "1"}
