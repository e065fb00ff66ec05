"""A sample of benchmarks/first_ports: five mistakes at once, in a port with its own names and fused projections."""

import pytest

from benchmarks.first_ports.cases import MISTAKES, compare, score


@pytest.mark.parametrize(("name", "framework"), [("t5", "mindspore"), ("llama", "pytorch")])
def test_one_call_names_every_mistake_and_nothing_else(name, framework):
    result = compare(name, framework, set(MISTAKES[name]))
    assert score(name, result.causes) == (set(MISTAKES[name]), [])
    assert result.details.complete is not False


def test_a_fixed_port_whose_layers_do_not_hand_the_bias_on_is_close():
    assert compare("t5", "pytorch").verdict == "close"
