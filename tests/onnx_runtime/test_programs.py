"""`msprobe run` on a script that uses ONNX Runtime, and the subgraph of a cause."""

import shutil

import numpy as np
import onnx
import pytest

import msprobe
from msprobe_onnx.subgraph import write_subgraph
from tests.onnx_runtime.graphs import IDS, Encoder, change_constant, seeded, session, traced

ENCODER = seeded(Encoder)
SCRIPT = """
import sys
import numpy as np
import onnxruntime as ort

options = ort.SessionOptions()
options.optimized_model_filepath = "saved.onnx"
session = ort.InferenceSession(sys.argv[1], options)
saved, ids = open("saved.onnx", "rb").read(), np.arange(14).reshape(2, 7)
print(session.run(None, input_feed={"ids": ids.tolist()})[0].tobytes().hex())
session.run_with_ort_values(["y"], {"ids": ort.OrtValue.ortvalue_from_numpy(ids)})
assert open("saved.onnx", "rb").read() == saved and "torch" not in sys.modules
"""


def file():
    return traced(ENCODER, IDS, opset=17, input_names=["ids"], output_names=["y"])


def test_a_script_is_recorded_with_the_bits_of_its_own_session(cli, tmp_path):
    (tmp_path / "infer.py").write_text(SCRIPT)
    onnx.save(change_constant(file(), "/blocks/blocks.1/key/MatMul", np.transpose), tmp_path / "target.onnx")
    onnx.save(file(), tmp_path / "golden.onnx")
    for name in ("target", "golden"):
        done = cli("run", "--task", "tensor", "-o", name, "infer.py", f"{name}.onnx")
    (own,) = session(file()).run(None, {"ids": np.arange(14).reshape(2, 7)})
    saved = [np.load(path).tobytes() for path in tmp_path.glob("golden/step0/*/*/*.npy")]
    assert done.stdout.strip() == own.tobytes().hex() and own.tobytes() in saved
    result = msprobe.compare(tmp_path / "target", tmp_path / "golden", workers=1)
    assert result.causes[0].module == "blocks.1.key" and len(result.details.parts) == 2


def rerun(path, **settings):
    """The kinds of its nodes, and how far they are from the outputs beside them."""
    part, (expected,) = onnx.load(path), np.load(path.with_name("outputs.npz")).values()
    (got,) = session(part, **settings).run(None, dict(np.load(path.with_name("inputs.npz"))))
    return [node.op_type for node in part.graph.node if node.op_type != "Constant"], np.abs(got - expected).max()


def test_the_subgraph_of_a_cause_runs_alone(tmp_path):
    faulty = change_constant(file(), "/blocks/blocks.1/key/MatMul", np.transpose)
    cause = msprobe.compare_models(faulty, ENCODER, IDS).causes[0]
    kinds, error = rerun(write_subgraph(cause, faulty, IDS, tmp_path))
    assert kinds == ["MatMul", "Add"] and error < 1e-5
    with pytest.raises(msprobe.MsprobeError, match="exists already"):
        write_subgraph(cause, faulty, IDS, tmp_path)


def test_the_subgraph_of_the_optimisers_cause_shows_it(tmp_path):
    settings = {"optimization.enable_gelu_approximation": "1"}
    approximating = session(file(), **settings)
    cause = msprobe.compare_models(approximating, ENCODER, IDS).causes[0]
    path = write_subgraph(cause, approximating, IDS, tmp_path)
    assert rerun(path, **settings)[1] < 1e-5 < 1e-4 < rerun(path)[1]


def test_a_run_whose_inputs_cannot_be_read_is_a_doubt(cli, tmp_path):
    onnx.save(file(), tmp_path / "model.onnx")
    bound = "binding = session.io_binding()\nbinding.bind_cpu_input('ids', ids)\nbinding.bind_output('y')\n"
    (tmp_path / "infer.py").write_text(f"{SCRIPT}{bound}session.run_with_iobinding(binding)")
    cli("run", "--step", "2", "-o", "dump", "infer.py", "model.onnx")
    shutil.copytree(tmp_path / "dump", tmp_path / "copy")
    result = msprobe.compare(tmp_path / "dump", tmp_path / "copy", workers=1)
    assert result.verdict == "inconclusive" and "run_with_iobinding" in str(result)
