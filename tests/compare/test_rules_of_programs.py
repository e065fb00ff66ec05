"""The rules that need a program of their own: a fault that must trigger each, and a near one that must not."""

import json

import numpy as np
import pytest

from msprobe_core.compare.comparators import Objection
from msprobe_core.hookspecs import hookimpl
from tests.compare.built_runs import NOISE, WEIGHT, X, diagnose, normal


def note(call, **keys):
    """Add keys of the dump's format that a recorder writes, and that the builder has no argument for."""
    call.record.body.update(keys)


def dropout(builder, rate=0.1, shift=0):
    output = X + shift
    note(builder.add_call("drop", "Dropout", X, output), removed_dropout=[rate])
    builder.add_call("", "Net", X, output)
    return lambda text: json.dumps(json.loads(text) | {"removed_dropout": []})


def two_layers(builder, is_tied=False, is_frozen=False, is_accumulated=False, factor=1):
    """Their weights hold equal values, so sharing them changes only the gradients."""
    weights = {"weight": WEIGHT}, {"weight": WEIGHT if is_tied else WEIGHT.copy()}
    hidden = X @ WEIGHT.T
    output = hidden @ WEIGHT.T
    first = builder.add_call("first", "Linear", X, hidden, weights[0])
    second = builder.add_call("second", "Linear", hidden, output, weights[1])
    model = builder.add_call("", "Net", X, output)
    passed = NOISE @ WEIGHT
    of_first, of_second = passed.T @ X, factor * NOISE.T @ hidden
    if is_tied:
        of_first = of_second = of_first + of_second
    builder.add_gradients(second, NOISE, passed, {} if is_frozen else {"weight": of_second})
    builder.add_gradients(first, passed, None, {"weight": of_first})
    builder.add_gradients(model, NOISE, None)
    if is_accumulated:
        earlier = builder.add_call("sum", "Sum", [], 2 * of_second)

    def amend(text):
        document = json.loads(text)
        document["holds"].append("accumulated_gradients")
        if is_accumulated:
            (total,) = document["data"].pop(earlier.record.name)["output"]
            document["frames"]["Module.second.Linear.accumulated_grad.0"] = {"weight": [total], "module": "second"}
        return json.dumps(document)

    return amend


def checkpointed(builder, first=0, again=0):
    output = np.tanh(X) + first
    builder.add_call("act", "Tanh", X, output)
    model = builder.add_call("", "Net", X, output)
    repeat = builder.add_call("act", "Tanh", X, output + again)
    note(repeat, is_recompute=True)
    sent = NOISE * (1 - (output + again) ** 2)
    builder.add_gradients(repeat, NOISE, sent)
    builder.add_gradients(model, NOISE, sent)


def two_branches(builder, overwrites=False, factor=1):
    """A sum hands one gradient to both of its terms, and `kernel` is the first to use it."""
    left, right = np.sin(X), 3 * X
    output = left + right
    other = builder.add_call("other", "Sine", X, left)
    kernel = builder.add_call("kernel", "Triple", X, right)
    model = builder.add_call("", "Net", X, output)
    sent = 3 * NOISE
    left_over = sent if overwrites else factor * NOISE
    builder.add_gradients(kernel, NOISE, sent)
    builder.add_gradients(other, left_over, left_over * np.cos(X))
    builder.add_gradients(model, NOISE, sent + left_over * np.cos(X))


def tied_head(builder, weight=WEIGHT, owner="embedding.weight"):
    output = X @ weight.T
    note(builder.add_op("", "linear", [X, weight], output), weights={"input.1": owner})
    builder.add_call("", "Net", X, output)


def rotary(builder, dtype=np.float32, shift=0):
    positions, frequencies = np.arange(512), (100.0 ** -np.linspace(0, 1, 16)).astype(dtype)
    angles = np.outer(positions + shift, frequencies).astype(np.float32)
    tables = [np.cos(angles), np.sin(angles)]
    builder.add_call("rotary", "Rotary", positions, tables, buffers={"frequencies": frequencies})
    builder.add_call("", "Net", positions, tables)


def scaling(builder, told=2.0, added=0.0):
    scale = told + added
    output = X * scale
    builder.add_op("scale", "mul", [X, scale], output, source="net.py:1")
    builder.add_call("scale", "Scale", {"x": X, "scale": told}, output, source="net.py:2")
    builder.add_call("", "Net", X, output)


