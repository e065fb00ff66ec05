"""Record a classifier twice. The second run's weights are off in their last bit, which decides a near tie."""

import numpy as np
import tinynet
from msprobe_tinynet.hooks import PrecisionDebugger


class Classifier(tinynet.Module):
    def __init__(self, weight):
        self.weight = tinynet.Parameter(np.array(weight, np.float32))

    def forward(self, x):
        return x @ self.weight


for run, weight in (("golden", [[1, 1], [2, -2]]), ("target", [[1, 1 + 2**-23], [2, -2]])):
    model = Classifier(weight)
    with PrecisionDebugger(dump_path=run, task="tensor", level="mix", model=model):
        scores = model(tinynet.Tensor(np.eye(2, dtype=np.float32)))
        tinynet.gradients(scores.sum(), [model.weight])
