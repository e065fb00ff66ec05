"""Faults of a port that spells its layers otherwise than the original, as a traced program does."""

import numpy as np
import pytest

from msprobe import DumpBuilder, compare
from msprobe_core.compare.blame.lone_gradients import lone_gradients
from msprobe_core.report.causes import by_reason
from tests.compare.built_runs import diagnose, normal

X = normal(2, 6, 16)


def compared(folder, program, **changes):
    for name, options in (("target", {"is_port": True, **changes}), ("golden", {"is_port": False})):
        with DumpBuilder(folder / name) as dump:
            program(dump, **options)
    return compare(folder / "target", folder / "golden", workers=1)


def tied(dump, is_port, head_share=1):
    """The original has its embedding inside a body and a layer for its head. The port has neither."""
    ids, table, seed = np.arange(12).reshape(2, 6), normal(40, 16, seed=1), normal(2, 6, 40, seed=2)
    weights, prefix = {"weight": normal(16, 16, seed=3) / 4}, "" if is_port else "body."
    rows = table[ids]
    hidden = rows @ weights["weight"].T
    logits = hidden @ table.T
    embedding = dump.add_call("tokens" if is_port else "body.wte", "Embedding", ids, rows, {"weight": table})
    layer = dump.add_call(f"{prefix}fc", "Linear", rows, hidden, weights)
    if is_port:
        dump.add_op("", "matmul", hidden, logits, {"tokens.weight": table}, "port.py:9")
    else:
        dump.add_call("body", "Body", ids, hidden)
        head = dump.add_call("head", "Linear", hidden, logits, {"weight": table})
    model = dump.add_call("", "Net", ids, logits)
    of_hidden = seed @ table
    of_rows = of_hidden @ weights["weight"]
    of_table = head_share * np.einsum("btv,btd->vd", seed, hidden)
    of_table[ids] += of_rows
    if not is_port:
        dump.add_gradients(head, seed, of_hidden, {"weight": of_table})
    dump.add_gradients(layer, of_hidden, of_rows, {"weight": np.einsum("bto,bti->oi", of_hidden, rows)})
    dump.add_gradients(embedding, of_rows, None, {"weight": of_table})
    dump.add_gradients(model, seed, None)


def test_a_tied_head_that_sends_no_gradient(tmp_path):
    assert compared(tmp_path / "healthy", tied)
    (cause,) = compared(tmp_path / "cut", tied, head_share=0).causes
    assert (cause.rule, cause.source) == ("lost_share", "port.py:9")
    assert "gradient of tokens.weight" in cause.message
    assert "smaller here" in cause.message


def beside_a_mask(dump, factor=1, shift=0):
    """The mask of the unrecorded code has another form in each run, which widens the bounds behind it."""
    weight, seed, mask = normal(16, 16, seed=1) / 4, normal(2, 6, 16, seed=2), np.arange(6) + shift
    output = X @ weight.T
    layer = dump.add_call("fc", "Linear", [X], output, {"weight": weight})
    dump.add_call("marks", "Marks", [mask], np.ones(6, np.float32))
    model = dump.add_call("", "Net", X, output)
    dump.add_gradients(layer, seed, [None], {"weight": factor * np.einsum("bto,bti->oi", seed, X)})
    dump.add_gradients(model, seed, None)


@pytest.mark.parametrize("factor", [1, -1])
def test_a_lone_wrong_gradient_is_found(tmp_path, factor):
    diagnosis = diagnose(tmp_path, beside_a_mask, {"factor": factor, "shift": 1})
    found = lone_gradients(diagnosis.graph, diagnosis.precision, diagnosis.results)
    assert [value.call.module for value in found] == ([] if factor == 1 else ["fc"])


def blocks(dump, is_port, wrong=(0, 1)):
    x = X
    for number in range(2):
        path, given = f"stage_{number}", x
        up, down = (normal(16, 16, seed=2 * number + offset) / 4 for offset in (1, 2))
        hidden = x @ up.T
        dump.add_call(f"{path}.up", "Linear", x, hidden, {"weight": up})
        if is_port and number in wrong:
            active = np.clip(hidden, -1, 1)
            dump.add_op(path, "hardtanh", hidden, active, source="port.py:5")
        else:
            gate = 1 / (1 + np.exp(-2 * hidden))
            active = 2 * gate - 1
            dump.add_op(path, "sigmoid", hidden, gate, source="model.py:5")
            dump.add_op(path, "sub", gate, active, source="model.py:5")
        x = active @ down.T
        dump.add_call(f"{path}.down", "Linear", active, x, {"weight": down})
        dump.add_call(path, "Block", given, x)
    dump.add_call("", "Net", X, x)


@pytest.mark.parametrize("wrong", [(0, 1), (0,)])
def test_a_wrong_function_is_named_in_each_layer_that_has_it(tmp_path, wrong):
    (causes,) = by_reason(compared(tmp_path, blocks, wrong=wrong).causes)
    assert [cause.module for cause in causes] == [f"stage_{number}" for number in wrong]


def attention(dump, is_port, is_causal=True):
    """The port has a mask of floats, and gives its last einsum the values first."""
    queries, keys, values = (normal(2, 6, 2, 8, seed=seed) for seed in (1, 2, 3))
    mask = np.tri(6, k=0 if is_causal else 6, dtype=np.float32 if is_port else bool)
    scores = np.einsum("bqhd,bkhd->bhqk", queries, keys)
    masked = np.where(mask, scores, np.float32(-1e30))
    shares = np.exp(masked) / np.exp(masked).sum(-1, keepdims=True)
    result = np.einsum("bhqk,bkhd->bqhd", shares, values)
    if is_port:
        dump.add_op("mixer", "einsum", [keys, queries], scores, settings={"subscripts": "bkhd,bqhd->bhqk"})
        dump.add_op("mixer", "where", [mask, scores, -1e30], masked)
        dump.add_op("mixer", "softmax", masked, shares)
        dump.add_op("mixer", "einsum", [values, shares], result, settings={"subscripts": "bkhd,bhqk->bqhd"})
    else:
        dump.add_op("mixer", "einsum", ["bqhd,bkhd->bhqk", queries, keys], scores)
        dump.add_op("mixer", "masked_fill", [scores, ~mask, -1e30], masked)
        dump.add_op("mixer", "softmax", masked, shares)
        dump.add_op("mixer", "einsum", ["bhqk,bkhd->bqhd", shares, values], result)
    dump.add_call("mixer", "Mixer", [queries, keys, values], result)
    dump.add_call("", "Net", [queries, keys, values], result)


def test_a_missing_causal_mask(tmp_path):
    assert compared(tmp_path / "healthy", attention)
    (cause,) = compared(tmp_path / "open", attention, is_causal=False).causes
    assert cause.rule == "attention_mask"
    assert "every position here, and to itself and all before it" in cause.message
