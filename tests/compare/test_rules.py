"""Each rule, on a graph of a few NumPy calls: a fault that must trigger it, and a near one that must not."""

import numpy as np
import pytest

from msprobe import DumpBuilder, compare
from tests.compare.built_runs import NOISE, WEIGHT, X, normal


def write(folder, **changes):
    """`fc`, then `block` with ops of its own, then `head`. `changes` replace parts of that."""
    given = {"x": X, "weight": WEIGHT, "op": "tanh", "class": "Linear", "eps": 1e-5, "gain": 2.0} | changes
    x, weight, same = given["x"].copy(), given["weight"].copy(), np.copy
    with DumpBuilder(folder) as builder:
        parameters = {"weight": weight} | given.get("more", {})
        hidden = x @ given.get("used", same)(weight).T + parameters.get("bias", 0)
        hidden = given.get("result", same)(hidden)
        builder.add_op("fc", "linear" if given["class"] == "Linear" else "addmm", x, hidden, parameters, "net.py:1")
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
    "untransposed_weight": ({"class": "Conv1D", "used": np.transpose}, {"used": np.transpose}),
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


def write_one_op(folder, op, result, gradient=None, passed=None):
    """A model that ends in one op. That sends back `gradient`, and the op before it is given `passed`."""
    x, result = X.copy(), np.array(result)
    with DumpBuilder(folder) as builder:
        hidden = np.tanh(x)
        first = builder.add_op("", "tanh", x, hidden, source="net.py:1")
        second = builder.add_op("", op, hidden, result, source="net.py:2")
        model = builder.add_call("", "Net", x, result)
        if gradient is not None:
            ones, passed = np.ones_like(result), gradient if passed is None else passed
            sent = passed * (1 - hidden**2)
            builder.add_gradients(second, ones, gradient)
            builder.add_gradients(first, passed, sent)
            builder.add_gradients(model, ones, sent)
    return folder


COUNTS = np.arange(64)
# By rule: the golden run, the target that it explains, and a target that another rule must explain.
ONE_OP = {
    "shape": (("reshape", X), ("reshape", X[:60]), ("reshape", NOISE)),
    "scalar": (("amax", [1.0]), ("amax", [2.0]), ("amax", [np.nan])),
    "integers": (("bincount", COUNTS), ("bincount", COUNTS // 2), ("bincount", COUNTS[:60])),
    "random_numbers": (("dropout", X), ("dropout", NOISE), ("sin", NOISE)),
    "changed_gradient": (("sin", X, NOISE), ("sin", X, NOISE, noisy(X)), ("sin", X, noisy(X))),
}


@pytest.mark.parametrize("rule", ONE_OP)
def test_a_rule_explains_its_own_result_and_no_other(rule, tmp_path):
    golden, *targets = (write_one_op(tmp_path / str(number), *run) for number, run in enumerate(ONE_OP[rule]))
    own, other = (compare(target, golden, workers=1).causes[0].rule for target in targets)
    assert own == rule != other


def test_a_wrong_sum_is_a_cause_though_a_norm_all_but_hides_it(tmp_path):
    for name, offset in (("golden", 0), ("target", 3)):
        with DumpBuilder(tmp_path / name) as builder:
            total = X + NOISE + np.float32(offset)
            builder.add_op("block", "add", [X, NOISE], total, source="net.py:1")
            builder.add_call("block", "Block", [X, NOISE], total)
            centred = total - total.mean(-1, keepdims=True)
            builder.add_call("norm", "LayerNorm", total, centred)
            builder.add_call("", "Net", [X, NOISE], centred)
    assert [cause.module for cause in compare(tmp_path / "target", tmp_path / "golden", workers=1).causes] == ["block"]


def test_rounded_angles_are_not_called_reordered(tmp_path):
    angles = np.outer(np.arange(512), 1e4 ** -np.linspace(0, 1, 32)).astype(np.float32)
    for name, dtype in (("target", np.float16), ("golden", np.float32)):
        with DumpBuilder(tmp_path / name) as builder:
            rounded = angles.astype(dtype)
            output = np.cos(rounded.astype(np.float32))
            builder.add_op("rotary", "mul", angles, rounded)
            builder.add_op("rotary", "cos", rounded, output)
            builder.add_call("", "Net", angles, output)
    assert compare(tmp_path / "target", tmp_path / "golden", workers=1).causes[0].rule == "cast"
