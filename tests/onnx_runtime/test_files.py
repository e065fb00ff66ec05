"""Files in the forms that people have, healthy and with a fault."""

from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import msprobe
from benchmarks.onnx_files import forms
from tests.onnx_runtime.graphs import IDS, WIDTH, Encoder, built, change_constant, node_named, seeded, session, traced

ENCODER = seeded(Encoder)
X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))


def first_cause(*arguments, **options):
    result = msprobe.compare_models(*arguments, **options)
    assert result.verdict == "diverged", result
    return result.causes[0]


@pytest.mark.parametrize("form", ["plain", "optimised", "saved_optimised", "fused", "half", "nameless"])
def test_each_form_of_a_file_is_close_and_shows_a_wrong_weight(form, tmp_path):
    form = getattr(forms, form)
    result = msprobe.compare_models(form(traced(ENCODER, IDS), tmp_path), ENCODER, IDS)
    assert result.verdict == "close", result
    faulty = change_constant(traced(ENCODER, IDS), "/blocks/blocks.1/output/dense/MatMul", np.transpose)
    cause = first_cause(form(faulty, tmp_path), ENCODER, IDS)
    assert cause.module == "blocks.1.output.dense" or (form is forms.nameless and cause.module.startswith("MatMul_"))
    assert "transposed" in cause.message


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize("form", [forms.optimised, forms.fused])
def test_the_epsilon_of_a_norm_that_is_spelt_out_or_fused_with_its_parents_add(form, level, tmp_path):
    file = change_constant(traced(ENCODER, IDS, opset=14), "/blocks/blocks.0/output/norm/Add", lambda eps: 1e-6)
    cause = first_cause(form(file, tmp_path), ENCODER, IDS, level=level)
    assert cause.module == "blocks.0.output.norm" and "is 1e-06 here and 1e-05" in cause.message


def test_a_file_is_compared_on_either_side_and_with_another_file():
    file = traced(ENCODER, IDS)
    faulty = change_constant(traced(ENCODER, IDS), "/blocks/blocks.1/Mul", lambda scale: 0.3)
    assert msprobe.compare_models(ENCODER, file, IDS).verdict == "close"
    assert first_cause(ENCODER, faulty, IDS).module == "blocks.1"
    result = msprobe.compare_models(faulty, file, IDS)
    assert [(cause.module, cause.source) for cause in result.causes] == [("blocks.1", "node /blocks/blocks.1/Mul")]
    assert result.details.complete


def test_the_optimiser_is_named_where_it_changes_a_result():
    file = traced(ENCODER, IDS, opset=17)
    approximating = session(file, **{"optimization.enable_gelu_approximation": "1"})
    for pair in ((approximating, ENCODER), (approximating, session(file, None)), (file, approximating)):
        cause = first_cause(*pair, IDS)
        assert (cause.module, cause.rule) == ("blocks.0.act", "rewritten_call")
        assert "optimiser, which runs FastGelu" in cause.message
        assert ("in the golden run" in cause.message) == (pair[1] is approximating)


def test_folded_batch_norms():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())

    model, images = seeded(lambda: nn.Sequential(stage(3), stage(16), stage(16))), torch.randn(2, 3, 8, 8)
    assert msprobe.compare_models(traced(model, images), model, images).verdict == "close"
    faulty = change_constant(traced(model, images), "/1/1.0/Conv", lambda weight: 1.01 * weight)
    assert first_cause(faulty, model, images).module == "1.0"


def test_a_module_that_runs_twice():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.fc_1, self.act = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()

        def forward(self, x):
            return self.act(self.fc_1(self.act(self.fc(self.fc(x)))))

    model = seeded(Twice)
    assert msprobe.compare_models(traced(model, X), model, X, level="L0").coverage.paired == 5
    faulty = traced(model, X)
    node_named(faulty, "/act_1/Tanh").op_type = "Softsign"
    assert first_cause(faulty, model, X).module == "act"


