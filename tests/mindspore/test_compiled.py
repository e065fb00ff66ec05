import inspect
import linecache
import sys

import mindspore as ms
import pytest
from mindspore import mint, nn, ops

from msprobe.mindspore import PrecisionDebugger
from tests.mindspore.nets import apis, bits, by_name, read, sample, train

MODES = ["ast", "trace", *["bytecode"] * (sys.version_info < (3, 12))]


@pytest.fixture(autouse=True)
def source_for_every_frame(monkeypatch):
    """MindSpore's tracing fails on a frame without source, and pytest's own workers have some."""
    for frame in inspect.stack():
        if frame.code_context is None:
            monkeypatch.setitem(linecache.cache, frame.filename, (0, None, ["\n"] * 5000, frame.filename))


def build(mode):
    @ms.jit(capture_mode=mode)
    def activation(x):
        return ops.tanh(x) * 2 + mint.sin(x).reshape(x.shape)

    class Inner(nn.Cell):
        def __init__(self):
            super().__init__()
            self.fc = nn.Dense(4, 4)

        @ms.jit(capture_mode=mode)
        def construct(self, x):
            return ops.relu(self.fc(x))

    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            ms.set_seed(0)
            self.fc, self.inner = nn.Dense(4, 4), Inner()

        def construct(self, x):
            return self.inner(activation(self.fc(x))).sum()

    return Outer()


@pytest.mark.parametrize("mode", MODES)
def test_compiled_code_is_one_record_when_it_compiles_and_afterwards(record, caplog, mode):
    plain, net = bits(train(build(mode), sample(2, 4))), build(mode)
    for _ in range(2):
        results = []
        dump = record(lambda results=results: results.extend(train(net, sample(2, 4))), net, task="tensor")
        assert bits(results) == plain
        assert apis(dump) == ["Primitive.MatMul", "Primitive.BiasAdd", "Jit.activation", "Jit.Inner", "Tensor.sum"]
        calls = by_name(dump)
        assert [len(calls[f"Jit.{name}.0.backward"].leaves) for name in ("activation", "Inner")] == [2, 2]
        assert list(calls["Cell.inner.Inner.forward.0"].body["parameters"]) == ["fc.weight", "fc.bias"]
        assert dump.load(calls["Cell.inner.Inner.parameters_grad.0"].leaves[0]).tobytes() == plain[3]
    assert "activation is compiled" in caplog.text
    assert "MS_JIT=0" in caplog.text
    assert bits(train(net, sample(2, 4))) == plain, "the graphs that were compiled during recording still run"


def test_a_compiled_step_leaves_a_record_at_level_l0(record):
    layer = nn.Dense(4, 4)

    @ms.jit
    def whole_step(x):
        return layer(x).sum()

    assert apis(record(lambda: whole_step(sample(2, 4)), layer, "L0")) == ["Jit.whole_step"]


def test_graph_mode_records_the_whole_graph_and_says_how_to_see_more(record, caplog):
    net = nn.SequentialCell(nn.Dense(4, 4), nn.Tanh())
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        dump = record(lambda: net(sample(2, 4)), net)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert [call.name for call in dump.calls] == ["Jit.SequentialCell.0.forward", "Cell.SequentialCell.forward.0"]
    assert "Use PYNATIVE_MODE" in caplog.text


def test_without_jit_the_inside_is_recorded(record, monkeypatch):
    monkeypatch.setenv("MS_JIT", "0")
    net = build("ast")
    dump = record(lambda: net(sample(2, 4)), net)
    assert "Cell.inner.fc.Dense.forward.0" in by_name(dump)
    assert "parameters" not in by_name(dump)["Cell.inner.Inner.forward.0"].body


def test_msprobe_run_leaves_tracing_working(tmp_path, cli):
    (tmp_path / "traced.py").write_text(
        "import mindspore as ms\n"
        "double = ms.jit(lambda x: x * 2, capture_mode='trace')\n"
        "print('result', double(ms.Tensor([1.5])))\n"
    )
    assert "result [3.]" in cli("run", "traced.py").stdout


def test_gradients_keep_their_places_beside_an_input_that_needs_none(tmp_path):
    @ms.jit
    def product(a, b, c):
        return a * b * c

    with PrecisionDebugger(dump_path=tmp_path):
        ms.grad(lambda x: product(ms.Tensor(5.0), x * 2, x * 3))(ms.Tensor(1.0))
    (call,) = (call for call in read(tmp_path).calls if call.name == "Jit.product.0.backward")
    assert call.gradient_of["output"] == [None, "input.1", "input.2"]
    assert [leaf.tensor.max for leaf in call.tensors("output")] == [15, 10]