def small_difference(builder, noise=0.0, factor=1):
    given = X + 1e-6 * NOISE
    near = given * (1 + noise * normal(64, 32, seed=3))
    output = factor * (near - X)
    builder.add_op("", "tanh", given, near)
    builder.add_op("", "sub", [near, X], output)
    builder.add_call("", "Net", [given, X], output)


def half_precision(builder, offset=0.0, noise=0.0):
    """The activation's `noise` is within its rounding, and can hide an offset in the next layer."""
    x = X.astype(np.float16)
    hidden = (np.tanh(X) * (1 + noise * NOISE)).astype(np.float16)
    output = (hidden @ WEIGHT.T + offset).astype(np.float16)
    builder.add_call("act", "Activation", x, hidden)
    builder.add_call("fc", "Linear", hidden, output, {"weight": WEIGHT.astype(np.float16)})
    builder.add_call("", "Net", x, output)


def all_reduce(builder, own=0, received=0):
    part = np.tanh(X) + own
    total = part + np.cos(X) + received
    builder.add_op("", "tanh", X, part)
    note(builder.add_op("", "all_reduce", part, total), group_ranks=[0, 1])
    builder.add_call("", "Net", X, total)


def gated(builder, op="mul", uses_gate=True):
    gate, value = np.tanh(X), X @ WEIGHT.T
    calls = [builder.add_call("gate", "Tanh", X, gate), builder.add_call("up", "Linear", X, value, {"weight": WEIGHT})]
    for call in calls:
        call.record.body["output"][0]["requires_grad"] = True
    operands = [gate, value] if uses_gate else [value]
    output = getattr(np, op.replace("mul", "multiply"))(*operands)
    builder.add_op("", op, operands, output, source="net.py:3")
    builder.add_call("", "Net", X, output)


def only_modules(builder, inside=0, between=0):
    hidden = np.tanh(X) + inside
    given = hidden + np.sin(X) + between
    builder.add_call("act", "Tanh", X, hidden)
    builder.add_call("fc", "Linear", given, given @ WEIGHT.T, {"weight": WEIGHT})
    builder.add_call("", "Net", X, given @ WEIGHT.T)


# By rule: the program, the changes that the rule explains, and changes that another rule must explain.
CASES = {
    "removed_dropout": (dropout, {"rate": 0.5}, {"shift": NOISE}),
    "accumulated_gradient": (two_layers, {"is_accumulated": True}, {"factor": 2}),
    "cut_gradient": (two_layers, {"is_frozen": True}, {"factor": 0}),
    "shared_weight": (two_layers, {"is_tied": True}, {"factor": 2}),
    "recomputation": (checkpointed, {"again": NOISE}, {"first": NOISE}),
    "overwritten_gradient": (two_branches, {"overwrites": True}, {"factor": 2}),
    "borrowed_weight": (tied_head, {"weight": 1.1 * WEIGHT}, {"weight": 1.1 * WEIGHT, "owner": ""}),
    "rounded_angles": (rotary, {"dtype": np.float16}, {"shift": 1}),
    "wrong_argument": (scaling, {"told": 3.0}, {"added": 1.0}),
    "ill_conditioned": (small_difference, {"noise": 3e-7}, {"factor": 2}),
    "directed_error": (half_precision, {"noise": 1.5e-3, "offset": 1.5e-3}, {"noise": 1.5e-3, "offset": 0.5}),
    "communication": (all_reduce, {"received": NOISE}, {"own": NOISE}),
    "unused_value": (gated, {"op": "square", "uses_gate": False}, {"op": "add"}),
    "own_code": (only_modules, {"between": NOISE}, {"inside": NOISE}),
}


def first_rule(diagnosis):
    (_, cause), *_ = diagnosis.findings
    return cause.rule


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_explains_its_own_fault_and_no_other(rule, tmp_path):
    program, own, other = CASES[rule]
    assert first_rule(diagnose(tmp_path / "own", program, own)) == rule
    assert first_rule(diagnose(tmp_path / "other", program, other)) != rule


class Objector:
    def __init__(self, is_decisive):
        self.is_decisive = is_decisive

    @hookimpl
    def msprobe_comparators(self):
        return [self]

    def objections(self, pair):
        return [Objection("it uses another kernel", self.is_decisive)] if pair.target.module == "act" else []


@pytest.mark.parametrize(("is_decisive", "rule"), [(True, "objection"), (False, "same_op")])
def test_only_a_decisive_objection_is_the_reason(is_decisive, rule, tmp_path):
    assert first_rule(diagnose(tmp_path, only_modules, {"inside": NOISE}, [Objector(is_decisive)])) == rule
