"""Run a model that is built from the library `blocks`."""

from collections import OrderedDict

import blocks
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(OrderedDict(norm=torch.nn.LayerNorm(16), mlp=blocks.FeedForward(16)))
with torch.no_grad():
    model(torch.randn(4, 16))
