"""The weights and the batch of a small residual perceptron, for either framework."""

import numpy as np

WIDTH, HIDDEN, BLOCKS, BATCH = 16, 24, 2, 6

_random = np.random.default_rng(0)
_SHAPES = {"norm": (WIDTH,), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
WEIGHTS = {
    f"{block}.{layer}.{kind}": (_random.normal(size=size) / 4 + (len(shape) == 1 and kind == "weight")).astype("f")
    for block in range(BLOCKS)
    for layer, shape in _SHAPES.items()
    for kind, size in (("weight", shape), ("bias", shape[:1]))
    if (layer, kind) != ("down", "bias")
}
INPUTS, TARGETS = _random.normal(size=(2, BATCH, WIDTH)).astype("f")
