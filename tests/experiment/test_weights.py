import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from msprobe import MsprobeError, copy_weights
from tests.experiment.models import IDS, Renamed, Transformer


def randomised(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return model.eval()


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_refused(target, golden, message, *inputs):
    before = state(target)
    with pytest.raises(MsprobeError, match=message):
        copy_weights(target, golden, *inputs)
    torch.testing.assert_close(state(target), before, rtol=0, atol=0)


def test_equal_names_pair_and_the_target_keeps_its_dtype_and_its_ties():
    target, golden = Transformer(seed=1).bfloat16(), Transformer()
    sources = copy_weights(target, golden)
    assert {name: (name, "name", False) for name in golden.state_dict()} == sources
    torch.testing.assert_close(state(target), state(golden.bfloat16()), rtol=0, atol=0)
    assert target.head.weight is target.tokens.weight


def test_other_names_pair_by_the_order_of_calls():
    target, golden = Renamed(), Transformer().eval()
    assert_refused(target, golden, r"stack.0.mix.weight \[32, 32\] could take(.|\n)*give `inputs`")
    sources = copy_weights(target, golden, IDS)
    assert sources["stack.1.keys.bias"] == ("blocks.1.attention.k.bias", "order of calls", False)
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
