"""The job that wrote job.zip."""

import random
from pathlib import Path

import torch

from msprobe.core.config_check import ConfigChecker


def run(output, order=(3, 1, 2), folder=Path(__file__).parent):
    ConfigChecker.apply_patches("pytorch")
    torch.manual_seed(0)
    random.seed(20240101)
    random.random()
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.eye(4)), torch.nn.BatchNorm1d(4))
    checker = ConfigChecker(model, [folder / "train.sh", folder / "run.yaml"], output)
    model(torch.tensor(order))
    checker.close()
