"""A router's tie excuses the tokens that it sends elsewhere, and no others."""

import numpy as np
import pytest

from msprobe import compare
from tests.compare.built_runs import dump_of, normal

TOKENS, EXPERTS = normal(64, 32), normal(2, 32, 32, seed=1) / 6


def program(builder, dtype=np.float32, tied_token=None, noise=0.0):
    tokens = (1.5 * TOKENS).astype(dtype)
    choices = (TOKENS[:, :1] > 0).astype(np.int64)
    if tied_token is not None:
        choices[tied_token] ^= 1
    routed = np.einsum("tij,tj->ti", EXPERTS[choices[:, 0]], tokens.astype(np.float32))
    routed = (routed * (1 + noise * normal(64, 32, seed=2))).astype(dtype)
    builder.add_call("first", "First", TOKENS.astype(dtype), tokens)
    builder.add_call("router", "Router", tokens, choices)
    builder.add_call("experts", "Experts", [tokens, choices], routed)
    builder.add_call("", "Net", TOKENS.astype(dtype), 20 * tokens + routed)


@pytest.mark.parametrize(("noise", "verdict"), [(0.0, "close"), (0.05, "inconclusive")])
def test_a_fault_in_the_experts_does_not_hide_behind_a_tie(tmp_path, noise, verdict):
    target = dump_of(tmp_path / "target", program, dtype=np.float16, tied_token=3, noise=noise)
    result = compare(target.folder, dump_of(tmp_path / "golden", program).folder)
    assert result.verdict == verdict, result
    assert ("a typical row of" in str(result)) == bool(noise)
