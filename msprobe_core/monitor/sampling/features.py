"""Quantities derived from tensors, computed on their device. `xp` is the framework's `math` namespace.

Single numbers are divided with `xp.div`, since MindTorch's `/` fails on them.
"""

from typing import Any

# Each costs two matrix-vector products. A freshly initialised matrix, the slowest case, is then within 1%.
_POWER_ITERATIONS = 64
_TINY = 1e-30


def linear(xp: Any, weight: Any) -> dict[str, Any]:
    """The spectral norm, and the Frobenius norm over it."""
    weight = weight.reshape(weight.shape[0], -1)
    # A fixed start, so that no random generator is touched.
    vector = xp.sin(xp.cumsum(xp.ones_like(weight[:1]), 1))
    for _ in range(_POWER_ITERATIONS):
        vector = _unit_rows(_unit_rows(vector @ weight.T) @ weight)
    spectral = _length(vector @ weight.T)
    return {"sr": xp.div(_length(weight), spectral + _TINY), "kernel_norm": spectral}


def router_weight(xp: Any, weight: Any) -> dict[str, Any]:
    """The mean cosine between the rows of two different experts."""
    units, experts = _unit_rows(weight), weight.shape[0]
    pairs = (units @ units.T).sum() - (units * units).sum()
    return {"router_weight_similarity": xp.div(pairs, max(experts * (experts - 1), 1))}


def router_logits(xp: Any, logits: Any) -> dict[str, Any]:
    return {"per_token_expert_entropy": _entropy(xp, xp.softmax(logits, -1))}


def attention(xp: Any, query: Any, key: Any) -> dict[str, Any]:
    """For each row of causal softmax(QKᵀ/√d), its entropy and its largest share. The arguments are [tokens, d]."""
    scores = query @ key.T * query.shape[-1] ** -0.5
    ones = xp.ones_like(scores)
    shares = xp.softmax(xp.where(xp.tril(ones) > 0, scores, ones * float("-inf")), -1)
    return {"entropy": _entropy(xp, shares), "softmax_max": shares.amax(-1)}


def agreement(xp: Any, gradient: Any, momentum: Any) -> Any:
    """1 where all signs agree, 0 where all are opposed."""
    return ((xp.sign(gradient) * xp.sign(momentum).reshape(gradient.shape)).mean() + 1) * 0.5


def adam_steps(xp: Any, first: Any, second: Any, step: Any, betas: Any, eps: float) -> dict[str, Any]:
    """Adam's update before the learning rate, with and without its epsilon. An untouched element gives 0."""
    mean = first / (1 - betas[0] ** step)
    spread = (second / (1 - betas[1] ** step)) ** 0.5
    return {"update": mean / (spread + eps), "ratio": xp.where(spread == 0, spread, mean / spread)}


def _length(matrix: Any) -> Any:
    return (matrix * matrix).sum() ** 0.5


def _unit_rows(matrix: Any) -> Any:
    return matrix / ((matrix * matrix).sum(-1).reshape(-1, 1) ** 0.5 + _TINY)


def _entropy(xp: Any, shares: Any) -> Any:
    return -(shares * xp.log(shares + _TINY)).sum(-1)
