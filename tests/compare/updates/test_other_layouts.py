"""The update of weights that one run splits and the other fuses and transposes, as Flax and GPT-2 do."""

import numpy as np
import pytest

from msprobe import DumpBuilder, compare
from tests.compare.built_runs import normal

X = normal(8, 32)
PARTS = ("query", "key", "value")


def record(folder, is_split, order=PARTS, change=lambda step: step, decayed=()):
    """One step like Adam's first. `change` alters the update of the split run's `key.weight`."""
    seeds = {part: 10 * number for number, part in enumerate(PARTS, 1)}
    weights, gradients = (
        {
            f"{part}.{name}": normal(*shape, seed=seed + offset + len(shape)) / 6
            for part, seed in seeds.items()
            for name, shape in (("weight", (32, 32)), ("bias", (32,)))
        }
        for offset in (0, 5)
    )
    steps = {name: np.float32(-1e-3) * np.sign(gradient) for name, gradient in gradients.items()}
    steps["key.weight"] = change(steps["key.weight"])
    tensors = [weights, gradients, {name: weights[name] + steps[name] for name in weights}]
    outputs = {part: X @ weights[f"{part}.weight"].T + weights[f"{part}.bias"] for part in PARTS}
    result = outputs["query"] * outputs["key"] + outputs["value"]
    if not is_split:
        outputs = {"qkv": np.hstack([outputs[part] for part in order])}
        tensors = [
            {f"qkv.{name}": np.hstack([own[f"{part}.{name}"].T for part in order]) for name in ("weight", "bias")}
            for own in tensors
        ]

    def of_layer(own, layer):
        return {name: own[f"{layer}.{name}"] for name in ("weight", "bias")}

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
                dump.add_update("AdamW", *group, settings={"lr": 1e-3, "eps": 1e-8, "weight_decay": decay})
    return folder


def compared(folder, order=PARTS, is_target_split=True, **changes):
    runs = record(folder / "split", True, **changes), record(folder / "fused", False, order)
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


@pytest.mark.parametrize("parts", [PARTS, ("value",)])
def test_each_part_with_another_setting_is_named(tmp_path, parts):
    result = compared(tmp_path, decayed=[f"{part}.bias" for part in parts])
    assert [(cause.module, cause.rule) for cause in result.causes] == [(part, "optimizer_setting") for part in parts]
    assert "coming out" not in str(result)
