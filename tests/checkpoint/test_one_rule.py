"""A conversion is `equivalent` only if one rule holds in every layer, and the names allow it."""

import pytest
import torch

from tests.checkpoint.conftest import statuses

LAYERS = range(3)
WORDS = {"q": "query", "k": "key", "v": "value"}
SWAPPED = {"q": "k", "k": "q", "v": "v"}


@pytest.fixture
def model():
    torch.manual_seed(0)
    state = {}
    for layer in LAYERS:
        for part in "qkv":
            state[f"layers.{layer}.{part}_proj.weight"] = torch.randn(8, 8)
            state[f"layers.{layer}.{part}_proj.bias"] = torch.randint(3, (8,)).float()  # values repeat, as in bfloat16
    return state


def renamed(model, name, source=lambda layer, part: (layer, part)):
    return {
        f"{name(layer, part)}.{last}": model["layers.{}.{}_proj.{}".format(*source(layer, part), last)]
        for layer in LAYERS
        for part in "qkv"
        for last in ("weight", "bias")
    }


def joined(parts, *_):
    return torch.cat(parts)


def by_head(parts, *_):
    return torch.cat([head for heads in zip(*(part.chunk(2) for part in parts)) for head in heads])


def fused(model, fuse=joined, source=lambda layer, part: (layer, part), name="qkv"):
    state = {}
    for layer in LAYERS:
        for last in ("weight", "bias"):
            parts = [model["layers.{}.{}_proj.{}".format(*source(layer, part), last)] for part in "qkv"]
            state[f"layers.{layer}.{name}.{last}"] = fuse(parts, layer, last)
    return state


def swapped_in(*layers):
    return lambda layer, part: (layer, SWAPPED[part] if layer in layers else part)


def mute(layer, part):
    return f"block_{layer}.{'abc'['qkv'.index(part)]}"


SOUND = {
    "new prefix": lambda model: renamed(model, "blocks.{}.{}_proj".format),
    "other words": lambda model: renamed(model, lambda layer, part: f"h.{layer}.{WORDS[part]}"),
    "numbered from one": lambda model: renamed(model, lambda layer, part: mute(layer + 1, part)),
    "a sequence": lambda model: renamed(model, lambda layer, part: str(3 * layer + "qkv".index(part))),
    "joined": fused,
    "by head": lambda model: fused(model, by_head),
    "by head in bfloat16": lambda model: fused(model, lambda parts, *_: by_head(parts).bfloat16(), name="c_attn"),
    "rounded in place": lambda model: {name: tensor.bfloat16().float() for name, tensor in model.items()},
}
FAULTY = {
    "fused from the next layer": lambda model: fused(model, source=lambda layer, part: ((layer + 1) % 3, part)),
    "keys fused from another layer": lambda model: fused(
        model, source=lambda layer, part: (2 - layer if part == "k" else layer, part)
    ),
    "fused as k, q, v": lambda model: fused(model, source=swapped_in(*LAYERS), name="c_attn"),
    "fused as k, q, v once": lambda model: fused(model, source=swapped_in(1)),
    "by head once": lambda model: fused(model, lambda parts, at, _: by_head(parts) if at == 2 else joined(parts)),
    "the bias not by head": lambda model: fused(
        model, lambda parts, _, last: by_head(parts) if last == "weight" else joined(parts)
    ),
    "swapped under a new prefix": lambda model: renamed(model, "blocks.{}.{}_proj".format, swapped_in(*LAYERS)),
    "swapped under other words": lambda model: renamed(model, "h.{}.to_{}".format, swapped_in(*LAYERS)),
    "rotated under other words": lambda model: renamed(
        model, lambda layer, part: f"h.{layer}.{WORDS[part]}", lambda layer, part: (layer, "kvq"["qkv".index(part)])
    ),
    "swapped once": lambda model: renamed(model, lambda layer, part: f"layers.{layer}.{WORDS[part]}", swapped_in(1)),
    "swapped once under names that say nothing": lambda model: renamed(model, mute, swapped_in(0)),
    "swapped once in a sequence": lambda model: renamed(
        model, lambda layer, part: f"h.{layer}.{'qkv'.index(part)}", swapped_in(2)
    ),
    "layers swapped": lambda model: renamed(model, mute, lambda layer, part: (2 - layer, part)),
    "one layer rounded": lambda model: {
        name: tensor.bfloat16().float() if ".1." in name else tensor for name, tensor in model.items()
    },
}


@pytest.mark.parametrize("conversion", [*SOUND, *FAULTY])
def test_a_conversion_in_either_direction(compare, model, conversion):
    port = (SOUND | FAULTY)[conversion](model)
    for pair in ((model, port), (port, model)):
        found = compare(*pair)
        assert compare.is_clear == (conversion in SOUND), compare.printed
        assert not {"missing", "extra", "differs"} & set(statuses(found).values()), compare.printed


