"""Record a transformer in PyTorch and its MindSpore port, and let msprobe name the porting mistake."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")  # keeps MindSpore's notices off the screen

import mindspore as ms
import numpy as np
import original
import port
import torch

import msprobe.mindspore
import msprobe.pytorch

SIZE = {"vocabulary": 100, "width": 32, "heads": 4, "layers": 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("output/demo"), help="where to write")
    out = parser.parse_args().out

    tokens = np.random.default_rng(0).integers(SIZE["vocabulary"], size=(2, 17))
    ids, targets = tokens[:, :-1].copy(), tokens[:, 1:].copy()
    torch.manual_seed(0)
    model, ported = original.Transformer(**SIZE), port.Transformer(**SIZE).set_train()
    for source, parameter in zip(model.parameters(), ported.get_parameters(), strict=True):
        parameter.set_data(ms.Tensor(source.detach().numpy()))

    with msprobe.pytorch.PrecisionDebugger(dump_path=out / "pytorch", level="mix", model=model):
        loss = model(torch.from_numpy(ids), torch.from_numpy(targets))
        loss.backward()

    loss_and_gradients = ms.value_and_grad(ported, None, ported.trainable_params())
    with msprobe.mindspore.PrecisionDebugger(dump_path=out / "mindspore", level="mix", model=ported):
        ported_loss, _ = loss_and_gradients(ms.Tensor(ids), ms.Tensor(targets, ms.int32))

    command = ["msprobe", "compare", "-tp", out / "mindspore", "-gp", out / "pytorch", "-o", out / "result"]
    print(f"The loss is {loss.item():.6f} in PyTorch and {ported_loss.item():.6f} in the MindSpore port.\n")
    print("$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    sys.exit(main())
