import ast
import random

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from msprobe import MsprobeError, compare_models, copy_weights
from tests.experiment import decoders
from tests.experiment.decoders import Decoder, DecoderCell, Design, error_once_mended, opaque_names
from tests.experiment.models import IDS, Renamed, Transformer


def randomised(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return model.eval()


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_refused(target, golden, message, *inputs):
    """Returns the mapping that the error offers."""
    before = state(target), state(golden)
    with pytest.raises(MsprobeError, match=message) as refusal:
        copy_weights(target, golden, *inputs)
    torch.testing.assert_close((state(target), state(golden)), before, rtol=0, atol=0)
    return offered(refusal.value)


def offered(refusal):
    return ast.literal_eval(str(refusal).partition("\nmapping = ")[2])


class Formula(nn.Module):
    """Computes `function(x, *parts)`, with the parts in the order of `roles` whatever that of their definitions."""

    def __init__(self, function, roles, **parts):
        super().__init__()
        self.function, self.roles = function, roles.split() if isinstance(roles, str) else roles
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(x, *(getattr(self, name) for name in self.roles))


def linears(names):
    return {name: nn.Linear(16, 16) for name in names.split()}


def parameters(names, *shape):
    return {name: nn.Parameter(torch.randn(shape) / 4) for name in names.split()}


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def gated(x, gate, up):
    return nn.functional.silu(gate(x)) * up(x)


def assert_copied(target, golden, x=None, **options):
    x = X if x is None else x
    before = state(golden)
    sources = copy_weights(target, golden, x, **options)
    torch.testing.assert_close(target(x), golden(x))
    torch.testing.assert_close(state(golden), before, rtol=0, atol=0)
    return sources


X = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_equal_names_pair_and_the_target_keeps_its_dtype_and_its_ties():
    target, golden = Transformer(seed=1).bfloat16(), Transformer()
    sources = copy_weights(target, golden)
    assert {name: (name, "name", False) for name in golden.state_dict()} == sources
    torch.testing.assert_close(state(target), state(golden.bfloat16()), rtol=0, atol=0)
    assert target.head.weight is target.tokens.weight


def test_other_names_pair_by_the_order_of_calls():
    target, golden = Renamed(), Transformer().eval()
    assert_refused(target, golden, r"stack.0.after.weight \[32\] could take(.|\n)*give `inputs`")
    sources = copy_weights(target, golden, IDS)
    assert sources["stack.1.keys.bias"] == ("blocks.1.attention.k.bias", "name", False)
    assert sources["stack.1.after.bias"] == ("blocks.1.norm2.bias", "order of calls", False)
    torch.testing.assert_close(target(IDS), golden(IDS)["logits"], rtol=1e-4, atol=1e-4)


def test_layers_with_one_number_in_sequences_that_are_numbered_differently_are_not_partners():
    golden = randomised(nn.Sequential(nn.Linear(3, 3), nn.Identity(), nn.Linear(3, 3), nn.Identity(), nn.Linear(3, 3)))
    target = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    assert copy_weights(target, golden)["2.weight"] == ("4.weight", "order of definitions", False)
    assert torch.equal(target(torch.ones(3)), golden(torch.ones(3)))


def test_mindspores_names_and_layouts_in_both_directions():
    def in_pytorch():
        layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.PReLU(4), nn.LayerNorm(6), Conv1D(6, 6), Conv1D(5, 6)
        return randomised(nn.Sequential(*layers))

    golden, back = in_pytorch(), in_pytorch()
    port = ms.nn.SequentialCell(
        ms.nn.Conv1d(2, 4, 3, pad_mode="valid", has_bias=True),
        ms.nn.BatchNorm1d(4),
        ms.nn.PReLU(4),
        ms.nn.LayerNorm((6,), epsilon=1e-5),
        ms.nn.Dense(6, 6),
        ms.nn.Dense(6, 5),
    )
    sources = copy_weights(port, golden)
    assert sources["1.moving_variance"].golden == "1.running_var"
    assert [name for name, source in sources.items() if source.transposed] == ["4.weight", "5.weight"]
    x = torch.randn(3, 2, 8)
    np.testing.assert_allclose(port(ms.Tensor(x.numpy())).asnumpy(), golden(x).detach(), rtol=1e-3)
    copy_weights(back, port)
    torch.testing.assert_close(state(back), state(golden), rtol=0, atol=0)


def test_a_square_matrix_has_the_layout_of_its_classs_other_weights():
    class InputFirst(nn.Module):
        def __init__(self, rows, columns):
            super().__init__()
            self.kernel = nn.Parameter(torch.zeros(rows, columns))

        def forward(self, x):
            return x @ self.kernel

    target = nn.Sequential(InputFirst(3, 3), InputFirst(3, 2))
    golden = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 2, bias=False))
    copy_weights(target, golden)
    torch.testing.assert_close(target(torch.eye(3)), golden(torch.eye(3)))


