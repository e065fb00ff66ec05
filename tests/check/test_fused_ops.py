"""Each fused op's definition against an independent formulation."""

import itertools
import math
import types

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.cli import main
from msprobe_torch.check import attention
from msprobe_torch.check.fused import DEFINITIONS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def op(name):
    return DEFINITIONS[f"NPU.{name}"]


def rand(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def slopes(func, grad, *inputs):
    """The gradients of `func` by central differences."""
    found = [torch.zeros_like(tensor) for tensor in inputs]
    for tensor, slope in zip(inputs, found):
        for index in np.ndindex(*tensor.shape):
            for sign in (1, -1):
                moved = tensor.clone()
                moved[index] += sign * 1e-6
                slope[index] += sign * (func(*(moved if x is tensor else x for x in inputs)) * grad).sum() / 2e-6
    return tuple(found)


def attend_by_loops(query, key, value, sees, scale, pse=None):
    """BNSD. `sees(batch, i, j)` tells whether query i sees key j."""
    output, peak, total = (query.new_zeros(*query.shape[:3], size) for size in (value.shape[3], 8, 8))
    for b, n, i in np.ndindex(*query.shape[:3]):
        head = n * key.shape[1] // query.shape[1]
        scores = {
            j: float(query[b, n, i] @ key[b, head, j] + (0 if pse is None else pse[0, n, i, j])) * scale
            for j in range(key.shape[2])
            if sees(b, i, j)
        }
        peak[b, n, i] = top = max(scores.values())
        total[b, n, i] = size = sum(math.exp(score - top) for score in scores.values())
        output[b, n, i] = sum(math.exp(score - top) / size * value[b, head, j] for j, score in scores.items())
    return output, peak, total


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
CHEQUERED = (torch.arange(3)[:, None] + torch.arange(5)) % 2 == 1
# For 3 queries and 5 keys.
MASKS = {
    "none": ({"pre_tockens": 0, "next_tockens": 0}, lambda b, i, j: True),
    "mode without a mask": ({"sparse_mode": 3}, lambda b, i, j: True),
    "given": ({"atten_mask": CHEQUERED.byte(), "sparse_mode": 1}, lambda b, i, j: (i + j) % 2 == 0),
    "left up": ({"atten_mask": TRIANGLE, "sparse_mode": 2}, lambda b, i, j: j <= i),
    "right down": ({"atten_mask": TRIANGLE, "sparse_mode": 3}, lambda b, i, j: j <= i + 2),
    "band": (
        {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
        lambda b, i, j: i + 1 <= j <= i + 2,
    ),
    "prefix": ({"atten_mask": TRIANGLE, "sparse_mode": 6, "prefix": (0, 4)}, lambda b, i, j: j <= i + 2 or j < 4 * b),
}


@pytest.mark.parametrize(("layout", "mask"), list(itertools.product(LAYOUTS, MASKS)))
def test_attention_with_grouped_heads_and_a_bias(layout, mask):
    query, key, value, pse = rand(2, 4, 3, 6), rand(2, 2, 5, 6), rand(2, 2, 5, 4), rand(1, 4, 3, 5)
    options, sees = MASKS[mask]
    arguments = (*map(LAYOUTS[layout], (query, key, value)), 4, layout, pse)
    output, peak, total = attend_by_loops(query, key, value, sees, 0.3, pse)
    assert_close(op("npu_fusion_attention")(*arguments, scale=0.3, **options), (LAYOUTS[layout](output), peak, total))
    assert_close(attention.attention_elsewhere(*arguments, scale=0.3, **options), (LAYOUTS[layout](output),))


def test_attention_over_packed_sequences():
    query, key, value = rand(5, 2, 4), rand(7, 1, 4), rand(7, 1, 4)
    options = {"actual_seq_qlen": (2, 5), "actual_seq_kvlen": (3, 7), "sparse_mode": 3, "atten_mask": TRIANGLE}
    whole = [part.transpose(0, 1)[None] for part in (query, key, value)]
    expected = attend_by_loops(*whole, lambda b, i, j: j <= i + 1 if i < 2 else 3 <= j <= i + 2, 1)
    got = op("npu_fusion_attention")(query, key, value, 2, "TND", softmax_layout="TND", **options)
    assert_close(got, tuple(part[0].transpose(0, 1) for part in expected))
    by_head = op("npu_fusion_attention")(query, key, value, 2, "TND", **options)[1]
    assert_close(by_head[:2].reshape(2, 2, 8), expected[1][0, :, :2])


@pytest.mark.parametrize(("wrong_row", "status"), [(4, "pass"), (1, "error")])
def test_only_the_packed_sequences_that_were_computed_are_judged(tmp_path, wrong_row, status):
    """Trailing zeros leave the last rows of the output and of the gradients unwritten."""

    def kernel(*args, **named):
        output = attention.attention_elsewhere(*args, **named)[0]
        return output + 100 * (torch.arange(5) == wrong_row)[:, None, None]

    ops = types.SimpleNamespace(npu_fusion_attention=kernel)
    debugger = PrecisionDebugger(dump_path=tmp_path / "dump", task="tensor")
    debugger.register_custom_api(ops, "npu_fusion_attention", "NPU")
    given = [rand(5, 2, 4).float() for _ in range(3)]
    with debugger:
        ops.npu_fusion_attention(*given, 2, "TND", actual_seq_qlen=(1, 3, 0), actual_seq_kvlen=(2, 4, 0))
    debugger.close()
    main(["acc_check", "-api_info", str(tmp_path / "dump"), "-o", str(tmp_path / "out")])
    assert f",{status}," in next((tmp_path / "out").glob("*result*.csv")).read_text()


def test_a_query_that_sees_nothing_gives_zeros():
    (output,) = op("npu_fusion_attention")(
        rand(1, 1, 3, 2), rand(1, 1, 2, 2), rand(1, 1, 2, 2), 1, "BNSD", atten_mask=TRIANGLE, sparse_mode=3
    )
    assert (output == 0).all(-1).flatten().tolist() == [True, False, False]


@pytest.mark.parametrize("gradients", [op("npu_fusion_attention_grad"), attention.attention_gradients_elsewhere])
def test_attention_gradients(gradients):
    inputs, dy = (rand(1, 2, 2, 2), rand(1, 1, 3, 2), rand(1, 1, 3, 2)), rand(1, 2, 2, 2)
    expected = slopes(lambda *given: attend_by_loops(*given, lambda b, i, j: j <= i + 1, 0.5)[0], dy, *inputs)
    assert_close(
        gradients(*inputs, dy, 2, "BNSD", scale_value=0.5, atten_mask=TRIANGLE, sparse_mode=3, softmax_max=None),
        expected,
    )


def rotate(x, cos, sin, pairs):
    result = torch.empty_like(x)
    for a, b in pairs:
        result[..., a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
        result[..., b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]
    return result


def masked_softmax(x, hidden):
    weights = (0.5 * x).exp() * ~hidden
    return weights / weights.sum(-1, keepdim=True)


ROTARY_SHAPES = [(2, 1, 2, 4), (1, 1, 2, 4), (1, 1, 2, 4)]
# The op, the shapes of its tensors, its other arguments, its formulation, and the number of gradients of its backward.
FORMULAS = [
    ("npu_fast_gelu", [(5,)], (), lambda x: x / (1 + (-1.702 * x).exp()), 1),
    ("npu_mish", [(5,)], (), lambda x: x * (1 + x.exp()).log().tanh(), 1),
    ("npu_swiglu", [(4, 3)], (0,), lambda x: x[:2] / (1 + (-x[:2]).exp()) * x[2:], 1),
    ("npu_linear", [(2, 3), (4, 3)], (), lambda x, w: (x[:, None] * w).sum(-1), 2),
    ("npu_rotary_mul", ROTARY_SHAPES, (), lambda *x: rotate(*x, [(0, 2), (1, 3)]), 3),
    ("npu_rotary_mul", ROTARY_SHAPES, ("interleave",), lambda *x: rotate(*x, [(0, 1), (2, 3)]), 3),
]


@pytest.mark.parametrize(("name", "shapes", "rest", "formula", "count"), FORMULAS)
def test_an_op_and_its_backward(name, shapes, rest, formula, count):
    inputs = [rand(*shape) for shape in shapes]
    assert_close(op(name)(*inputs, *rest), formula(*inputs))
    grad = torch.randn_like(formula(*inputs))
    gradients = op(f"{name}_backward")(grad, *inputs, *rest)
    assert_close(gradients if count > 1 else (gradients,), slopes(formula, grad, *inputs))


def test_norms():
    x, other, gamma, beta = rand(3, 2, 4), rand(3, 2, 4), rand(2, 4), rand(2, 4)
    output, rstd = op("npu_rms_norm")(x, gamma)
    assert_close(output, F.rms_norm(x, (2, 4), gamma, 1e-6))
    assert_close(output, x * rstd * gamma)
    expected = slopes(lambda x, gamma: F.rms_norm(x, (2, 4), gamma, 1e-6), other, x, gamma)
    assert_close(op("npu_rms_norm_backward")(other, x, gamma, rstd), expected)
    assert_close(op("npu_add_rms_norm")(x - other, other, gamma), (output, rstd, x))

    mean = x.mean((1, 2), keepdim=True)
    scale = ((x - mean).square().mean((1, 2), keepdim=True) + 0.1) ** -0.5
    assert_close(op("npu_layer_norm_eval")(x, (2, 4), gamma, beta, 0.1), (x - mean) * scale * gamma + beta)
    affine = (x - mean) * scale * gamma[:, :1] + beta[:, :1]
    expected = (affine * affine.sigmoid(), mean[..., 0], scale[..., 0])
    assert_close(op("npu_group_norm_silu")(x, gamma[:, 0], beta[:, 0], 1, 0.1), expected)


@pytest.mark.parametrize("fixed", [False, True])
def test_scaled_masked_softmax(fixed):
    x, grad = rand(2, 3, 5), rand(2, 3, 5)
    hidden = TRIANGLE[:3, :5] if fixed else CHEQUERED
    y = op("npu_scaled_masked_softmax")(x, CHEQUERED, 0.5, fixed)
    assert_close(y, masked_softmax(x, hidden))
    gradient = op("npu_scaled_masked_softmax_backward")(grad, y, CHEQUERED, 0.5, fixed)
    assert_close((gradient,), slopes(lambda x: masked_softmax(x, hidden), grad, x))


@pytest.mark.parametrize(("shape", "first"), [((4, 6), True), ((4, 3, 2), False)])
def test_confusion_transpose(shape, first):
    x, perm = rand(2, 3, 4), (1, 2, 0)
    y = op("npu_confusion_transpose")(x, perm, shape, first)
    array = x.numpy()
    assert_close(y.numpy(), array.transpose(perm).reshape(shape) if first else array.reshape(shape).transpose(perm))
    assert_close(op("npu_confusion_transpose_backward")(y, perm, x.shape, not first), x)


def test_matmul_backward_sums_over_broadcast_axes():
    a, b, grad = rand(2, 2, 3), rand(3, 4), rand(2, 2, 4)
    assert_close(op("matmul_backward")(grad, a, b, (True, True)), slopes(torch.matmul, grad, a, b))
    assert op("matmul_backward")(grad, a, b, (False, True))[0] is None


def test_sorting_and_gating():
    x = torch.tensor([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]])
    assert op("npu_sort_v2")(x, -1, True).tolist() == [[3, 3, 1], [2, 1, 0]]
    weights, experts, rows = op("npu_moe_gating_top_k_softmax")(x, torch.tensor([False, True]), 2)
    assert_close(weights, x.softmax(-1).topk(2).values)
    assert (experts.tolist(), rows.tolist()) == ([[1, 2], [3, 3]], [[0, 2], [1, 3]])


@pytest.mark.parametrize(("amsgrad", "maximize"), [(False, False), (True, True)])
def test_adam_w_follows_pytorchs(amsgrad, maximize):
    weight = rand(6).requires_grad_()
    optimizer = torch.optim.AdamW([weight], 0.1, (0.8, 0.5), 1e-3, 0.2, amsgrad, maximize=maximize)
    state, highest = (weight.detach().clone(), *torch.zeros(2, 6).double()), torch.zeros(6).double()
    for step in range(3):
        weight.grad = rand(6)
        optimizer.step()
        settings = (0.8**step, 0.5**step, 0.1, 0.2, 0.8, 0.5, 1e-3)
        state = op("npu_apply_adam_w")(*settings, weight.grad, highest, amsgrad, maximize, out=state)
        highest = torch.maximum(highest, state[2])
        assert_close(state[0], weight.detach())


def test_adam_follows_pytorchs():
    weight = rand(6).requires_grad_()
    optimizer = torch.optim.Adam([weight], 0.1, (0.8, 0.5), 0)
    state = (weight.detach().clone(), *torch.zeros(2, 6).double())
    for step in (1, 2, 3):
        weight.grad = rand(6)
        optimizer.step()
        settings, before = (0.8**step, 0.5**step, 0.1, 0.8, 0.5, 0, weight.grad, False), state
        state = op("npu_apply_adam")(*settings, False, **dict(zip(("var", "m", "v"), state)))
        assert_close(state[0], weight.detach())
    ahead = op("npu_apply_adam")(*settings, True, out=before)[0] - before[0]
    assert_close(ahead, (state[0] - before[0]) * (0.8 + 0.2 * weight.grad / state[1]))
