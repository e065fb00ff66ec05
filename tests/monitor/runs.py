"""Small training runs, and ways to read what the monitor wrote."""

import csv
import json
import math

import torch
from torch import nn

ALL_OPS = ["min", "max", "mean", "norm", "zeros", "nans"]
EVERYTHING = {f"{kind}_distribution": True for kind in ("xy", "wg", "mv", "param")}
RULES = [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 20}}]
ALERTING = {"xy_distribution": True, "wg_distribution": True, "alert": {"rules": RULES, "dump": True}}


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(seed):
    return torch.randn(16, 6, generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps, first=0, micro_batches=1, each_step=lambda step: None):
    for step in range(first, first + steps):
        each_step(step)
        optimizer.zero_grad()
        for micro in range(micro_batches):
            (model(batch(100 * step + micro)) - 1).square().mean().backward()
        optimizer.step()


def table(root, kind, rank=0):
    """All rows of one type, by (name, step) or (name, step, micro-step)."""
    rows = {}
    for path in root.glob(f"*-rank{rank}-*/{kind}_[0-9]*.csv"):
        for row in csv.DictReader(path.read_text().splitlines()):
            key = (row["name"], *(int(row[column]) for column in ("step", "micro_step") if column in row))
            assert key not in rows
            rows[key] = row
    return rows


def steps_in(root, kind):
    return sorted({key[1] for key in table(root, kind)})


def assert_describes(row, tensor):
    """Hold a row against PyTorch's own reductions."""
    x = tensor.detach().double()
    expected = {"min": x.min(), "max": x.max(), "mean": x.mean(), "norm": x.norm(), "nans": x.isnan().sum()}
    expected["zeros"] = (x.abs() < 1e-8).double().mean()
    assert json.loads(row["shape"]) == list(tensor.shape)
    for op in expected.keys() & row.keys():
        assert math.isclose(float(row[op]), expected[op], rel_tol=1e-9, abs_tol=1e-12), (row, op, expected[op])