def test_only_the_layer_that_breaks_the_rule_is_blamed(compare, model):
    found = compare(model, renamed(model, mute, swapped_in(1)))
    assert {name for name, status in statuses(found).items() if status != "renamed"} == {
        f"layers.1.{part}_proj.{last}" for part in "qk" for last in ("weight", "bias")
    }
    assert found["layers.1.k_proj.weight"] == "misplaced: as in other layers it should hold layers.1.q_proj.weight"


@pytest.mark.parametrize(("order", "is_clear"), [((0, 1, 2), True), ((1, 0, 2), False)])
@pytest.mark.parametrize("halves", [("gate", "up"), ("up", "gate")])
def test_experts_stacked_into_one_weight(compare, order, is_clear, halves):
    experts = {f"mlp.{at}.{half}_proj.weight": torch.randn(3, 4) for at in range(3) for half in halves}
    stacked = torch.stack([torch.cat([experts[f"mlp.{at}.{half}_proj.weight"] for half in halves]) for at in order])
    compare(experts, {"mlp.gate_up_proj": stacked})
    assert compare.is_clear == (is_clear and halves[0] == "gate"), compare.printed


def test_the_zero_biases_of_a_new_model_follow_their_matrices(compare, model):
    model = {name: torch.zeros(8) if "bias" in name else tensor for name, tensor in model.items()}
    port = fused(model, by_head)
    for layer in LAYERS:
        for ours, theirs, size in (("k_out", "o_proj", 8), ("mlp", "fc", 24)):
            port[f"layers.{layer}.{ours}.bias"] = model[f"layers.{layer}.{theirs}.bias"] = torch.zeros(size)
    found = compare(model, port)
    assert compare.is_clear and found["layers.1.o_proj.bias"] == "renamed: ", compare.printed


def test_a_renaming_is_shown_beside_a_cast(compare, model):
    compare(model, {name: tensor.half() for name, tensor in renamed(model, "h.{}.to_{}".format).items()})
    assert "h.*.to_q.weight <- layers.*.q_proj.weight: it is float16 here" in compare.printed


def test_scalars_of_renamed_layers_keep_their_order(compare):
    golden = {f"layers.{layer}.gain": torch.tensor(layer + 0.5) for layer in LAYERS}
    compare(golden, {f"h.{layer}.g": golden[f"layers.{2 - layer}.gain"] for layer in LAYERS})
    assert not compare.is_clear


def test_a_coarse_weight_elsewhere_hides_no_error_in_a_fused_one(compare, model):
    port = fused(model)
    port["layers.1.qkv.weight"][0, 0] *= 1.0001
    assert "differs" in statuses(compare({**model, "other": torch.randn(3).bfloat16()}, port)).values()


@pytest.mark.parametrize(
    ("golden", "target"),
    [
        (torch.arange(4096), torch.arange(4096).bfloat16().long()),
        (torch.arange(4096), torch.arange(4096).bfloat16()),
        (torch.tensor([2**60, 1]), torch.tensor([2**60 + 1, 1])),
    ],
)
def test_integers_are_never_rounded(compare, golden, target):
    assert statuses(compare({"ids": golden}, {"ids": target})) == {"ids": "differs"}


NORMS = ("attention_norm.weight", "attention_norm.bias", "output_norm.weight", "output_norm.bias")


def norms_as(names, order=range(4)):
    golden = {f"layers.{layer}.{name}": torch.randn(8) for layer in LAYERS for name in NORMS}
    port = {
        f"h.{layer}.{name}": golden[f"layers.{layer}.{NORMS[at]}"] for layer in LAYERS for name, at in zip(names, order)
    }
    return golden, port


@pytest.mark.parametrize(
    "names", ["n1.w n1.b n2.w n2.b", "n1/scale n1/offset n2/scale n2/offset", "n1_g n1_b n2_g n2_b"]
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 2, 1), (0, 1, 3, 2), (1, 0, 3, 2), (0, 2, 1, 3)])
def test_a_module_takes_each_parameter_from_its_like_in_one_module(compare, names, order):
    golden, port = norms_as(names.split(), order)
    for pair in ((golden, port), (port, golden)):
        compare(*pair)
        assert compare.is_clear == (order == (0, 1, 2, 3)), compare.printed


def test_parameters_may_move_into_the_module_around_them(compare):
    compare(*norms_as(["first_gain", "first_add", "last.weight", "last_add"]))
    assert compare.is_clear, compare.printed


def test_pairings_that_no_name_confirms_are_listed(compare):
    compare(*norms_as(["norm1.w", "norm1.b", "norm2.w", "norm2.b"], (2, 3, 0, 1)))
    assert "check each:\n  h.*.norm1 <- layers.*.output_norm\n  h.*.norm2 <- layers.*.attention_norm" in compare.printed
    compare(*norms_as(["attn_ln.w", "attn_ln.b", "mlp_ln.w", "mlp_ln.b"]))
    assert compare.is_clear and "values alone" not in compare.printed
