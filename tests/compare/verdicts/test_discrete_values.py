"""Booleans, integers, plain values and shapes are equal or they are not. A near tie needs evidence."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.compare.verdicts.models import Apply, chain, ending, in_bfloat16, mlp
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    NOT_CLEAR,
    X,
    apart,
    both,
    data,
    expect,
    forward,
    record,
    tokens,
)


def test_inverted_decisions():
    golden, target = ending(lambda x: x > 0.2, lambda x: x <= 0.2)
    assert torch.equal(golden, ~target)
    expect(DIVERGED, at=["post"])


def test_a_count_that_is_off_by_one():
    golden, target = ending(lambda x: (x, len(x)), lambda x: (x, len(x) - 1))
    assert golden[1] != target[1]
    expect(DIVERGED, at=["post", ""])


def test_a_python_float_that_is_too_small():
    golden, target = ending(lambda x: x.square().sum().item(), lambda x: x.square().sum().item() / 8)
    assert golden == 8 * target != 0
    expect(DIVERGED, at=["post", ""])


def test_none_in_place_of_an_auxiliary_loss():
    ending(lambda x: (x, x.square().mean()), lambda x: (x, None))
    expect(NOT_CLEAR, at=["post", ""])


def test_a_transposed_final_output():
    golden, target = forward(lambda is_target: mlp(post=Apply(lambda x: x.t() if is_target else x)), X[:5])
    assert golden.shape != target.shape
    expect(NOT_CLEAR, at=["post", ""])


def test_argmin_for_argmax():
    golden, target = ending(lambda x: x.argmax(-1), lambda x: x.argmin(-1))
    assert (golden != target).all()
    expect(DIVERGED, at=["post"])


def language_model():
    return chain(embed=nn.Embedding(500, 16), fc=nn.Linear(16, 16), head=nn.Linear(16, 50))


def test_token_ids_have_no_rounding_even_beside_bfloat16():
    def run(folder, is_target):
        model = in_bfloat16(language_model(), is_target)
        return record(folder, model, partial(model, tokens(2, 12, below=499) + is_target))

    assert apart(*both(run)) > 1
    expect(DIVERGED, at=["", "embed"])


def test_the_same_choices_fed_back_in_reverse_order():
    def run(folder, is_target):
        model, prompt = in_bfloat16(language_model(), is_target), tokens(2, 12, below=500)

        def generate():
            chosen = model(prompt).argmax(-1)
            return chosen, model(chosen.flip(1) if is_target else chosen)

        return record(folder, model, generate)

    (chosen, golden), (also_chosen, target) = both(run)
    assert torch.equal(chosen, also_chosen) and apart(golden, target) > 0.8
    expect(DIVERGED, at=["", "embed"])


class Experts(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.gate, self.router = nn.Linear(16, 4), Apply(choose)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        chosen = self.router(scores)
        answers = torch.stack([expert(x) for expert in self.experts], 1)
        weighted = answers * scores[..., None]
        return weighted.gather(1, chosen[..., None].expand(-1, -1, 16)).sum(1)


CHOICES = {
    "topk": lambda scores, best: scores.topk(2, largest=best).indices,
    "argsort": lambda scores, best: scores.argsort(-1, descending=best)[:, :2],
}


@pytest.mark.parametrize("op", CHOICES)
def test_choosing_the_worst_experts_is_no_near_tie(op):
    assert apart(*forward(lambda is_target: Experts(partial(CHOICES[op], best=not is_target)))) > 0.8
    expect(DIVERGED, at=["router"])


def test_near_ties_that_bfloat16_breaks_the_other_way_are_clear():
    x = data(512, 16)
    outputs = forward(lambda is_target: in_bfloat16(Experts(lambda scores: scores.topk(2).indices), is_target), x)
    assert 0 < sum(apart(*rows) > 0.1 for rows in zip(*outputs)) < 16
    expect(CLEAR)


def test_scores_in_another_order_are_no_near_tie():
    def build(is_target):
        model = Experts(lambda scores: scores.topk(2).indices)
        model.gate = chain(scores=model.gate, order=Apply(lambda scores: scores.roll(1, -1) if is_target else scores))
        return model

    assert apart(*forward(build)) > 0.3
    assert "tie" not in " ".join(expect(DIVERGED, at=["gate.order"]).details.notes)


FLATTENING = {"offset": lambda scores: scores + 64, "rounding": lambda scores: (scores * 2).round() / 2}


@LEVELS
@pytest.mark.parametrize("fault", FLATTENING)
def test_a_near_tie_that_a_fault_brought_about_is_no_excuse(fault, level):
    """The flattened scores reach the output only through the choice, and there they do show ties."""

    def build(is_target):
        flatten = FLATTENING[fault] if is_target else lambda scores: scores
        return Experts(lambda scores: flatten(scores).topk(2).indices).bfloat16()

    assert apart(*forward(build, data(64, 16), level)) > 0.3
    expect(DIVERGED, at=["router"])
