"""The main job of an installed msprobe: record each named framework with and without a fault, and compare."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import msprobe
from msprobe_core.numerics.summary import NATIVE_KINDS

BATCH = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def record_pytorch(folder, eps):
    import torch

    from msprobe.pytorch import PrecisionDebugger

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LayerNorm(8, eps))
    with PrecisionDebugger(task="tensor", dump_path=folder, level="mix", model=model):
        model(torch.from_numpy(BATCH))[0, 0].backward()


def record_mindspore(folder, eps):
    import mindspore as ms

    from msprobe.mindspore import PrecisionDebugger

    model = ms.nn.SequentialCell(ms.nn.Tanh(), ms.nn.LayerNorm((8,), epsilon=eps))
    with PrecisionDebugger(task="tensor", dump_path=folder, level="mix", model=model):
        ms.grad(lambda x: model(x)[0, 0], None, model.trainable_params())(ms.Tensor(BATCH))


def blamed(target, golden):
    command = [Path(sys.executable).with_name("msprobe"), "compare", "-tp", target, "-gp", golden, "-o", "out"]
    subprocess.run(command, check=True)
    assert Path("out/report.html").stat().st_size
    return [cause["module"] for cause in json.loads(Path("out/verdict.json").read_text())["causes"]]


if __name__ == "__main__":
    frameworks = sys.argv[1:]
    checkout = Path(__file__).resolve().parents[2]
    assert not Path(msprobe.__file__).is_relative_to(checkout), "the checkout was imported, not the installed package"
    assert NATIVE_KINDS, "the native kernel was not built"
    assert [
        name for name, package in (("pytorch", "torch"), ("mindspore", "mindspore")) if find_spec(package)
    ] == frameworks
    sample = checkout / "tests" / "data" / "peer" / "26.2.0" / "torch_tensor_mix"
    assert blamed(sample / "target", sample / "golden") == ["norm"]
    for framework in frameworks:
        record = {"pytorch": record_pytorch, "mindspore": record_mindspore}[framework]
        record(f"{framework}-golden", 1e-5)
        record(f"{framework}-target", 1e-1)
        assert blamed(f"{framework}-target", f"{frameworks[0]}-golden") == ["1"]
    print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}, backends {frameworks}: the main job runs.")
