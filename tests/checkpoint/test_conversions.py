"""What a conversion did to each weight."""

import pytest
import torch

from msprobe_core.checkpoint import weights
from tests.checkpoint.conftest import statuses


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK", 50)  # several blocks for each matrix
    torch.manual_seed(0)
    shapes = {"q.weight": (8, 8), "k.weight": (4, 8), "v.weight": (4, 8), "fc.weight": (24, 8), "fc.bias": (24,)}
    state = {f"h.{layer}.{name}": torch.randn(shape) for layer in range(3) for name, shape in shapes.items()}
    return state | {"wte.weight": torch.randn(30, 8), **{f"h.{layer}.ln.weight": torch.ones(8) for layer in range(3)}}


def renamed(state):
    return {name.replace("h.", "blocks.").replace("weight", "w").replace("fc", "up"): x for name, x in state.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rename", [dict, renamed])
def test_exactly_the_three_faults_are_named_worst_first(compare, model, rename, dtype):
    port = {name: tensor.to(dtype) for name, tensor in model.items()}
    port["h.0.q.weight"] = port["h.0.q.weight"].T.contiguous()
    port["h.2.fc.weight"] = port["h.2.fc.weight"][[1, 0, *range(2, 24)]]
    del port["h.1.fc.bias"]
    found = compare(model, rename(port))
    assert [item for item in statuses(found).items() if item[1] not in ("cast", "renamed")] == [
        ("h.1.fc.bias", "missing"),
        ("h.0.q.weight", "transposed"),
        ("h.2.fc.weight", "permuted"),
    ]
    assert "2 of its 24 rows have moved: 0 is the golden 1" in found["h.2.fc.weight"]


def with_one(tensor, value):
    tensor = tensor.clone()
    tensor[3, 3] = value
    return tensor


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: w.T, "transposed: it is the golden transpose"),
        (lambda w: w.flip(1), "permuted: 8 of its 8 columns"),
        (lambda w: w.T.flip(1), "permuted: transposed, and then 24 of its 24 rows"),
        (lambda w: w.reshape(8, 24), "and was reshaped, not transposed"),
        (lambda w: w.T.reshape(24, 8), "permuted: it has the golden elements in another order"),
        (lambda w: w.reshape(3, 8, 8), "reshaped"),
        (lambda w: w[..., None], "reshaped"),
        (lambda w: torch.cat([w, torch.zeros(2, 8)]), "resized"),
        (lambda w: w.half(), "cast: it is float16 here and float32"),
        (lambda w: w.bfloat16().float(), "cast: one of the two was rounded to bfloat16"),
        (lambda w: with_one(w, w[3, 3] * 1.02).bfloat16(), "differs: it is off by"),
        (lambda w: with_one(w, w[3, 3].nextafter(torch.tensor(9.0))), "differs: it is off by"),
        (lambda w: with_one(w, torch.nan), "differs: 1 of its elements disagree on NaN"),
        (lambda w: w * -0.5, "differs: it is the golden weight times -0.5"),
        (torch.zeros_like, "differs: it is all zeros here"),
    ],
)
def test_a_change_is_named(compare, model, change, expected):
    found = compare(model, {**model, "h.1.fc.weight": change(model["h.1.fc.weight"])})
    assert list(found) == ["h.1.fc.weight"] and expected in found["h.1.fc.weight"]


def test_the_axes_of_a_convolution(compare):
    kernel = torch.randn(6, 4, 3, 3)
    assert "axes [2, 3, 1, 0]" in compare({"conv": kernel}, {"conv": kernel.permute(2, 3, 1, 0).contiguous()})["conv"]


@pytest.mark.parametrize("rename", [dict, renamed])
def test_swapped_layers_are_found_under_any_names(compare, model, rename):
    port = {**model, "h.0.q.weight": model["h.2.q.weight"], "h.2.q.weight": model["h.0.q.weight"]}
    found = {name: text for name, text in compare(model, rename(port)).items() if "renamed" not in text}
    assert found == {f"h.{a}.q.weight": f"misplaced: it holds the golden h.{b}.q.weight" for a, b in ((0, 2), (2, 0))}


def test_a_changed_weight_is_renamed_like_those_of_other_layers(compare, model):
    found = statuses(compare(model, renamed({**model, "h.1.k.weight": torch.randn(4, 8)})))
    assert {name for name in found if found[name] != "renamed"} == {"h.1.k.weight"}


@pytest.mark.parametrize(
    ("fuse", "expected"),
    [
        (lambda q, k, v: torch.cat([q, k, v]), "fused: it joins the {0} h.0.q.weight, h.0.k.weight, h.0.v.weight"),
        (lambda q, k, v: torch.cat([q[:4], k[:2], v[:2], q[4:], k[2:], v[2:]]).half(), "fused: it interleaves"),
        (lambda q, k, v: torch.cat([q, k, v]).T, "h.0.v.weight (transposed) along axis 1"),
        (lambda q, k, v: torch.cat([q, k, v * 2]), "but 4 of its 16 slices along axis 0 are in no {0} weight"),
    ],
)
def test_fused_weights_on_either_side(compare, model, fuse, expected):
    port = dict(model)
    port["h.0.qkv.weight"] = fuse(*(port.pop(f"h.0.{part}.weight") for part in "qkv"))
    for side, found in (("golden", compare(model, port)), ("target", compare(port, model))):
        assert any(expected.format(side) in text for text in found.values())
        assert len(found) == 1 + ("but" in expected)


def test_wrappers_prefixes_and_tied_weights_are_no_fault(compare, model):
    trained = {f"module.transformer.{name}": tensor for name, tensor in model.items()}
    trained["module.head.weight"] = model["wte.weight"]
    found = compare({"model": trained, "optimizer": {"state": [torch.ones(3)]}, "epoch": 3}, model)
    assert statuses(found) == {"module.head.weight": "tied"}


def test_a_missing_weight_of_ones_is_not_taken_for_a_tied_one(compare):
    assert statuses(compare({"a": torch.ones(4), "b": torch.ones(4)}, {"a": torch.ones(4)})) == {"b": "missing"}
