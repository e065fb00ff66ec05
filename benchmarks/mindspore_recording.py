"""What recording adds to a MindSpore training step, as a ratio to the plain step in the same process.

The decoders are those of decoder.py, written with MindSpore's layers. The variants take turns, and each figure is the
median of the rounds.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")

import mindspore as ms
import numpy as np
from decoder import SIZES, VOCABULARY
from mindspore import nn, ops

from msprobe.mindspore import PrecisionDebugger

VARIANTS = {
    "step not selected": {"level": "mix", "step": [10**6]},
    "statistics, L0": {"level": "L0"},
    "statistics, L1": {"level": "L1"},
    "statistics, mix": {"level": "mix"},
    "tensor, mix": {"level": "mix", "task": "tensor"},
}


class Block(nn.Cell):
    def __init__(self, width, heads=8):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm((width,)), nn.LayerNorm((width,))
        self.qkv, self.out = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.mlp = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(), nn.Dense(4 * width, width))

    def construct(self, x, mask):
        batch, tokens, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, 2)
        q, k, v = (part.reshape(batch, tokens, self.heads, -1).swapaxes(1, 2) for part in parts)
        scores = ops.masked_fill(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5, mask, -1e9)
        x = x + self.out((ops.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Cell):
    def __init__(self, width, layers, tokens):
        super().__init__()
        self.embedding, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(tokens, width)
        self.blocks = nn.CellList([Block(width) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm((width,)), nn.Dense(width, VOCABULARY)

    def construct(self, ids):
        positions = ops.arange(ids.shape[1])
        x = self.embedding(ids) + self.position(positions)
        mask = positions[None, :] > positions[:, None]
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(self.norm(x))
        return ops.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), ids[:, 1:].reshape(-1))


def timed(step, repeats):
    """The wall time and the CPU time of all threads, in milliseconds a step."""
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - wall) / repeats * 1e3, (time.process_time() - cpu) / repeats * 1e3


def measure(size, rounds, folder):
    ms.set_seed(0)
    model = Decoder(**SIZES[size]).set_train()
    ids = ms.Tensor(np.random.default_rng(0).integers(VOCABULARY, size=(2, SIZES[size]["tokens"])), ms.int32)
    differentiate = ms.value_and_grad(model, None, model.trainable_params())

    def plain():
        differentiate(ids)[1][0].asnumpy()  # the embedding's gradient is the last to be computed

    def recorded(debugger):
        with debugger:
            plain()

    repeats = 3 if size == "small" else 1
    times = {name: [] for name in ("plain", *VARIANTS)}
    plain()
    for _ in range(rounds):
        times["plain"].append(timed(plain, repeats))
        for name, options in VARIANTS.items():
            debugger = PrecisionDebugger(dump_path=folder, model=model, **options)
            recorded(debugger)  # the first step builds the wrappers and formats the stacks
            times[name].append(timed(lambda debugger=debugger: recorded(debugger), repeats))
            debugger.set_init_step(10**6)  # so that the debugger that selects no step has nothing to complain of
            debugger.start()
            debugger.close()
            shutil.rmtree(folder)
    return {name: [statistics.median(column) for column in zip(*rows)] for name, rows in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--queued", action="store_true", help="queue the ops, as MindSpore does by default")
    args = parser.parse_args()
    if not args.queued:
        ms.runtime.launch_blocking()  # on few cores the queues' threads spin, and slow the plain step most of all
    print("| Decoder | Recording | Wall, ms | CPU, ms | Wall ratio | CPU ratio |\n|---|---|--:|--:|--:|--:|")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            results = measure(size, args.rounds, Path(scratch) / "dump")
        plain_wall, plain_cpu = results["plain"]
        for name, (wall, cpu) in results.items():
            print(f"| {size} | {name} | {wall:.0f} | {cpu:.0f} | {wall / plain_wall:.2f} | {cpu / plain_cpu:.2f} |")


if __name__ == "__main__":
    main()
