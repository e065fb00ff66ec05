"""A part of `python -m benchmarks.flax_ports`."""

import pytest

from benchmarks.flax_ports.cases import CASES
from benchmarks.flax_ports.runs import Bench, outcome


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("ports"))


@pytest.mark.parametrize("name", ["nnx", "convnet", "convnet_same_padding", "plain", "plain_rate", "plain_sigmoid"])
def test_a_port_is_clear_and_its_fault_is_named(bench, name):
    result = bench.compare(CASES[name])
    assert outcome(CASES[name], result) in ("clear", "named first"), result
