import sys
import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.mint import add, squeeze
from mindspore.ops import tanh

from msprobe.mindspore import PrecisionDebugger
from msprobe_core.numerics.summary import summarise
from msprobe_mindspore import autograd, internals
from tests.mindspore.nets import Net, apis, by_name, read, sample, train


def test_each_kind_of_call_is_recorded_once_under_the_peers_name(record):
    weight, softmax = ms.Parameter(sample(4, 4)), ops.Softmax(axis=0)

    def run():
        x = softmax(ops.relu(sample(3, 4)))
        x = mint.nn.functional.linear(mint.add(x, x), weight.T)
        x[0] = 1
        return (1 - x[1:]).mean()

    dump = record(run, level="L1")
    assert apis(dump) == [
        *("Functional.relu", "Primitive.Softmax", "Mint.add", "Tensor.T", "MintFunctional.linear"),
        *("Tensor.__setitem__", "Tensor.__getitem__", "Tensor.__rsub__", "Tensor.mean"),
    ]
    assert by_name(dump)["Primitive.Softmax.0.forward"].body["defaults"] == {"axis": 0}
    assert [leaf.label for leaf in by_name(dump)["MintFunctional.linear.0.forward"].leaves][:2] == ["input", "weight"]
    assert dump.calls[6].leaves[0].entry["origin"] == "Tensor.__setitem__.0.forward.output.0"


def test_functions_imported_before_recording_began_are_seen(record):
    x = sample(1, 4)
    assert apis(record(lambda: add(tanh(x), squeeze(x, 0)))) == ["Primitive.Tanh", "Primitive.Squeeze", "Mint.add"]


def test_questions_and_casts_that_change_nothing_are_not_recorded(record):
    x = sample(3, 4)

    def run():
        ops.shape(x), ops.Shape()(x), ops.DType()(x), x.numel(), x.asnumpy(), ops.is_tensor(x), ops.cast(x, ms.float32)
        x.astype(ms.float16)

    assert apis(record(run)) == ["Tensor.astype"]


def test_dataflow_through_built_in_layers_is_unbroken(record):
    layers = [
        *(nn.Conv2d(2, 2, 3, has_bias=True), nn.BatchNorm2d(2), nn.LeakyReLU(), nn.AvgPool2d(2), nn.GroupNorm(1, 2)),
        *(nn.Flatten(2), nn.Dense(9, 4), nn.GELU(), mint.nn.Linear(4, 4), nn.SiLU()),
        nn.TransformerEncoderLayer(4, 2, 4),
    ]
    net = nn.SequentialCell(layers).set_train()
    dump = record(lambda: net(sample(2, 2, 4, 4)), net)
    calls = [call for call in dump.calls if call.kind == "api"]
    assert len(calls) > 30
    assert all(call.tensors("output") for call in calls)
    inputs = [leaf for call in calls for leaf in call.tensors("input", "kwargs")]
    weights = {summarise(weight.asnumpy()).fingerprint for weight in net.get_parameters()}
    assert [leaf.row for leaf in inputs if leaf.entry["origin"] == leaf.row and leaf.fingerprint not in weights] == []


@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16])
def test_views_and_bfloat16_are_read_in_logical_order(record, dtype):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    x = ms.Tensor(array).astype(dtype)
    dump = record(lambda: (x.T, x[1:, ::2], x[2].broadcast_to((3, 6))), task="tensor")
    outputs = [dump.calls[index].tensors("output")[0] for index in (0, 1, 3)]
    for leaf, expected in zip(outputs, (array.T, array[1:, ::2], np.tile(array[2], (3, 1)))):
        assert leaf.entry["dtype"] == str(dtype)
        assert leaf.fingerprint == summarise(expected).fingerprint
        np.testing.assert_array_equal(dump.load(leaf), expected)


def test_a_write_through_numpy_is_seen(record):
    x = ms.Tensor(np.ones(4, np.float32))

    def run():
        ops.sin(x).asnumpy()
        x.asnumpy()[:] = 5
        ops.sin(x)

    assert [call.leaves[0].entry["Max"] for call in record(run).calls] == [1, 5]


def test_a_gradient_passes_an_in_place_write(record):
    def function(x):
        y = x * 1
        y[0] = x[1] * 3
        return y.sum()

    found = []
    dump = record(lambda: found.append(ms.grad(function)(sample(2, 2))), task="tensor")
    np.testing.assert_array_equal(found[0].asnumpy(), [[0, 0], [4, 4]])
    (incoming,) = by_name(dump)["Tensor.__mul__.0.backward"].tensors("input")
    np.testing.assert_array_equal(dump.load(incoming), [[0, 0], [1, 1]])


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_queued_ops_have_run_when_a_tensor_and_its_node_are_read(record, level):
    class Overwrite(nn.Cell):
        def construct(self, x):
            y = x * 1
            y.copy_(x * 3)
            return y

    cell, x = Overwrite(), ms.Tensor(np.ones((300, 300), np.float32))
    dump = record(lambda: ms.grad(lambda x: cell(x * 1).sum())(x), cell, level)
    call = by_name(dump)["Cell.Overwrite.forward.0"]
    assert [one.tensors("output")[0].entry["Min"] for one in (call, *call.backward)] == [3, 3]


def test_ops_are_queued_again_after_recording(record):
    def is_inline():
        was_inline = internals.executor.disable_frontend_and_bprop_pipeline()
        if not was_inline:
            internals.executor.enable_frontend_and_bprop_pipeline()
        return was_inline

    during = []
    record(lambda: during.append(is_inline()))
    assert (during, is_inline()) == ([True], False)


def test_a_custom_api_is_one_call(tmp_path):
    library = types.ModuleType("library")
    library.swish = lambda x, beta=1.0: x * ops.sigmoid(x * beta)
    debugger = PrecisionDebugger(dump_path=tmp_path, level="L1")
    debugger.register_custom_api(library, "swish")
    with debugger:
        ms.grad(library.swish)(sample(3))
    assert [call.name for call in read(tmp_path).calls] == ["library.swish.0.forward", "library.swish.0.backward"]


def test_every_function_is_put_back(record):
    modules = [module for name, module in sys.modules.items() if name.startswith(("mindspore.ops", "mindspore.mint"))]
    owners = [*modules, ops.Primitive, ops.MatMul, ms.Tensor]

    def functions():
        return [{name: id(value) for name, value in vars(owner).items() if callable(value)} for owner in owners]

    before, during = functions(), []
    record(lambda: during.extend(functions()))
    assert during != before
    assert functions() == before


def test_without_gradient_hooks_the_forward_pass_is_recorded_and_the_remedy_named(record, monkeypatch, caplog):
    monkeypatch.setattr(autograd, "_NODE_METHODS", ("a_method_of_a_later_release",))
    net = Net()
    dump = record(lambda: train(net, sample(3, 4)), net)
    assert 'pip install "mindspore>=2.10"' in caplog.text
    assert "Cell.gate.Gate.forward.1" in by_name(dump)
    assert not any(call.is_backward for call in dump.calls)


def test_numpy_2_gets_the_remedy(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(np, "__version__", "2.4.6")
    PrecisionDebugger(dump_path=tmp_path)
    assert 'pip install "numpy<2"' in caplog.text
