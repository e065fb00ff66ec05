"""The update of weights that one run splits and the other fuses and transposes, as Flax and GPT-2 do."""

import numpy as np
import pytest

from msprobe import DumpBuilder, compare
from tests.compare.built_runs import normal

X = normal(8, 32)
PARTS = ("query", "key", "value")


def record(folder, is_split, order=PARTS, change=lambda step: step, decayed=(), changed="key.weight", **setup):
    """One step like Adam's first. `change` alters the split run's update of the weights whose names end so."""
    seeds = {part: 10 * number for number, part in enumerate(PARTS, 1)}
    weights, gradients = (
        {
            f"{part}.{name}": normal(*shape, seed=seed + offset + len(shape)) / 6
            for part, seed in seeds.items()
            for name, shape in (("weight", (32, 32)), ("bias", (32,)))
        }
        for offset in (0, 5)
    )
    if setup.get("zero_biases"):
        weights |= {f"{part}.bias": np.zeros(32, np.float32) for part in PARTS}
    steps = {name: np.float32(-1e-3) * np.sign(gradient) for name, gradient in gradients.items()}
    steps |= {name: change(step) for name, step in steps.items() if name.endswith(changed)}
    tensors = [weights, gradients, {name: weights[name] + steps[name] for name in weights}]
    outputs = {part: X @ weights[f"{part}.weight"].T + weights[f"{part}.bias"] for part in PARTS}
    result = outputs["query"] * outputs["key"] + outputs["value"]

    def fused(parts):
        return np.stack(parts, -1 if setup.get("interleaved") else -2).reshape(*parts[0].shape[:-1], -1)

    if not is_split:
        outputs = {"qkv": fused([outputs[part] for part in order])}
        tensors = [
            {f"qkv.{name}": fused([own[f"{part}.{name}"].T for part in order]) for name in ("weight", "bias")}
            for own in tensors
        ]

    def of_layer(own, layer):
        return {name: own[f"{layer}.{name}"] for name in ("weight", "bias")}

    optimizer, eps = ("SGD", {}) if setup.get("sign_descent") else ("AdamW", {"eps": 1e-8})
    with DumpBuilder(folder) as dump:
        calls = {
            layer: dump.add_call(layer, "Linear" if is_split else "Conv1D", [X], [output], of_layer(tensors[0], layer))
            for layer, output in outputs.items()
        }
        root = dump.add_call("", "Mixer", [X], [result])
        for layer, call in calls.items():
            dump.add_gradients(call, [np.ones_like(outputs[layer])], [None], of_layer(tensors[1], layer))
        dump.add_gradients(root, [np.ones_like(result)], [None])
        for decay in (0.0, 0.1):
            if names := [name for name in tensors[0] if (name in decayed) == bool(decay)]:
                group = ({name: own[name] for name in names} for own in tensors)
                dump.add_update(optimizer, *group, settings={"lr": 1e-3, **eps, "weight_decay": decay})
    return folder


def compared(folder, order=PARTS, is_target_split=True, setup=(), **changes):
    setup = dict(setup)
    runs = record(folder / "split", True, **changes, **setup), record(folder / "fused", False, order, **setup)
    return compare(*(runs if is_target_split else runs[::-1]), workers=1)


@pytest.mark.parametrize("is_target_split", [True, False])
@pytest.mark.parametrize("order", [PARTS, ("query", "value", "key")])
def test_a_right_update_is_measured(tmp_path, order, is_target_split):
    result = compared(tmp_path, order, is_target_split)
    assert result.verdict in ("identical", "close"), result
    assert result.details.results["update"].error < 1e-3
    assert result.details.results["update"].bound < 1


@pytest.mark.parametrize("change", [np.negative, np.transpose, lambda step: 4 * step])
def test_a_wrong_update_is_a_cause(tmp_path, change):
    result = compared(tmp_path, change=change)
    assert [cause.rule for cause in result.causes] == ["weight_update"], result


@pytest.mark.parametrize("zero_biases", [False, True])
@pytest.mark.parametrize("factor", [1, 0, 2, -1])
def test_the_update_of_fused_biases_is_measured(tmp_path, factor, zero_biases):
    setup = {"sign_descent": True, "zero_biases": zero_biases}
    order = ("value", "query", "key")
    result = compared(tmp_path, order, setup=setup, changed="key.bias", change=lambda step: factor * step)
    assert [cause.rule for cause in result.causes] == ([] if factor == 1 else ["weight_update"]), result


@pytest.mark.parametrize("factor", [1, 0])
def test_interleaved_biases_that_stand_still_are_a_cause(tmp_path, factor):
    result = compared(tmp_path, setup={"interleaved": True}, changed="bias", change=lambda step: factor * step)
    assert [cause.rule for cause in result.causes] == ([] if factor else ["weight_update"]), result


@pytest.mark.parametrize("parts", [PARTS, ("value",)])
@pytest.mark.parametrize("is_measured", [True, False])
def test_each_part_with_another_setting_is_named(tmp_path, parts, is_measured):
    result = compared(tmp_path, setup={"interleaved": not is_measured}, decayed=[f"{part}.bias" for part in parts])
    assert [(cause.module, cause.rule) for cause in result.causes] == [(part, "optimizer_setting") for part in parts]
    assert ("coming out" in str(result)) == is_measured
