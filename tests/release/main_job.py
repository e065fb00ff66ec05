"""The main job of an installed msprobe, with each named framework, and a use of each library that the core requires."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.numpy

import msprobe
from msprobe_core.numerics.summary import NATIVE_KINDS

CHECKOUT = Path(__file__).resolve().parents[2]
BATCH = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
RIGHT, WRONG = 1e-5, 1e-1


def build(framework, eps):
    if framework == "pytorch":
        from torch import nn

        return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps))
    from mindspore import nn

    return nn.SequentialCell(nn.Dense(8, 8), nn.LayerNorm((8,), epsilon=eps))


def record_pytorch(folder, model):
    import torch

    from msprobe.pytorch import PrecisionDebugger

    with PrecisionDebugger(task="tensor", dump_path=folder, level="mix", model=model):
        model(torch.from_numpy(BATCH))[0, 0].backward()


def record_mindspore(folder, model):
    import mindspore as ms

    from msprobe.mindspore import PrecisionDebugger

    with PrecisionDebugger(task="tensor", dump_path=folder, level="mix", model=model):
        ms.grad(lambda x: model(x)[0, 0], None, model.trainable_params())(ms.Tensor(BATCH))


def command(*words):
    subprocess.run([Path(sys.executable).with_name("msprobe"), *words], check=True)


def blamed(target, golden, *options):
    command("compare", "-tp", target, "-gp", golden, "-o", "out", *options)
    assert Path("out/report.html").stat().st_size
    return [cause["module"] for cause in json.loads(Path("out/verdict.json").read_text())["causes"]]


def try_the_core():
    sample = CHECKOUT / "tests" / "data" / "peer" / "26.2.0" / "torch_tensor_mix"
    runs = sample / "target", sample / "golden"
    assert blamed(*runs, "--xlsx", "--write_mapping", "pairs.yaml") == blamed(*runs, "-dm", "pairs.yaml") == ["norm"]
    assert "error" in set(msprobe.compare(*runs).rows().Result)

    safetensors.numpy.save_file({"weight": BATCH}, "weights.safetensors")
    command("config_check", "-c", "weights.safetensors", "weights.safetensors", "--check")

    Path("signs/step0").mkdir(parents=True)
    np.save("signs/step0/weight.npy", BATCH > 0)
    msprobe.GradComparator.compare("signs", "signs", "similar")
    assert Path("similar/similarities_picture/weight_similarities.png").stat().st_size


def try_frameworks(frameworks):
    """Each framework's model, right and wrong, against that of the first."""
    record = {"pytorch": record_pytorch, "mindspore": record_mindspore}
    golden = build(frameworks[0], RIGHT)
    record[frameworks[0]]("golden", golden)
    for framework in frameworks:
        right, wrong = build(framework, RIGHT), build(framework, WRONG)
        assert msprobe.compare_models(right, golden, BATCH, copy_weights=True).verdict in ("identical", "close")
        result = msprobe.compare_models(wrong, golden, BATCH, copy_weights=True)
        assert [(cause.module, cause.confirmed) for cause in result.causes] == [("1", True)]
        assert result.layers().module[0] == "1"
        record[framework](framework, wrong)
        assert blamed(framework, "golden") == ["1"]


def try_onnx():
    from onnx import TensorProto, helper, numpy_helper, save

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, BATCH.shape) for name in "xy")
    for name, eps in (("right", RIGHT), ("wrong", WRONG)):
        norm = helper.make_node("LayerNormalization", ["x", "norm.weight"], ["y"], epsilon=eps)
        graph = helper.make_graph([norm], name, [x], [y], [numpy_helper.from_array(BATCH[0], "norm.weight")])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        save(model, f"{name}.onnx", save_as_external_data=True, size_threshold=0)
    assert msprobe.compare_models("right.onnx", "right.onnx", BATCH).verdict == "identical"
    assert [cause.module for cause in msprobe.compare_models("wrong.onnx", "right.onnx", BATCH).causes] == ["norm"]


def try_flax():
    from flax import nnx

    def model(eps, seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, epsilon=eps, rngs=rngs))

    assert msprobe.compare_models(model(RIGHT, 1), model(RIGHT, 0), BATCH, copy_weights=True).verdict == "identical"
    result = msprobe.compare_models(model(WRONG, 0), model(RIGHT, 0), BATCH)
    assert [cause.module for cause in result.causes] == ["layers.1"]


if __name__ == "__main__":
    frameworks = [name for name in sys.argv[1:] if name not in ("onnxruntime", "jax")]
    assert Path(msprobe.__file__).is_relative_to(sys.prefix), "the checkout was imported, not the installed package"
    assert NATIVE_KINDS, "the native kernel was not built"
    assert [
        name for name, package in (("pytorch", "torch"), ("mindspore", "mindspore")) if find_spec(package)
    ] == frameworks
    try_the_core()
    if frameworks:
        try_frameworks(frameworks)
    if "onnxruntime" in sys.argv:
        try_onnx()
    if "jax" in sys.argv:
        try_flax()
    print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}, backends {sys.argv[1:]}: the main job runs.")
