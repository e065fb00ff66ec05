import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

from msprobe_core.monitor.alerts.analysis import analyse
from tests.monitor.runs import ALERTING, ALL_OPS, EVERYTHING, table


@pytest.fixture
def trainer_class():
    from msprobe.mindspore import TrainerMon

    return TrainerMon


def network():
    rng = np.random.default_rng(0)
    net = nn.SequentialCell(nn.Dense(6, 8), nn.Tanh(), nn.Dense(8, 3))
    for parameter in net.trainable_params():
        parameter.set_data(ms.Tensor(rng.normal(size=parameter.shape) / 3, ms.float32))
    return net


def batch(seed):
    return ms.Tensor(np.random.default_rng(seed).normal(size=(16, 6)), ms.float32)


def train(net, optimizer, steps, micro_batches=1):
    differentiate = ms.value_and_grad(lambda x: ((net(x) - 1) ** 2).sum(), None, optimizer.parameters)
    for step in range(steps):
        parts = [differentiate(batch(10 * step + micro))[1] for micro in range(micro_batches)]
        gradients = tuple(sum(each[1:], each[0]) for each in zip(*parts))
        optimizer(gradients)
    return [gradient.asnumpy() for gradient in gradients]


def norm(row):
    return pytest.approx(float(row["norm"]), rel=1e-5)


def test_values_and_bit_identical_training(watch, out, caplog):
    net, twin = network(), network()
    optimizer, twin_optimizer = (nn.Adam(each.trainable_params(), 0.01) for each in (net, twin))
    hooks = {hook: ["2"] for hook in ("linear_hook", "moe_router_weight_hook", "moe_router_logit_hook")}
    extras = {"mg_direction": True, "ur_distribution": True, "recording_l2_features": True, "l2_targets": hooks}
    monitor = watch(EVERYTHING | extras | {"ops": ALL_OPS}, net, optimizer, 2)
    gradients = train(net, optimizer, 2, micro_batches=2)
    monitor.close()
    train(twin, twin_optimizer, 1, micro_batches=2)
    moment, weight = twin_optimizer.moment1[2].asnumpy().copy(), twin[2].weight.asnumpy().copy()
    output = twin(batch(11)).asnumpy()
    twin_optimizer(tuple(map(ms.Tensor, gradients)))

    for ours, theirs in zip(net.trainable_params(), twin.trainable_params()):
        assert np.array_equal(ours.asnumpy(), theirs.asnumpy())
    for kind, key, array in [
        ("actv", ("2.output", 1, 1), output),
        ("actv_grad", ("2.output", 1, 1), 2 * (output - 1)),
        ("actv_grad", ("2.input", 1, 1), 2 * (output - 1) @ weight),
        ("grad_unreduced", ("2.weight", 1), gradients[2]),
        ("grad_reduced", ("2.weight", 1), gradients[2]),
        ("exp_avg", ("2.weight", 1), moment),
        ("param_origin", ("2.weight", 1), weight),
        ("other", ("2.weight", 1), np.mean(np.sign(moment) == np.sign(gradients[2]))),
        ("update", ("2.weight", 1), np.sign(moment)),
    ]:
        assert np.linalg.norm(array) == norm(table(out, kind)[key]), kind
    spectral = float(table(out, "linear_hook")["2.linear", 1]["kernel_norm"])
    assert spectral == pytest.approx(np.linalg.norm(weight, 2), rel=1e-4)
    assert len(table(out, "moe_router_logit_hook")) == 4
    assert analyse(out).anomalies == [] and caplog.messages == []


def test_an_optimizer_that_leaves_the_weights_unchanged_is_caught(watch, out):
    net = network()
    optimizer, before = mint.optim.SGD(net.trainable_params(), lr=0.01), net[2].bias.asnumpy().copy()
    watch(ALERTING, net, optimizer)
    train(net, optimizer, 2)
    if not np.array_equal(before, net[2].bias.asnumpy()):
        pytest.skip("this MindSpore's mint.optim.SGD works on CPU")
    found = [(anomaly.step, anomaly.name, anomaly.kind) for anomaly in analyse(out).anomalies]
    assert found == [(0, name, "no_update") for name in ("2.bias", "2.weight", "0.bias", "0.weight")]


def test_grad_probe_watches_the_optimizer(tmp_path):
    from msprobe.mindspore import PrecisionDebugger

    (tmp_path / "probe.json").write_text(json.dumps({"task": "grad_probe", "dump_path": str(tmp_path)}))
    net, debugger = network(), PrecisionDebugger(tmp_path / "probe.json")
    optimizer = nn.SGD(net.trainable_params(), 0.01)
    debugger.monitor(optimizer)
    gradients = train(net, optimizer, 2)
    debugger.close()
    assert np.array_equal(np.load(tmp_path / "rank0/step1/2.weight.npy"), gradients[2] > 0)
