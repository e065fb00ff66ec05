"""mindone is written for NPUs, and calls a few functions that have no CPU kernel."""

from mindspore import mint, ops


def _rms_norm(x, gamma, epsilon=1e-6):
    scale = ops.rsqrt(x.square().mean(-1, True) + epsilon)
    return x * scale * gamma, scale


def use_classic_ops():
    """Put classic ops of the same meaning in the place of each. The ports' own code stays as published."""
    mint.arange = ops.arange
    mint.addmm = ops.addmm
    mint.nn.functional.pad = ops.pad
    ops.rms_norm = _rms_norm
