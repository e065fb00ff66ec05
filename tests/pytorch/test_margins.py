"""The margins of ops that choose."""

import pytest
import torch

SCORES = torch.tensor([[0.0, 8, 7, 3], [5, 1, 1.25, 9], [-torch.inf, 2, 4, -torch.inf]])


@pytest.mark.parametrize(
    ("choose", "margins"),
    [
        (lambda x: x.argmax(-1), (1, 2, 4)),
        (lambda x: x.bfloat16().T.argmax(dim=0), (1, 2, 4)),
        (lambda x: torch.argmax(input=x), (1,)),
        (lambda x: x.argmin(1), (0, 0.25, 3)),
        (lambda x: x.max(0), (3, 5, 6, 6)),
        (lambda x: torch.min(x[:2], dim=1, keepdim=True), (0.25, 3)),
        (lambda x: x.topk(2), (1, 2, 3.75)),
        (lambda x: torch.topk(x[:2], 1, -1, False), (0.25, 3)),
        (lambda x: x[:2].topk(k=4), (0.25, 1)),
        (lambda x: x.sort(descending=True), (0, 0.25, 1)),
        (lambda x: x[:2].long().argsort(), (0, 1)),
        (lambda x: x[:2].kthvalue(4), (1, 4)),
        (lambda x: x[:2].median(1), (0.25, 3)),
        (lambda x: x[:, :1].argmax(1), ()),
        (lambda x: torch.arange(40.0).square().view(20, 2).flip(0).argmax(1), tuple(range(1, 62, 4))),
        (lambda x: x.max(), None),
        (lambda x: x.max(x), None),
        (lambda x: (x * 0).argmax(1), None),
    ],
)
def test_margins(recording, choose, margins):
    run = recording(level="L1")
    with run.step():
        choose(SCORES)
    assert run.dump().calls[-1].margins == margins
