"""A reason says what was measured, and claims nothing else."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.models import Apply, chain, in_bfloat16, mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, apart, expect, forward


class Saturate(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("gain", torch.linspace(1, 3, 16))
        self.forward = lambda x: (x * self.gain + offset).clamp(-1, 1)


def clamped(offset):
    return chain(fc=nn.Linear(16, 16), clip=Saturate(offset))


def test_values_clamped_to_one_are_no_table_of_cosines():
    assert apart(*forward(lambda is_target: in_bfloat16(clamped(0), is_target), level="L0")) < 0.01
    expect(CLEAR)


def test_a_fault_before_a_clamp_is_no_matter_of_angles():
    assert apart(*forward(lambda is_target: clamped(0.3 * is_target).bfloat16(), level="L0")) > 0.2
    expect(DIVERGED, at=["clip"], never_says="angle|sine")


def test_a_bias_that_the_layer_holds_and_does_not_use():
    def build(is_target):
        model = mlp()
        if is_target:
            model.fc2.forward = lambda x: F.linear(x, model.fc2.weight)
        return model

    assert apart(*forward(build)) > 0.1
    expect(DIVERGED, at=["fc2"], says="bias")


def test_a_missing_bias_at_l1():
    def build(is_target):
        model = mlp()
        if is_target:
            model.fc2.bias = None
        return model

    assert apart(*forward(build, level="L1")) > 0.1
    expect(DIVERGED, at=["fc2"], says="bias")


def test_a_harmless_shape_yields_to_a_setting_of_the_call_that_takes_it():
    def attend(x, is_target):
        q, k = x.view(1, 4, 8, 4), x[:, :8].reshape(1, 2, 8, 4)
        k = k if is_target else k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, k, is_causal=is_target, enable_gqa=is_target).view(8, 16)

    assert (
        apart(*forward(lambda is_target: chain(fc=nn.Linear(16, 16), attn=Apply(partial(attend, is_target=is_target)))))
        > 0.1
    )
    assert expect(DIVERGED, at=["attn"], says="is_causal").causes[0].rule == "setting"


def test_a_cause_has_its_rule_and_evidence_and_the_rows_their_errors(tmp_path):
    forward(lambda is_target: mlp(post=Apply(lambda x: 1.02 * x if is_target else x)))
    result = expect(DIVERGED, at=["post"], output=tmp_path / "out")
    (cause,) = result.causes
    assert (cause.rule, cause.confirmed) == ("constant_factor", False)
    assert cause.evidence["factor"] == pytest.approx(1.02)
    errors = result.rows().set_index("NPU Name")["error"]
    assert errors["Module.post.Apply.forward.0.output.0"] == pytest.approx(0.02 / 1.02, rel=0.5)
    assert errors["Module.head.Linear.forward.0.output.0"] == 0
    assert result.details.results["outputs"].error > result.details.results["outputs"].bound
