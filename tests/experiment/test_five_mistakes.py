"""A sample of benchmarks/first_ports: five mistakes at once, in a port with its own names and fused projections."""

from collections import OrderedDict

import pytest
import torch
import transformers

from benchmarks.first_ports.cases import MISTAKES, compare, score
from msprobe import compare_models
from msprobe_core.report.causes import by_reason


@pytest.mark.parametrize(("name", "framework"), [("t5", "mindspore"), ("llama", "pytorch")])
def test_one_call_names_every_mistake_and_nothing_else(name, framework):
    result = compare(name, framework, set(MISTAKES[name]))
    assert score(name, result.causes) == (set(MISTAKES[name]), [])
    assert result.details.complete is not False


def test_an_attention_is_not_blamed_for_the_mask_that_it_is_given():
    sizes = {"vocab_size": 9, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "use_cache": False}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    target, golden = (
        transformers.MistralModel(transformers.MistralConfig(sliding_window=window, attn_implementation=kind, **sizes))
        for window, kind in ((6, "eager"), (4, "sdpa"))
    )
    (cause,) = compare_models(target, golden, torch.arange(9)[None], copy_weights=True, gradients=False).causes
    assert cause.module == "" and "window of the last 6 positions" in cause.message


def test_a_fixed_port_whose_layers_do_not_hand_the_bias_on_is_close():
    assert compare("t5", "pytorch").verdict == "close"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        hidden = x + self.first(x)
        return hidden + self.second(hidden)


class Stage(torch.nn.Module):
    """A port of the block that takes its second residual from its input."""

    def __init__(self):
        super().__init__()
        self.mixer, self.ffn = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        hidden = x + self.mixer(x)
        return x + self.ffn(hidden)


def test_a_wrong_residual_in_every_renamed_block_is_one_entry_that_names_the_tensor():
    torch.manual_seed(0)
    target = torch.nn.Sequential(OrderedDict(stages=torch.nn.Sequential(Stage(), Stage())))
    golden = torch.nn.Sequential(OrderedDict(layers=torch.nn.Sequential(Block(), Block())))
    (causes,) = by_reason(compare_models(target, golden, torch.randn(4, 8), copy_weights=True).causes)
    assert [(cause.module, cause.rule) for cause in causes] == [("stages.0", "wiring"), ("stages.1", "wiring")]
    assert "gives add the input of stages.0" in causes[0].message


def test_a_missing_padding_index_is_a_setting():
    target, golden = (torch.nn.Sequential(torch.nn.Embedding(4, 8, padding_idx=index)) for index in (None, 2))
    (cause,) = compare_models(target, golden, torch.arange(4), copy_weights=True).causes
    assert (cause.rule, cause.message) == ("setting", "padding_idx is None here and 2 in the golden run")


class FusedBlock(torch.nn.Module):
    """A BERT layer whose output projection has the size of the golden query, key and value projections."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.qkv, self.proj, self.n1 = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16), torch.nn.LayerNorm(16, 1e-12)
        self.up, self.down, self.n2 = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16), torch.nn.LayerNorm(16, 1e-12)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        hidden = self.n1(x + self.proj((q @ k.mT * self.scale).softmax(-1) @ v))
        return self.n2(hidden + self.down(torch.nn.functional.gelu(self.up(hidden))))


def test_layers_are_paired_with_those_that_hold_their_weights_however_deep_these_lie(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=16, num_attention_heads=1, intermediate_size=64)
    config._attn_implementation = "eager"
    golden, x = transformers.models.bert.modeling_bert.BertLayer(config).eval(), torch.randn(2, 6, 16)
    result = compare_models(FusedBlock(0.25), golden, x, copy_weights=True, out=tmp_path)
    assert result, result
    pairs = result.rows()[["NPU Name", "Bench Name"]].dropna().itertuples(index=False)
    paired = {ours.split(".Linear")[0]: theirs.split(".Linear")[0] for ours, theirs in pairs if ".Linear" in ours}
    assert paired["Module.proj"] == "Module.attention.output.dense"
    assert paired["Module.up"] == "Module.intermediate.dense"
