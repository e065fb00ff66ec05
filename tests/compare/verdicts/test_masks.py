"""A mask's fill value hides no fault, and the way in which a mask is built is none."""

import pytest
import torch
from torch import nn

from tests.compare.verdicts.models import Apply, ending, mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, apart, data, expect, forward


@pytest.mark.parametrize(("fill", "exact"), [(-1e9, False), (torch.finfo(torch.float32).min, True)])
def test_a_fault_behind_a_finite_mask(fill, exact):
    ban, penalty = torch.tensor([fill, fill, 0, 0, 0, 0, 0, 0]), data(8, 8, seed=5)

    def build(is_target):
        return mlp(ban=Apply(lambda x: x + ban), post=Apply(lambda x: x + penalty if is_target else x - penalty))

    assert apart(*(logits.softmax(-1) for logits in forward(build))) > 0.5
    expect(DIVERGED, at=["post"], exact=exact)


def test_a_fault_just_before_a_finite_mask():
    ban = torch.tensor([-1e9, 0, 0, 0, 0, 0, 0, 0])
    assert apart(*(logits[:, 1:] for logits in ending(lambda x: x + ban, lambda x: x.relu() + ban))) > 0.5
    expect(DIVERGED, at=["post"])


def test_another_fill_value_is_clear():
    masks = [torch.full((8, 8), fill).triu(1) for fill in (-1e9, torch.finfo(torch.float32).min)]
    assert torch.equal(*ending(lambda x: (x + masks[0]).softmax(-1), lambda x: (x + masks[1]).softmax(-1)))
    expect(CLEAR)


class Attention(nn.Module):
    def __init__(self, mask, sharpness=1):
        super().__init__()
        self.mask = Apply(mask)
        self.softmax = Apply(lambda scores: (scores * sharpness).softmax(-1))
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (part.view(2, 8, 2, 8).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = self.softmax(q @ k.transpose(-1, -2) + self.mask()) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def attending(mask, sharpness=1):
    def causal():
        return torch.full((1, 1, 8, 8), -1e9).triu(1)

    return forward(lambda is_target: Attention(mask, sharpness) if is_target else Attention(causal), data(2, 8, 16))


SAME_MASKS = {
    "broadcast": lambda: torch.full((2, 2, 8, 8), -1e9).triu(1),
    "from_positions": lambda: torch.where(torch.arange(8) > torch.arange(8)[:, None], -torch.inf, 0.0),
}


@pytest.mark.parametrize("mask", SAME_MASKS)
def test_the_same_mask_built_in_another_way_is_clear(mask):
    assert torch.equal(*attending(SAME_MASKS[mask]))
    expect(CLEAR)


@pytest.mark.parametrize("mask", SAME_MASKS)
def test_the_same_mask_built_in_another_way_is_not_blamed_for_a_later_fault(mask):
    assert apart(*attending(SAME_MASKS[mask], sharpness=2)) > 0.2
    expect(DIVERGED, at=["softmax"])


def test_a_mask_that_lets_one_more_position_through():
    assert apart(*attending(lambda: torch.full((1, 1, 8, 8), -1e9).triu(2))) > 0.2
    expect(DIVERGED, at=["mask"], says="mask|diagonal")
