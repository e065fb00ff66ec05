import os

import torch
from classifier import Classifier, batches
from torch.nn import functional as F


def test_training_step(msprobe_golden):
    torch.manual_seed(0)
    net = Classifier()
    net.encoder.norm1.eps = float(os.environ.get("EPS", 1e-5))  # stands for a change to the model
    ids, labels = next(batches())
    with msprobe_golden(net):
        F.cross_entropy(net(ids), labels).backward()
