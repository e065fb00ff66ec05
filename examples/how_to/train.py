"""Train the classifier in one process, on the accelerator if there is one."""

import argparse

import torch
from classifier import Classifier, batches
from torch.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
model = Classifier().to(device, getattr(torch, args.dtype))
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for ids, labels in batches():
    optimizer.zero_grad()
    F.cross_entropy(model(ids.to(device)), labels.to(device)).backward()
    optimizer.step()
