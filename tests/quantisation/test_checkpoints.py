"""Quantised checkpoints against their originals."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from msprobe_core.cli import main

LAYERS = 4
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.fixture
def compare(tmp_path, capsys):
    def run(target, golden):
        for name, weights in (("target", target), ("golden", golden)):
            save_file(
                {key: np.ascontiguousarray(own) for key, own in weights.items()}, tmp_path / f"{name}.safetensors"
            )
        paths = [str(tmp_path / f"{name}.safetensors") for name in ("golden", "target")]
        main(["config_check", "-c", *paths, "-o", str(tmp_path / "out.json")])
        return capsys.readouterr().out

    return run


def original():
    random, weights = np.random.default_rng(0), {}
    for layer in range(LAYERS):
        weights[f"h.{layer}.norm.weight"] = 1 + 0.1 * random.normal(size=128)
        weights[f"h.{layer}.fc.weight"] = random.normal(size=(64, 128)) * random.uniform(0.5, 2, (64, 1))
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def words(codes, order=range(8)):
    """Eight codes of each row in an int32."""
    eights = codes.astype(np.uint32).reshape(len(codes), -1, 8)
    return sum(eights[..., at] << 4 * place for place, at in enumerate(order)).astype(np.uint32).view(np.int32)


def entries(weight, layout, bug):
    groups = weight.reshape(64, -1, 128 if layout == "int8" else 32)
    scales = np.ptp(groups, axis=2, keepdims=True) / 15
    zeros = np.rint(-groups.min(2, keepdims=True) / scales)
    if layout in ("int8", "bytes"):
        zeros = np.full_like(scales, 128 if layout == "int8" else 8)
        scales = abs(groups).max(2, keepdims=True) / (zeros - 1)
    codes = (np.rint(groups / scales) + zeros).clip(0, 255 if layout == "int8" else 15)
    codes, scales = bug(codes, scales) if bug else (codes, scales)
    flat, scale, zero = codes.reshape(64, 128).astype(np.uint8), scales[..., 0].astype(np.float16), zeros[..., 0]
    return {
        "floats": lambda: {"weight": ((codes - zeros) * scales).reshape(64, 128).astype(np.float32)},
        "int8": lambda: {"weight": (flat.astype(int) - 128).astype(np.int8), "weight_scale": scale},
        "bytes": lambda: {"packed": flat[:, ::2] << 4 | flat[:, 1::2], "scales": scale},
        "gptq": lambda: {"qweight": words(flat).T, "scales": scale.T, "qzeros": words(zero.T - 1)},
        "awq": lambda: {"qweight": words(flat.T, AWQ_ORDER), "scales": scale.T, "qzeros": words(zero.T, AWQ_ORDER)},
    }[layout]()


def stored(weights, layout, bug=None):
    found = {name: weight for name, weight in weights.items() if weight.ndim < 2}
    for name in weights.keys() - found.keys():
        own = entries(weights[name], layout, bug if name == "h.2.fc.weight" else None)
        found.update((name.removesuffix("weight") + key, entry) for key, entry in own.items())
    return found


BUGS = {
    "zero point is off": lambda codes, scales: (np.maximum(codes - 1, 0), scales),
    "scales belong to other groups": lambda codes, scales: (codes, np.roll(scales, 1, axis=0)),
    "unpacked in another order": lambda codes, scales: (codes.reshape(-1, 2)[:, ::-1].reshape(codes.shape), scales),
}


@pytest.mark.parametrize("layout", ["floats", "int8", "bytes", "gptq", "awq"])
def test_a_sound_quantiser_is_a_cast_and_a_bug_is_named(compare, layout):
    printed = compare(stored(original(), layout), original())
    assert printed.startswith("equivalent"), printed
    assert ("int8 per channel" if layout == "int8" else "int4 in groups of 32") in printed
    for reason, bug in BUGS.items():
        printed = compare(stored(original(), layout, bug), original())
        assert printed.startswith("different: 1 of") and "h.2.fc.weight" in printed and reason in printed, printed


def test_scales_that_are_moved_must_be_undone(compare):
    factors, smoothed = np.random.default_rng(1).uniform(0.4, 2.5, 128).astype(np.float32), original()
    for name, weight in smoothed.items():
        weight *= factors if "fc" in name else 1 / factors
    assert compare(stored(smoothed, "gptq"), original()).startswith("equivalent")
    smoothed["h.1.norm.weight"] *= 1.5
    assert compare(stored(smoothed, "gptq"), original()).startswith("different")


def test_one_quantised_layer_among_plain_ones_is_reported(compare):
    target = original() | {"h.1.fc.weight": stored(original(), "floats")["h.1.fc.weight"]}
    assert "inconsistent" in compare(target, original())
