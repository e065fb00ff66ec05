"""What is wrong in an attention, in the terms of its mathematics: from statistics, and from its tensors."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import compare, compare_models
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.report.causes import by_reason
from tests.pytorch.models import Lambda

HEADS, SIZE, LENGTH = 4, 8, 12
HEALTHY = {
    "spelling": "matmul",
    "scale": SIZE**-0.5,
    "cap": None,
    "axis": -1,
    "mask": "causal",
    "bias": None,
    "pairs": "halves",
    "base": 10000,
    "turned": SIZE,
    "shift": 0,
    "sharing": "grouped",
    "split": True,
    "heads": HEADS,
}


class Attention(nn.Module):
    def __init__(self, **changes):
        super().__init__()
        self.q, self.k, self.v, self.o = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 16), nn.Linear(32, 32)
        self.choose(**changes)

    def choose(self, **changes):
        """Kept in a closure, since a module's attributes would be compared as its settings."""
        self.option = lambda name: (HEALTHY | changes)[name]

    def heads(self, x):
        size = 32 // self.option("heads")
        if self.option("split"):
            return x.unflatten(-1, (-1, size)).transpose(1, 2)
        return x.reshape(len(x), -1, LENGTH, size)

    def rotate(self, x, shift=0):
        option, width = self.option, min(self.option("turned"), x.shape[-1])
        if option("pairs") is None:
            return x
        angles = np.outer(np.arange(LENGTH) + shift, option("base") ** (-np.arange(0, width, 2) / width))
        cos, sin = (torch.tensor(table, dtype=x.dtype) for table in (np.cos(angles), np.sin(angles)))
        if option("pairs") == "halves":
            a, b = x[..., :width].chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., width:]], -1)
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)

    def visible(self):
        ahead = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
        padding = np.arange(LENGTH) < np.array([LENGTH, 7])[:, None, None, None]
        masks = {"none": ahead < LENGTH, "window": (ahead <= 0) & (ahead > -4), "inverted": ahead > 0}
        return torch.tensor((masks | {"padded": (ahead <= 0) & padding}).get(self.option("mask"), ahead <= 0))

    def forward(self, x):
        option, spelling = self.option, self.option("spelling")
        q, k, v = self.heads(self.q(x)), self.heads(self.k(x)), self.heads(self.v(x))
        q, k = self.rotate(q, option("shift")), self.rotate(k)
        k, v = (t.repeat_interleave(2, 1) if option("sharing") == "grouped" else t.repeat(1, 2, 1, 1) for t in (k, v))
        if spelling == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=option("scale"))
            return self.o(mixed.transpose(1, 2).flatten(2))
        if spelling == "einsum":
            scores = torch.einsum("bhqd,bkhd->bhqk", q * option("scale"), k.transpose(1, 2))
        elif spelling == "bmm":
            scores = (q.flatten(0, 1).bmm(k.flatten(0, 1).mT) / (1 / option("scale"))).unflatten(0, (2, -1))
        else:
            scores = q @ k.mT * option("scale")
        if option("cap"):
            scores = torch.tanh(scores / option("cap")) * option("cap")
        if option("bias"):
            scores = scores + torch.tensor(option("bias") * np.sin(np.arange(LENGTH)), dtype=x.dtype)
        if option("mask") == "added":
            scores = scores + self.visible()
        elif spelling == "einsum":
            scores = scores + torch.zeros(2, 1, LENGTH, LENGTH).masked_fill(~self.visible(), -math.inf)
        else:
            scores = scores.masked_fill(~self.visible(), 1e-9 if option("mask") == "weak" else -1e4)
        weights = scores.softmax(option("axis"))
        if spelling == "einsum":
            return self.o(torch.einsum("bhqk,bhkd->bqhd", weights, v).flatten(2))
        return self.o((weights @ v).transpose(1, 2).flatten(2))


