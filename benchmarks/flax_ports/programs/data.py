"""The sizes and the batches that all programs share."""

import numpy as np

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH, CLASSES = 50, 16, 4, 2, 8, 5
_draw = np.random.default_rng(0)
TOKENS = _draw.integers(VOCABULARY, size=(3, 3, LENGTH + 1))
IMAGES = _draw.standard_normal((3, 4, 3, 8, 8), np.float32)
LABELS = _draw.integers(CLASSES, size=(3, 4))
