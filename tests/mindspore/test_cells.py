import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

from msprobe import MsprobeError
from msprobe.mindspore import PrecisionDebugger, module_dump, module_dump_end
from tests.mindspore.nets import Gate, Net, apis, bits, by_name, read, sample, train


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_training_with_dropout_and_an_optimizer_keeps_its_bits(record, level):
    def run(net, results):
        optimizer = nn.Adam(net.trainable_params(), 0.1)
        for _ in range(2):
            loss, *gradients = train(net, sample(3, 4))
            optimizer(tuple(gradients))
            results += bits([loss, *gradients, *net.trainable_params()])

    plain, recorded = [], []
    run(Net().set_train(), plain)
    net = Net().set_train()
    dump = record(lambda: run(net, recorded), net, level)
    assert recorded == plain
    settings = by_name(dump)["Optimizer.Adam.step.1"].body["settings"]
    assert (settings["learning_rate"], settings["betas"], settings["eps"]) == (0.1, [0.9, 0.999], 1e-8)
    assert [call.body["region"] for call in dump.calls if call.prefix == "Jit"] == ["optimizer"] * 2 * (level == "mix")


def test_gradients_equal_those_of_the_cell_replayed_alone(record):
    net = Net()
    dump = record(lambda: train(net, sample(3, 4)), net, "L0", "tensor")
    for number in (0, 1):
        call = by_name(dump)[f"Cell.gate.Gate.forward.{number}"]
        x, other = (ms.Tensor(np.array(dump.load(leaf))) for leaf in call.tensors("input", "kwargs"))
        seed, *recorded = (np.array(dump.load(leaf)) for leaf in call.backward[0].leaves)
        replayed = ms.ops.GradOperation(get_all=True, sens_param=True)(lambda a, b: net.gate(a, other=b)["y"])
        for ours, theirs in zip(recorded, replayed(x, other, ms.Tensor(seed)), strict=True):
            np.testing.assert_allclose(ours, theirs.asnumpy(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: nn.LayerNorm((4,)), {"epsilon": 1e-7, "training": False}),
        (nn.GELU, {"approximate": "tanh"}),
        (nn.LeakyReLU, {"alpha": 0.2}),
        (lambda: nn.Softmax(1), {"axis": 1}),
        (lambda: nn.ELU(), {"alpha": 1.0}),
        (lambda: nn.MaxPool2d(2), {"stride": 1, "pad_mode": "VALID"}),
        (lambda: nn.Conv2d(2, 2, 3), {"pad_mode": "same", "stride": [1, 1], "has_bias": False}),
    ],
)
def test_settings_hold_what_defines_a_layer_and_no_bookkeeping(record, layer, expected):
    cell = layer()
    settings = record(lambda: cell(sample(1, 2, 4, 4)), cell, "L0").calls[0].body["settings"]
    assert expected.items() <= settings.items()
    assert not {"arguments_key", "is_top_cell", "requires_grad", "has_bprop", "weight_init"} & settings.keys()


def test_state_that_is_not_trained_is_a_buffer_and_a_frozen_weight_is_a_weight(record):
    class Masked(nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.mask = nn.BatchNorm2d(2), sample(4)
            self.norm.gamma.requires_grad = False

        def construct(self, x):
            return (self.norm(x) * self.mask).sum()

    net = Masked().set_train()
    calls = by_name(record(lambda: train(net, sample(3, 2, 4, 4)), net, "L0"))
    norm = calls["Cell.norm.BatchNorm2d.forward.0"].body
    assert list(norm["parameters"]) == ["gamma", "beta"]
    assert list(norm["buffers"]) == list(norm["buffers_after"]) == ["moving_mean", "moving_variance"]
    assert list(calls["Cell.Masked.forward.0"].body["buffers"]) == ["mask"]
    assert [leaf.path for leaf in calls["Cell.norm.BatchNorm2d.parameters_grad.0"].leaves] == ["beta"]


def test_a_list_of_cells_is_numbered_and_sources_are_the_programs_lines(record):
    cells = [nn.Dense(4, 4), Gate()]
    calls = by_name(record(lambda: cells[1](cells[0](sample(3, 4)), 2.0), cells))
    assert "test_cells.py:" in calls["Cell.0.Dense.forward.0"].source
    assert "nets.py:" in calls["Cell.1.fc.Dense.forward.0"].source
    assert calls["Primitive.MatMul.1.forward"].source == calls["Cell.1.fc.Dense.forward.0"].source


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_is_marked_and_has_the_same_gradients(record, reentrant):
    class Stack(nn.Cell):
        def __init__(self):
            super().__init__()
            self.block = nn.SequentialCell(nn.Dense(4, 4), nn.Tanh(), nn.Dense(4, 4))
            self.block.recompute(use_reentrant=reentrant)

        def construct(self, x):
            return self.block(x).sum()

    net, recorded = Stack(), []
    plain = train(net, sample(3, 4))
    dump = record(lambda: recorded.extend(train(net, sample(3, 4))), net, task="tensor")
    assert bits(recorded) == bits(plain)
    passes = [call for call in dump.calls if call.name.startswith("Cell.block.0.Dense.forward")]
    assert ["is_recompute" in call.body for call in passes] == [False, True]
    assert sum(len(call.backward) for call in passes) == 1
    weight = by_name(dump)["Cell.block.0.Dense.parameters_grad.0"].leaves[0]
    assert dump.load(weight).tobytes() == bits(plain)[1]


def test_debug_level_saves_variables_and_their_gradients(tmp_path):
    def function(x):
        hidden = x * 2
        PrecisionDebugger.save({"hidden": hidden, "rate": 0.5}, "state")
        return (hidden * hidden).sum()

    x = sample(3)
    with PrecisionDebugger(dump_path=tmp_path, level="debug", task="tensor"):
        ms.grad(function)(x)
    dump = read(tmp_path)
    (gradient,) = by_name(dump)["state_grad.0.debug"].leaves
    np.testing.assert_array_equal(dump.load(gradient), x.asnumpy() * 4)


def test_module_dump_records_one_cell_in_place_of_its_calls(record):
    layer = nn.Dense(4, 4)

    def run():
        module_dump(layer, "probe")
        hidden = layer(sample(3, 4))
        module_dump_end()
        mint.tanh(hidden)

    dump = record(run, level="L1")
    assert [call.name for call in dump.calls] == ["Cell.probe.Dense.forward.0", "Mint.tanh.0.forward"]


def test_the_options_and_tasks_of_the_core_apply(record):
    net = Net()
    listed = record(lambda: net(sample(3, 4)), net, list=["Cell.norm"])
    assert [call.name for call in listed.calls if not call.is_frame] == [
        *("Tensor.astype.0.forward", "Tensor.astype.1.forward", "Primitive.LayerNorm.0.forward"),
        "Cell.norm.LayerNorm.forward.0",
    ]
    overflow = record(lambda: mint.log(mint.abs(sample(4)) * 0), task="overflow_check")
    assert apis(overflow) == ["Mint.log"]
    assert np.isneginf(overflow.load(overflow.calls[0].tensors("output")[0])).all()


def test_something_that_is_no_cell_is_refused(tmp_path):
    with pytest.raises(MsprobeError, match="must be a mindspore module"):
        PrecisionDebugger(dump_path=tmp_path).start(object())