def test_a_saved_buffer_is_copied_and_a_computed_one_is_left_to_be_compared():
    target, golden = nn.Linear(2, 2), nn.Linear(2, 2)
    for model, value in ((target, 0.0), (golden, 1.0)):
        model.register_buffer("scale", torch.full((2,), value))
        model.register_buffer("frequencies", torch.full((2,), value), persistent=False)
    copy_weights(target, golden)
    assert (target.scale.tolist(), target.frequencies.tolist()) == ([1, 1], [0, 0])


def test_a_weight_without_a_partner_or_with_two_is_named_and_nothing_is_copied():
    assert_refused(nn.Linear(2, 3, bias=False), nn.Linear(2, 3), r"the golden bias \[3\] has no partner")
    assert_refused(nn.Linear(4, 3), nn.Linear(2, 3), r"weight \[3, 4\] does not fit the golden one, which is \[3, 2\]")
    two = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    assert_refused(nn.ModuleDict({"c": nn.Linear(2, 2)}), two, r"c.weight \[2, 2\] could take a.weight or b.weight")
    untied = Transformer()
    untied.head.weight = nn.Parameter(untied.head.weight + 1)
    assert_refused(Transformer(seed=1), untied, "head.weight is tied to tokens.weight")


def test_a_mapping_renames_joins_and_leaves_out():
    golden = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("q", "k", "spare")})
    target = nn.ModuleDict({"qk": nn.Linear(2, 4, bias=False), "last": nn.Linear(2, 2)})
    mapping = {
        "qk.weight": lambda weights: np.concatenate([weights["q.weight"], weights["k.weight"]]),
        "last.bias": "k.bias",
        "q.bias": None,
        "spare.bias": None,
    }
    sources = copy_weights(target, golden, mapping=mapping)
    assert (sources["qk.weight"].golden, sources["last.weight"].golden) == ("q.weight, k.weight", "spare.weight")
    assert torch.equal(target.qk.weight[2:], golden.k.weight) and torch.equal(target.last.bias, golden.k.bias)
    for wrong, message in (
        ({"last.bais": "k.bias"}, "Did you mean 'last.bias'"),
        ({"last.bias": "k.bais"}, "Did you mean 'k.bias'"),
        ({"last.bias": "k.weight"}, r"last.bias values of shape \[2, 2\]"),
    ):
        with pytest.raises(MsprobeError, match=message):
            copy_weights(target, golden, mapping=mapping | wrong)


def test_layers_that_are_called_in_another_order_pair_by_their_values():
    golden = Formula(lambda x, q, k, v: attend(q(x), k(x), v(x)), "query key value", **linears("query key value"))
    port = Formula(lambda x, q, k, v: attend(k=k(x), v=v(x), q=q(x)), "c a b", **linears("a b c"))
    assert_refused(port, golden, "a.weight .* could take query.weight or key.weight")
    assert assert_copied(port, golden)["a.bias"] == ("key.bias", "values", False)
    named = Formula(port.function, "wq k_proj to_v", **linears("k_proj to_v wq"))
    copy_weights(named, golden)
    torch.testing.assert_close(named(X), golden(X))


def test_inputs_that_show_nothing_are_no_evidence():
    golden = Formula(lambda x, q, k, v: attend(q(x), k(x), v(x)), "query key value", **linears("query key value"))
    port = Formula(golden.function, "a b c", **linears("a b c"))
    mapping = assert_refused(port, golden, "query.weight or key.weight: the values do not tell", X[:, :1])
    assert mapping.keys() == {"a.weight", "a.bias", "b.weight", "b.bias"}


