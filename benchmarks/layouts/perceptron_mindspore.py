"""Train a MindSpore port of the perceptron under `msrun`, with two workers. Every module has another name."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.layouts.perceptron_weights import BLOCKS, HIDDEN, INPUTS, TARGETS, WEIGHTS, WIDTH
from benchmarks.layouts.results import save_results


def launch(runs, store, level):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    scripts, root = Path(sys.executable).parent, Path(__file__).parents[2]
    paths = {"PATH": scripts, "PYTHONPATH": root}
    environment = {name: os.pathsep.join((str(path), os.environ.get(name, ""))) for name, path in paths.items()}
    workers = ["--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    work = [word for run in runs for word in (",".join(run.text.split()), run.folder(store, level).absolute())]
    with tempfile.TemporaryDirectory() as logs:
        script = Path(logs, "train.py")
        script.write_text(f"from {__name__} import main\nmain()\n")
        command = [scripts / "msrun", *workers, "--join=True", script, level, *work]
        done = subprocess.run(command, cwd=logs, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)


def main():
    from mindspore import communication

    communication.init()
    level, *work = sys.argv[1:]
    for options, folder in zip(work[::2], map(Path, work[1::2])):
        rank = communication.get_rank()
        save_results(folder, rank, _train(options.split(","), rank, folder, level))


def _train(options, rank, folder, level):
    import mindspore as ms
    from mindspore import nn, ops

    from msprobe.mindspore import PrecisionDebugger

    shards, add = 1 + ("tp=2" in options), ops.AllReduce()

    class Enter(nn.Cell):
        def construct(self, x):
            return x * 1

        def bprop(self, x, y, gradient):
            return (add(gradient),)

    class Leave(nn.Cell):
        def construct(self, x):
            return add(x)

        def bprop(self, x, y, gradient):
            return (gradient,)

    class Unit(nn.Cell):
        def __init__(self):
            super().__init__()
            self.ln, self.fc1 = nn.LayerNorm((WIDTH,), epsilon=1e-5), nn.Dense(WIDTH, HIDDEN // shards)
            self.fc2 = nn.Dense(HIDDEN // shards, WIDTH, has_bias=False)
            self.enter, self.leave = (Enter(), Leave()) if shards > 1 else (lambda x: x,) * 2

        def construct(self, x):
            return x + self.leave(self.fc2(ops.tanh(self.fc1(self.enter(self.ln(x))))))

    def mine(name, whole):
        axis = {"up": 0, "down": 1}.get(name.split(".")[1])
        return whole if axis is None else np.split(whole, shards, axis)[rank % shards]

    net = nn.SequentialCell(*(Unit() for _ in range(BLOCKS))).set_train()
    parameters = dict(zip(WEIGHTS, net.trainable_params(), strict=True))
    for name, parameter in parameters.items():
        parameter.set_data(ms.Tensor(np.ascontiguousarray(mine(name, WEIGHTS[name]))))
    x, y = (ms.Tensor(np.ascontiguousarray(one if shards > 1 else one[rank::2])) for one in (INPUTS, TARGETS))
    optimizer = nn.SGD(net.trainable_params(), 0.5)
    with PrecisionDebugger(dump_path=str(folder / "dump"), level=level, model=net):
        gradients = ms.grad(lambda: ((net(x) - y) ** 2).mean(), None, optimizer.parameters)()
        if shards == 1:
            gradients = tuple(add(gradient) / (1 if "sums" in options else 2) for gradient in gradients)
        optimizer(gradients)
    places = {name: np.arange(whole.size).reshape(whole.shape) for name, whole in WEIGHTS.items()}
    return {
        name: (mine(name, places[name]), one.asnumpy() - mine(name, WEIGHTS[name])) for name, one in parameters.items()
    }