def models(ours, theirs, layers=1):
    golden = nn.Sequential(*(Attention(**theirs) for _ in range(layers)))
    target = copy.deepcopy(golden)
    for layer in target:
        layer.choose(**ours)
    return target, golden, 2 * torch.randn(2, LENGTH, 32)


def reasons(result):
    assert not result.details.doubts
    return [cause.message for cause in result.causes]


FUSED = {"spelling": "fused"}
CAUSAL = "itself and all before it (causal) in the golden run"
FROM_STATISTICS = [
    ({"scale": 0.125}, FUSED, "scale of the attention scores is 0.125 here and 0.3536 in"),
    ({"scale": 1.0, "spelling": "einsum"}, FUSED, "scale of the attention scores is 1 here and 0.3536 in"),
    ({"scale": 0.5, "spelling": "bmm"}, FUSED, "scale of the attention scores is 0.5 here and 0.3536 in"),
    (FUSED, {"cap": 2.0}, "no soft cap here and a soft cap of 2 in"),
    ({"mask": "none"}, FUSED, f"attends to every position here, and to {CAUSAL}"),
    ({"mask": "window", "spelling": "einsum"}, FUSED, f"window of the last 4 positions (causal) here, and to {CAUSAL}"),
    ({"mask": "added"}, FUSED, "mask of 0 and 1 is added"),
    ({"mask": "weak"}, FUSED, "sets a score to 1e-09"),
    ({"mask": "inverted"}, FUSED, "inverted"),
    (FUSED, {"mask": "padded"}, "(padding) are attended to: position 7 attends to position 7 in sequence 1"),
    (FUSED, {"bias": 1.0}, "bias is added to the attention scores only in the golden run"),
    ({"pairs": "neighbours"}, FUSED, "pairs neighbouring features here, and the two halves"),
    ({"axis": -2}, FUSED, "softmax is over the queries here, and over the keys in"),
]
FROM_TENSORS = [
    ({"bias": 0.5}, {"bias": 2.0, "spelling": "bmm"}, "is 0.25 times the golden one"),
    ({"base": 500000}, FUSED, "base is 500000 here and 10000 in"),
    ({"pairs": None}, FUSED, "queries and keys get a rotary embedding only in the golden run"),
    ({}, {"turned": 4, **FUSED}, "rotates 8 features of a head here and 4 in"),
    ({"shift": 1}, FUSED, "other distances from the keys"),
    ({"sharing": "tiled"}, FUSED, "heads 0, 1, 0, 1 here, and 0, 0, 1, 1 in"),
    ({"split": False}, FUSED, "split into heads in the order (batch, head, position, feature) here"),
    ({"heads": 2}, FUSED, "2 heads of 16 here and 4 of 8 in"),
]


@pytest.mark.parametrize(("ours", "theirs", "words"), FROM_STATISTICS)
def test_statistics_tell_the_one_fault(record, ours, theirs, words):
    target, golden, x = models(ours, theirs)
    (reason,) = reasons(compare(record(target, x), record(golden, x)))
    assert words in reason


@pytest.mark.parametrize(("ours", "theirs", "words"), FROM_STATISTICS[3::4] + FROM_TENSORS)
def test_an_experiment_tells_the_one_fault(ours, theirs, words):
    (reason,) = reasons(compare_models(*models(ours, theirs), gradients=False))
    assert words in reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_faults_are_named_and_each_is_one_entry_for_all_layers(dtype, tmp_path):
    wrong = {"scale": 1.0, "cap": 5.0, "mask": "window", "pairs": "neighbours", "base": 100, "sharing": "tiled"}
    target, golden, x = models(wrong, FUSED, layers=2)
    result = compare_models(target.to(dtype), golden, x, out=tmp_path)
    entries = by_reason(result.causes)
    rules = "heads rotation rotation scale cap mask"
    assert [entry[0].rule.removeprefix("attention_") for entry in entries] == rules.split()
    assert all([cause.module for cause in entry] == ["0", "1"] for entry in entries)
    assert "base is 100 here and 10000 in" in str(result) and "6. the attention mask differs" in str(result)
    assert "a soft cap of 5 here" in (tmp_path / "report.html").read_text()


