"""One training step, for PyTorch and for MindTorch alike."""

import argparse
import importlib.util

if importlib.util.find_spec("msadapter"):
    import msadapter  # noqa: F401  (from here on, `import torch` is MindTorch)

import numpy as np
import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger

WIDTH = 16


class Attention(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.scale = (lambda scores: scores * 0.25) if multiply else (lambda scores: scores / 4.0)

    def forward(self, x):
        scores = self.scale(torch.matmul(self.query(x), self.key(x).transpose(-1, -2)))
        return torch.matmul(nn.functional.softmax(scores, dim=-1), self.value(x))


class Model(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.attention = Attention(multiply)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.embed(x)
        y = self.head(x + self.attention(x))
        return (y * y).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump_path")
    parser.add_argument("--level", default="mix")
    parser.add_argument("--multiply", action="store_true", help="scale the scores with * 0.25 in place of / 4.0")
    args = parser.parse_args()

    random = np.random.default_rng(0)  # the two frameworks' own generators differ

    def draw(shape):
        return torch.tensor(random.normal(0, 0.3, tuple(shape)).astype(np.float32))

    model = Model(args.multiply)
    model.load_state_dict({name: draw(weight.shape) for name, weight in model.state_dict().items()})
    with PrecisionDebugger(dump_path=args.dump_path, level=args.level, model=model):
        loss = model(draw((2, 8, WIDTH)))
        loss.backward()
    print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
