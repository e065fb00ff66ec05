import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops

from msprobe import MsprobeError
from msprobe.mindspore import MsprobeInitStep, MsprobeStep, PrecisionDebugger, save, save_grad, seed_all, step
from msprobe_core.dump.locations import find_dumps
from tests.mindspore.nets import bits, by_name, read, sample


def batches():
    columns = {"x": sample(4, 4).asnumpy(), "y": sample(4, 1, seed=1).asnumpy()}
    return ms.dataset.NumpySlicesDataset(columns, shuffle=False).batch(2)


def fit(callbacks, **options):
    ms.set_seed(0)
    net = nn.SequentialCell(nn.Dense(4, 4), nn.Tanh(), nn.Dense(4, 1))
    model = ms.train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.1))
    model.train(2, batches(), callbacks=callbacks, **options)
    return bits(net.trainable_params())


def test_the_callback_records_the_steps_of_model_train_under_the_networks_own_names(tmp_path):
    debugger = PrecisionDebugger(dump_path=tmp_path, level="mix", step=[1, 3])
    assert fit([MsprobeStep(debugger)]) == fit([])
    assert [place.step for place in find_dumps(tmp_path)] == [1, 3]
    expected = {"Cell.0.Dense.forward.0", "Cell.2.Dense.backward.0", "Cell.0.Dense.parameters_grad.0"}
    assert {*expected, "Optimizer.SGD.step.0"} <= by_name(read(tmp_path, 1)).keys()


def test_a_resumed_run_goes_on_counting(tmp_path):
    debugger = PrecisionDebugger(dump_path=tmp_path, level="L0")
    fit([MsprobeInitStep(), MsprobeStep(debugger)], initial_epoch=1)
    assert [place.step for place in find_dumps(tmp_path)] == [2, 3]


def test_the_callback_needs_a_debugger():
    with pytest.raises(MsprobeError, match="takes a PrecisionDebugger"):
        MsprobeStep("config.json")


def test_a_dataset_can_drive_the_steps(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dump_path": str(tmp_path / "dump"), "enable_dataloader": True}))
    data, debugger = batches(), PrecisionDebugger(config)
    for x, _ in data:
        ops.tanh(x)
    debugger.close()
    assert [list(by_name(read(tmp_path / "dump", index))) for index in (0, 1)] == [["Functional.tanh.0.forward"]] * 2


def test_seed_all_repeats_draws_and_removes_dropout_until_its_next_call():
    def draws():
        seed_all(7)
        return bits([ops.rand(3), nn.Dense(2, 2).weight, nn.Dropout(p=0.5).set_train()(sample(16))])

    x = sample(64)
    assert draws() == draws()
    seed_all(rm_dropout=True)
    layer = nn.Dropout(p=0.5).set_train()
    outputs = [layer(x), ops.dropout(x), mint.nn.functional.dropout(x), ops.Dropout(0.5)(x)[0], ms.jit(layer)(x)]
    seed_all()
    assert bits(outputs) == bits([x]) * 5
    assert bits([ops.dropout(x)]) != bits([x])


def test_save_writes_tensors_and_gradients_by_step(tmp_path):
    x = sample(3)
    save(str(tmp_path), "state", {"x": [x]})
    step()
    ms.grad(lambda x: (save_grad(str(tmp_path), "x", x) * 2).sum())(x)
    (saved,), (gradient,) = (list(tmp_path.glob(f"step*/rank0/{name}_*.npy")) for name in ("state.x.0", "x_grad"))
    np.testing.assert_array_equal(np.load(saved), x.asnumpy())
    np.testing.assert_array_equal(np.load(gradient), [2, 2, 2])
    assert saved.parent != gradient.parent


def test_msprobe_run_records_an_unchanged_script(cli, tmp_path):
    (tmp_path / "train.py").write_text(
        "from tests.mindspore.test_training import *\nfit([])\nms.jit(nn.Dense(4, 1))(sample(2, 4))"
    )
    cli("run", "-o", "dump", "--step", "0,2", "train.py")
    assert [place.step for place in find_dumps(tmp_path / "dump")] == [0, 2]
    for index in (0, 1):
        names = by_name(read(tmp_path / "dump", index)).keys()
        assert {"Cell.0.Dense.forward.0", "Primitive.MatMul.0.backward", "Optimizer.SGD.step.0"} <= names


def test_msprobe_run_records_a_script_without_cells_and_lets_it_compile(cli, tmp_path):
    script = """
import mindspore as ms
from mindspore.ops import relu

@ms.jit
def compiled(x):
    return relu(x).abs()

compiled(relu(ms.Tensor([1.0]) + 1))
"""
    (tmp_path / "compute.py").write_text(script)
    cli("run", "-o", "dump", "compute.py")
    assert [call.op for call in read(tmp_path / "dump").calls] == ["__add__", "ReLU", "compiled"]


def test_dropout_that_is_switched_off_tells_its_rate(tmp_path):
    class Dropping(nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer, self.idle, self.primitive = nn.Dropout(p=0.25).set_train(), nn.Dropout(p=0.3), ops.Dropout(0.5)
            self.jitted = ms.jit(nn.Dropout(p=0.1).set_train())

        def construct(self, x):
            return self.jitted(self.primitive(ops.dropout(self.idle(self.layer(x)), 0.125))[0])

    seed_all(rm_dropout=True)
    try:
        net = Dropping()
        with PrecisionDebugger(dump_path=tmp_path, level="mix", model=net):
            net(sample(8))
    finally:
        seed_all()
    calls = read(tmp_path).calls
    rates = {call.module: call.form.removed_dropout for call in calls if call.form.removed_dropout}
    assert rates == {"layer": (0.25,), "": (0.125, 0.5, None)}