@pytest.mark.parametrize(
    ("original", "ported"),
    [(lambda x, a, b: x * a + b,) * 2, (lambda x, a, b: x * a * b.exp(), lambda x, a, b: x * b.exp() * a)],
)
def test_a_scale_is_not_swapped_with_a_shift(original, ported):
    golden, port = Formula(original, "a b", **parameters("a b", 16)), Formula(ported, "d c", **parameters("c d", 16))
    assert_refused(port, golden, "could take a or b")
    assert_copied(port, golden)


def test_bare_matrices_that_are_square_and_stored_the_other_way_round():
    golden = Formula(
        lambda x, q, k, v: attend(q(x), k(x), v(x)), "q k v", **{n: nn.Linear(16, 16, False) for n in "qkv"}
    )
    port = Formula(lambda x, q, k, v: attend(x @ q, x @ k.T, x @ v), "c a b", **parameters("a b c", 16, 16))
    assert [name for name, source in assert_copied(port, golden).items() if source.transposed] == ["b", "c"]
    lone = Formula(torch.matmul, "w", **parameters("w", 16, 16))
    assert_refused(lone, nn.Linear(16, 16, bias=False), "may be stored transposed")


def test_branches_are_followed_to_where_they_meet():
    def original(x, a, b, c, d):
        return b(a(x).tanh()) - d(c(x).tanh())

    def ported(x, a, b, c, d):
        return -d(c(x).tanh()) + b(a(x).tanh())

    assert_copied(Formula(ported, "h f e g", **linears("e f g h")), Formula(original, "a b c d", **linears("a b c d")))


def test_a_name_that_both_models_have_by_chance_does_not_decide():
    def chain(x, first, second):
        return second(first(x).tanh())

    assert_copied(Formula(chain, "fc proj", **linears("proj fc")), Formula(chain, "proj out", **linears("proj out")))


def test_an_unrelated_buffer_is_not_overwritten(caplog):
    golden = Formula(torch.div, "std", std=nn.Buffer(torch.full((16,), 4.0)))
    assert not assert_copied(Formula(torch.mul, "inverse", inverse=nn.Buffer(torch.full((16,), 0.25))), golden)
    assert "keeps its own inverse" in caplog.text


def test_a_swapped_gate_is_not_hidden_by_swapping_the_weights(caplog):
    golden = Formula(gated, "gate up", **linears("gate up"))
    port = Formula(gated, "up_proj gate_proj", **linears("gate_proj up_proj"))
    assert compare_models(port, golden, X, copy_weights=True).verdict == "diverged"
    assert torch.equal(port.gate_proj.weight, golden.gate.weight) and "uses up_proj.weight like gate" in caplog.text
    loaded = Formula(gated, "b a", **linears("a b"))
    loaded.load_state_dict(dict(zip(loaded.state_dict(), golden.state_dict().values())))
    assert_refused(loaded, golden, "a.weight .* already holds gate.weight, but is used like up.weight", X)
    fused, original = Decoder(Design(gate_up=(("gate", "up"), 1), faults=("gate",))), Decoder(Design())
    copy_weights(fused, original, decoders.IDS)
    assert error_once_mended(fused, original) < 1e-5


def test_layers_in_each_others_place_are_not_hidden_either():
    def chain(x, first, second):
        return second(first(x).tanh())

    golden = nn.Sequential(Formula(chain, "before after", **linears("before after")))
    port = Formula(lambda x, block: block(x), "block", block=Formula(chain, "after before", **linears("before after")))
    mapping = assert_refused(port, golden, "is named like 0.after.weight, but is used like 0.before.weight", X)
    assert compare_models(port, golden, X, copy_weights=mapping).verdict == "diverged"


def test_a_layer_that_the_port_forgets_to_call_shifts_no_other():
    def blocks(function, names):
        parts = (dict(zip(names.split(), (nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16)))) for _ in range(3))
        return randomised(nn.Sequential(*(Formula(function, names, **layers) for layers in parts)))

    golden, port = blocks(lambda x, a, b, c: c(b(a(x))), "a b c"), blocks(lambda x, a, b, c: b(a(x)), "d e f")
    copy_weights(port, golden, X)
    torch.testing.assert_close(list(state(port).values()), list(state(golden).values()))
    golden = Formula(lambda x, a, b: b(a(x)), "a b", **linears("a b"))
    assert_refused(Formula(lambda x, c, d: d(x), "c d", **linears("c d")), golden, "could take a.weight or b.weight", X)


