"""Each rule, on a graph of a few NumPy calls: a fault that must trigger it, and a near one that must not."""

import numpy as np
import pytest

from msprobe import DumpBuilder, compare


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X, WEIGHT, NOISE = normal(64, 32), normal(32, 32, seed=1) / 6, normal(64, 32, seed=2)


def write(folder, **changes):
    """`fc`, then `block` with ops of its own, then `head`. `changes` replace parts of that."""
    given = {"x": X, "weight": WEIGHT, "op": "tanh", "class": "Linear", "eps": 1e-5, "gain": 2.0} | changes
    x, weight, same = given["x"].copy(), given["weight"].copy(), np.copy
    with DumpBuilder(folder) as builder:
        parameters = {"weight": weight} | given.get("more", {})
        hidden = x @ given.get("used", same)(weight).T + parameters.get("bias", 0)
        hidden = given.get("result", same)(hidden)
        builder.add_op("fc", "linear", x, hidden, parameters, "net.py:1")
        builder.add_call("fc", given["class"], x, hidden, parameters, "net.py:2")
        flipped = -x
        builder.add_op("block", "neg", x, flipped, source="net.py:3")
        taken = flipped if given.get("skips") else hidden
        bent = getattr(np, given["op"])(taken).astype(given.get("dtype", np.float32))
        builder.add_op("block", given["op"], taken, bent, source="net.py:3")
        kept = given.get("kept", NOISE).copy()
        total = bent + kept
        builder.add_op("block", "add", [bent, kept], total, source="net.py:4")
        builder.add_call("block", "Block", [hidden, x], total, source="net.py:5")
        output = total / np.sqrt((total**2).mean(-1, keepdims=True) + np.float32(given["eps"]))
        builder.add_call("head", "LayerNorm", total, output, source="net.py:6", settings={"eps": given["eps"]})
        builder.add_call("", "Net", x, output)
    return folder


def with_element(value, index=(3, 4)):
    def change(tensor):
        tensor = tensor.copy()
        tensor[index] = value
        return tensor

    return change


def noisy(tensor):
    return tensor + 0.3 * NOISE


# By rule: the changes that it explains, and changes that another rule must explain.
CASES = {
    "input_data": ({"x": X + 0.1 * NOISE}, {"result": noisy}),
    "weight": ({"weight": WEIGHT * 1.1}, {"used": lambda weight: weight * 1.1}),
    "setting": ({"eps": 1e-2}, {"op": "sin"}),
    "missing_operand": ({"more": {"bias": normal(32)}}, {"result": lambda hidden: hidden + normal(32)}),
    "same_op": ({"result": noisy}, {"op": "sin"}),
    "other_ops": ({"op": "sin"}, {"skips": True}),
    "wiring": ({"skips": True}, {"kept": normal(64, 32, seed=5)}),
    "kept_tensor": ({"kept": normal(64, 32, seed=5)}, {"skips": True}),
    "constant_factor": ({"result": lambda hidden: hidden * 1.5}, {"result": noisy}),
    "constant_offset": ({"result": lambda hidden: hidden + 0.5}, {"result": lambda hidden: hidden * 1.5}),
    "order": ({"result": lambda hidden: hidden[::-1].copy()}, {"result": noisy}),
    "zeros": ({"result": np.zeros_like}, {"result": lambda hidden: hidden * 1e-3}),
    "nonfinite": ({"result": with_element(np.nan)}, {"result": with_element(50.0)}),
    "few_rows": ({"result": with_element(50.0)}, {"result": noisy}),
    "mask": ({"result": with_element(-1e9, np.s_[:, 16:])}, {"result": with_element(-5.0, np.s_[:, 16:])}),
    "cast": ({"dtype": np.float16}, {"result": noisy}),
}


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_explains_its_own_fault_and_no_other(rule, tmp_path):
    golden = write(tmp_path / "golden")
    found = [
        compare(write(tmp_path / name, **changes), golden, workers=1).causes[0].rule
        for name, changes in zip(("own", "other"), CASES[rule])
    ]
    assert found[0] == rule != found[1]
