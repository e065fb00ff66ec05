"""Exported programs, and models or functions of which only the outputs can be seen."""

import copy

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import MsprobeError, compare_models

ONLY_OUTPUTS = "no module can be seen inside the target, so only the outputs"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(16), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        heads = self.norm(x).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return x + self.dropout(self.mlp(mixed.transpose(1, 2).flatten(2)))


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    golden = nn.Sequential(Block(), Block()).eval()
    faulty = copy.deepcopy(golden)
    faulty[1].norm.eps = 0.1
    return golden, faulty, torch.randn(2, 5, 16)


def test_a_healthy_decomposed_program_is_close(models):
    golden, _, x = models
    program = torch.export.export(golden, (x,)).run_decompositions()
    assert compare_models(program, golden, x).verdict == "close"
    flat = compare_models(program.module(), golden, x)
    assert flat.verdict == "close" and ONLY_OUTPUTS in str(flat)


def test_a_fault_in_a_decomposed_program_is_named_by_its_module(models):
    golden, faulty, x = models
    (cause,) = compare_models(torch.export.export(faulty, (x,)).run_decompositions(), golden, x).causes
    assert (cause.module, cause.message) == ("1.norm", "eps is 0.1 here and 1e-05 in the golden run")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("hide", [torch.jit.trace, lambda model, x: lambda x: model(x.double().float())])
def test_outputs_alone_decide_where_nothing_else_is_seen(models, hide):
    golden, faulty, x = models
    healthy = compare_models(hide(golden, x), golden, x)
    assert healthy and ONLY_OUTPUTS in str(healthy)
    assert [cause.module for cause in compare_models(hide(faulty, x), golden, x).causes] == [""]


@pytest.mark.parametrize("tensor", [np.asarray, torch.tensor, ms.Tensor])
def test_two_functions_get_the_tensors_that_were_given(tensor):
    x = tensor(np.linspace(1, 2, 40, dtype=np.float32))

    def scaled(factor):
        return lambda given: {"y": given * factor / 3, "is_same_type": type(given) is type(x)}

    result = compare_models(lambda given: {"y": given / 3 * 7, "is_same_type": True}, scaled(7), x)
    assert result.verdict == "close" and ONLY_OUTPUTS in str(result)
    assert compare_models(scaled(7.1), scaled(7), x).verdict == "diverged"


def test_a_function_that_returns_nothing_is_not_cleared(models):
    golden, _, x = models
    assert not compare_models(lambda x: None, golden, x)
    assert not compare_models(lambda x: None, lambda x: None, x)
    with pytest.raises(MsprobeError, match="must be a module"):
        compare_models(Block, golden, x)
