import mindspore as ms
import numpy as np
import torch
from mindspore import nn

from msprobe import compare, mindspore, pytorch

BATCHES = np.random.default_rng(0).standard_normal((8, 16, 4), np.float32)
WEIGHT = np.random.default_rng(1).standard_normal((3, 4), np.float32)


def trace_port(folder, doubles_at=None):
    net = nn.SequentialCell(nn.Dense(4, 3, ms.Tensor(WEIGHT), has_bias=False), nn.LayerNorm([3], epsilon=1e-5))
    optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9)
    gradients_of = ms.value_and_grad(lambda x: (net(x) * x[:, :3]).mean(), None, optimizer.parameters)
    debugger = mindspore.PrecisionDebugger(task="trace", dump_path=folder, model=net)
    for step, batch in enumerate(BATCHES):
        with debugger:
            first, *others = gradients_of(ms.Tensor(batch))[1]
            optimizer((first * 2 if step == doubles_at else first, *others))
    debugger.close()
    return folder


def test_a_port_is_held_to_the_trace_of_its_original(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.LayerNorm(3))
    net[0].weight.data = torch.tensor(WEIGHT)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9)
    debugger = pytorch.PrecisionDebugger(task="trace", dump_path=tmp_path / "golden", model=net)
    for batch in torch.tensor(BATCHES):
        with debugger:
            optimizer.zero_grad()
            (net(batch) * batch[:, :3]).mean().backward()
            optimizer.step()
    debugger.close()
    healthy = compare(trace_port(tmp_path / "healthy"), tmp_path / "golden", tmp_path / "out")
    assert (healthy.verdict, healthy.details.notes) == ("close", [])
    assert 'class="target" d="M' in (tmp_path / "out" / "report.html").read_text()  # it has the port's loss
    (cause,) = compare(trace_port(tmp_path / "faulty", 5), tmp_path / "golden").causes
    assert (cause.step, cause.rule, cause.module) == (5, "received_gradient", "0")
