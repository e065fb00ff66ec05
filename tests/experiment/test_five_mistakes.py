"""A sample of benchmarks/first_ports: five mistakes at once, in a port with its own names and fused projections."""

import pytest
import torch
import transformers

from benchmarks.first_ports.cases import MISTAKES, compare, score
from msprobe import compare_models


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