def test_metadata_gives_the_class_and_the_line():
    model = seeded(lambda: nn.Sequential(nn.Tanh()))
    node = helper.make_node("Softsign", ["x"], ["y"], "node_tanh")
    notes = {
        "name_scopes": "['', '0', 'tanh']",
        "class_hierarchy": "['Net', 'torch.nn.Tanh', 'aten.tanh.default']",
        "stack_trace": 'File "net.py", line 7, in forward\n  File "/lib/torch/nn/activation.py", line 9, in forward',
    }
    helper.set_metadata_props(node, {f"pkg.torch.onnx.{key}": value for key, value in notes.items()})
    cause = first_cause(built([node], {"x": X.numpy()}, ["y"], {}), model, X)
    assert (cause.module, cause.source) == ("0", "net.py:7")


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_a_body_is_one_call_that_reads_values_from_outside(kind):
    def file(activation):
        def body(inputs, outputs):
            nodes = [helper.make_node(activation, ["hidden"], ["inner"]), helper.make_node("Not", ["no"], ["go"])]
            return helper.make_graph(nodes, "body", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])

        if kind == "If":
            branches = {"then_branch": body([], ["inner"]), "else_branch": body([], ["inner"])}
            node = helper.make_node("If", ["no"], ["y"], "/1/If", **branches)
        else:
            types = {"turn": onnx.TensorProto.INT64, "goes": onnx.TensorProto.BOOL, "last": onnx.TensorProto.FLOAT}
            inputs = [
                helper.make_tensor_value_info(name, dtype, None if name == "last" else [])
                for name, dtype in types.items()
            ]
            node = helper.make_node("Loop", ["turns", "", "x"], ["y"], "/1/Loop", body=body(inputs, ["go", "inner"]))
        layer = helper.make_node("Gemm", ["x", "0.weight", "0.bias"], ["hidden"], "/0/Gemm", transB=1)
        return built([node, layer], {"x": X.numpy()}, ["y"], {**model.state_dict(), "no": False, "turns": 2})

    model = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    assert msprobe.compare_models(file("Tanh"), model, X)
    assert first_cause(file("Softsign"), model, X).module == "1"


def test_external_data_behind_the_links_of_a_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    onnx.save(traced(ENCODER, IDS), blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for number, name in enumerate(("model.onnx", "model.onnx_data")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    assert msprobe.compare_models(snapshot / "model.onnx", ENCODER, IDS).verdict == "close"
    (snapshot / "model.onnx_data").unlink()
    with pytest.raises(msprobe.MsprobeError, match=r"cannot load.*model.onnx_data"):
        msprobe.compare_models(snapshot / "model.onnx", ENCODER, IDS)


def test_files_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(traced(ENCODER, IDS).SerializeToString()[:-999])
    for name, message in (("cut.onnx", "cannot load"), ("absent.onnx", "does not exist"), ("a.pt", "No installed")):
        with pytest.raises(msprobe.MsprobeError, match=message):
            msprobe.compare_models(str(tmp_path / name), ENCODER, IDS)


def test_a_model_that_was_exported_inside_a_wrapper():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.head = Encoder(), nn.Linear(WIDTH, 2)

        def forward(self, ids):
            return self.head(self.model(ids))

    model = seeded(Classifier)
    wrapped = nn.Sequential(OrderedDict(model=model)).eval()
    faulty = change_constant(traced(wrapped, IDS), "/model/head/Add", np.zeros_like)
    for golden in (model, wrapped):
        assert msprobe.compare_models(traced(wrapped, IDS), golden, IDS)
        assert first_cause(faulty, golden, IDS).module == "model.head"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layers_weights_are_in_pytorchs_layout(kind):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = kind(WIDTH, 8, num_layers=2, bidirectional=True), nn.Linear(16, 3)

        def forward(self, x):
            return self.fc(self.rnn(x)[0])

    model, x = seeded(Tagger), X[:, None]
    result = msprobe.compare_models(traced(model, x), model, x)
    weights = result.rows().query("`Bench Name`.str.contains('parameters.weight_hh_l0')", engine="python")
    assert result.verdict == "close" and weights.error.tolist() == [0, 0]
    faulty = change_constant(traced(model, x), f"/rnn/{kind.__name__}", lambda weight: 1.05 * weight)
    assert first_cause(faulty, model, x).module == "rnn"


def test_a_batch_norm_that_trains_only_in_the_original():
    model = seeded(lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(WIDTH)))
    assert "training is False here and True" in first_cause(traced(model, X), model.train(), X).message
    with pytest.raises(msprobe.MsprobeError, match="Leave out `copy_weights`"):
        msprobe.compare_models(traced(model, X), model, X, copy_weights=True)