class Masked(nn.Module):
    def __init__(self, window, is_fused):
        super().__init__()
        self.options = lambda: (window, is_fused)
        self.attention = Lambda(self.attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32))

    @staticmethod
    def attend(own, x, mask):
        q, k, v = own.qkv(x).chunk(3, -1)
        if mask.dtype == torch.bool:
            return own.out(F.scaled_dot_product_attention(q, k, v, mask))
        return own.out((q @ k.mT / 32**0.5 + mask).softmax(-1) @ v)

    def forward(self, x):
        window, is_fused = self.options()
        visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(1 - window)
        return self.attention(x, visible if is_fused else torch.where(visible, 0.0, -1e9))


def test_a_mask_is_traced_to_the_module_that_made_it():
    result = compare_models(Masked(6, False), Masked(4, True), torch.randn(2, LENGTH, 32), copy_weights=True)
    (cause,) = result.causes
    assert "last 6 positions (causal) here, and to a window of the last 4" in cause.message
    assert cause.message.endswith("of the root")


def test_a_fused_projection_in_another_layout_is_named_and_a_mapping_regroups_it():
    def model(by_head):
        def attend(own, x):
            fused = own.qkv(x).unflatten(-1, (HEADS, 3, SIZE) if by_head else (3, HEADS, SIZE))
            q, k, v = (part.transpose(1, 2) for part in fused.unbind(3 if by_head else 2))
            return own.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

        return nn.Sequential(Lambda(attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32)))

    given = model(False), model(True), torch.randn(2, LENGTH, 32)
    assert any("read in another layout" in reason for reason in reasons(compare_models(*given, copy_weights=True)))
    entry = {"golden": "*.qkv.weight", "split": [32] * 3, "groups": HEADS, "regroup": 1}
    assert compare_models(*given, copy_weights={"*.qkv.weight": entry})


def test_a_scale_in_the_weights_is_no_fault_beside_a_real_one():
    target, golden, x = models({"scale": 1.0, "mask": "none"}, FUSED)
    for parameter in target[0].q.parameters():
        parameter.data *= SIZE**-0.5
    found = reasons(compare_models(target, golden, x, gradients=False))
    assert any("every position" in reason for reason in found)
    assert not any("scale of the attention" in reason for reason in found)


@pytest.mark.parametrize(
    ("op", "names"),
    [("npu_fusion_attention", ("atten_mask", "scale")), ("flash_attention_score", ("attn_mask", "scalar_value"))],
)
def test_the_fused_ops_of_ascend(tmp_path, op, names):
    """The records are made by hand: these ops run on no CPU."""
    q, k, v = (torch.randn(2, LENGTH, 32) for _ in range(3))
    for run, scale, mode in (("target", 1.0, 0), ("golden", SIZE**-0.5, 2)):
        heads = (t.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for t in (q, k, v))
        out = F.scaled_dot_product_attention(*heads, scale=scale, is_causal=bool(mode)).transpose(1, 2).flatten(2)
        given = {"head_num": HEADS, "input_layout": "BSH", names[1]: scale, "sparse_mode": mode}
        inputs = {"query": q.numpy(), "key": k.numpy(), "value": v.numpy()}
        masks = {names[0]: np.triu(np.ones((32, 32), bool), 1)} if mode else {}
        with DumpBuilder(tmp_path / run) as dump:
            dump.add_op("", op, inputs | masks, out.numpy(), settings=given)
            dump.add_call("", "Attention", inputs, out.numpy())
    said = "; ".join(reasons(compare(tmp_path / "target", tmp_path / "golden")))
    assert "1 here and 0.35" in said and f"every position here, and to {CAUSAL}" in said