def test_pytorchs_own_encoder_layer_against_one_that_is_written_out():
    def layer(x, a, b, c, d, e, f, g, h):
        heads = (part(x).unflatten(-1, (2, 8)).transpose(1, 2) for part in (c, a, b))
        x = e(x + d(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return h(x + g(f(x).relu()))

    golden = randomised(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)).double()
    port = Formula(layer, "a b c d e f g h", **linears("g f d c b a"), h=nn.LayerNorm(16), e=nn.LayerNorm(16)).double()
    assert_copied(port, golden, X.double())
    assert_copied(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().double(), port, X.double())


def random_pair(seed):
    """A port and its original. Either may fuse projections, and the port has its own names, orders and faults."""
    generator = random.Random(seed)
    shared, bias = generator.choice([2, 4]), generator.random() < 0.5
    fused = {
        "qkv": generator.choice([None, None, ("qkv", 1), ("qkv", shared), ("vkq", 1), ("kv", 1)]),
        "gate_up": generator.choice([None, None, (("gate", "up"), 1), (("up", "gate"), 1), (("gate", "up"), 64)]),
    }
    ours = {name: layout for name, layout in fused.items() if generator.random() < 0.6}
    theirs = {name: layout for name, layout in fused.items() if name not in ours}
    faults = tuple(generator.sample(decoders.FAULTS, generator.choice([0, 0, 1, 2, 3])))
    port = Decoder(Design(opaque_names(seed) | {"layers": "h"}, seed, shared, faults=faults, bias=bias, **ours))
    return port, Decoder(Design({"qkv": "c_attn", "gate_up": "fc"}, None, shared, bias=bias, **theirs))


@pytest.mark.parametrize("seed", range(12))
def test_under_any_names_and_orders_a_copy_is_right_or_refused(seed):
    port, golden = random_pair(seed)
    inputs = None if seed % 4 == 3 else decoders.IDS
    before = state(port), state(golden)
    try:
        copy_weights(port, golden, inputs)
    except MsprobeError as refusal:
        assert inputs is None or port.design.faults
        torch.testing.assert_close((state(port), state(golden)), before, rtol=0, atol=0)
        mapping = offered(refusal)
        used = copy_weights(port, golden, inputs, mapping=mapping).mapping
        assert all(used[name] == source for name, source in mapping.items() if source is not None)
    else:
        assert error_once_mended(port, golden) < 1e-5


def test_a_faulty_mindspore_port_that_is_fused_by_query_group():
    faults = ("scale", "mask", "rotary", "activation", "embedding")
    port, golden = (
        DecoderCell(Design(qkv=("qkv", 2), gate_up=(("gate", "up"), 1), faults=faults), 1),
        Decoder(Design(), 1),
    )
    sources = copy_weights(port, golden, decoders.IDS)
    assert sources["cells_in_turn.0.qkv.bias"].golden == "layers.0.q.bias, layers.0.k.bias, layers.0.v.bias"
    assert error_once_mended(port, golden) < 1e-5


def test_a_pairing_is_saved_with_patterns_and_serves_a_deeper_model_without_inputs(tmp_path):
    ported, original = Design({"layers": "h"}, qkv=("qkv", 2)), Design(gate_up=(("gate", "up"), 1))
    sources = copy_weights(Decoder(ported).bfloat16(), Decoder(original), decoders.IDS)
    assert sources.mapping["h.*.qkv.weight"] == {"golden": [f"layers.*.{n}.weight" for n in "qkv"], "groups": 2}
    assert sources.mapping["h.*.up.bias"] == {"golden": "layers.*.gate_up.bias", "split": [64, 64], "part": 1}
    sources.save(tmp_path / "weights.yaml")
    port, golden = Decoder(ported, 11), Decoder(original, 11)
    copy_weights(port, golden, mapping=tmp_path / "weights.yaml")
    assert error_once_mended(port, golden) < 1e-5
    with pytest.raises(MsprobeError, match=r"ends in \.yaml"):
        sources.save(tmp_path / "weights.txt")


def test_patterns_in_a_mapping_and_entries_that_do_not_fit():
    port, golden = Decoder(Design(qkv=("qkv", 1))), Decoder(Design())

    def joined(weights):
        return np.concatenate([weights[f"layers.*.{name}.bias"] for name in "qkv"])

    mapping = {"layers.*.qkv.weight": [f"layers.*.{name}.weight" for name in "qkv"]}
    copy_weights(port, golden, mapping=mapping | {"layers.*.qkv.bias": joined})
    assert error_once_mended(port, golden) < 1e-5
    assert copy_weights(port, golden, mapping=mapping)["layers.1.qkv.bias"].paired_by == "mapping"
    for entry, message in (
        ({"golden": "layers.*.q.weight", "gruops": 2}, "groups"),
        ({"golden": "layers.*.q.weight", "split": [1, 2]}, "must add up to 32"),
        ({"golden": mapping["layers.*.qkv.weight"], "groups": 5}, "does not fit"),
        ({"golden": "layers.*.q.weight", "split": [16, 16], "axis": 3}, "does not fit"),
        ([], "no golden name"),
        (7, "entry for layers.0.qkv.weight"),
    ):
        with pytest.raises(MsprobeError, match=message):
            copy_weights(port, golden, mapping={"layers.*.qkv.weight": entry})


@pytest.mark.parametrize(
    "mapping", [True, {"qkv.weight": ["q.weight", "k.weight", "v.weight"], "proj.weight": "o.weight"}]
)
def test_a_module_is_compared_with_the_one_that_filled_it(mapping):
    def original(x, q, k, v, o):
        return o(nn.functional.scaled_dot_product_attention(q(x), k(x), v(x), scale=1.0))

    def ported(x, qkv, proj):
        return proj(attend(*qkv(x).chunk(3, -1)))

    golden, port = (
        Formula(original, "q k v o", **linears("q k v o")),
        Formula(ported, "qkv proj", qkv=nn.Linear(16, 48), **linears("proj")),
    )
    result = compare_models(port, golden, 3 * X, copy_weights=mapping)
    assert result.verdict == "diverged" and {cause.module for cause in result.causes} == {""}


@pytest.mark.parametrize("is_target_fused", [True, False])
def test_a_healthy_port_that_fuses_or_splits_is_close(is_target_fused):
    fused, apart = Design(opaque_names(0), 0, qkv=("qkv", 2), gate_up=(("gate", "up"), 1)), Design()
    port, golden = (Decoder(design, 1) for design in ((fused, apart) if is_target_fused else (apart, fused)))
    result = compare_models(port, golden, decoders.IDS, copy_weights=True)
    assert result.verdict in ("close", "identical"), str(result)


def test_without_inputs_a_fused_layout_is_offered_and_not_taken():
    port, golden = Decoder(Design(qkv=("qkv", 1))), Decoder(Design(gate_up=(("gate", "up"), 1)))
    mapping = assert_refused(port, golden, "in blocks or by head")
    assert mapping["layers.*.qkv.bias"] == [f"layers.*.{name}.bias" for name in "qkv"]
    copy_weights(port, golden, mapping=mapping)
    assert error_once_mended(port, golden) < 1e-5


def test_any_words_that_two_layers_share_with_each_others_partner_show_a_swap():
    def sample(x, mean, std):
        return mean(x) + x * std(x).exp()

    golden = Formula(sample, "mean std", **linears("mean std"))
    port = Formula(sample, "fc_std fc_mean", **linears("fc_mean fc_std"))
    mapping = assert_refused(port, golden, "fc_mean.weight .* is named like mean.weight", X)
    assert compare_models(port, golden, X, copy_weights=mapping).verdict == "diverged"


def test_without_inputs_layers_pair_if_their_classes_and_sizes_leave_one_way():
    def layers(names):
        parts = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16), nn.PReLU(12), nn.BatchNorm1d(12)
        return randomised(nn.ModuleDict(dict(zip(names, parts))))

    golden, port = layers("abcde"), layers("fghij")
    copy_weights(port, golden)
    torch.testing.assert_close(list(state(port).values()), list(state(golden).values()))
