"""A compiled region is one record, and the compiler never notices the recorder."""

import pytest
import torch
from torch import nn

from tests.pytorch.models import Lambda


@pytest.fixture
def graphs():
    """A backend that runs each graph as it is, and lists their code."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph.code)
            return graph

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Lambda(lambda self, x: 2 * x.sin()))


@pytest.mark.parametrize("compiled_first", [True, False])
def test_region_is_one_call_and_is_compiled_once(recording, graphs, compiled_first):
    x = torch.randn(3, 4, requires_grad=True)
    plain = torch.compile(block(), backend=graphs.backend, fullgraph=True)(x)
    (expected,), (code,) = torch.autograd.grad(plain.sum(), x), graphs
    torch.compiler.reset()
    graphs.clear()

    run, model = recording(task="tensor"), Lambda(lambda self, x: self.block(x).sum(), block=block())
    if compiled_first:
        model.block = torch.compile(model.block, backend=graphs.backend, fullgraph=True)
        model(x)
    with run.step(model):
        if not compiled_first:
            model.block = torch.compile(model.block, backend=graphs.backend, fullgraph=True)
        model(x).backward()
    model(x)

    assert graphs == [code]
    assert [name for name in run.calls() if "forward" in name] == [
        "Compiled.Sequential.0.forward",
        "Module.block.Sequential.forward.0",
        "Tensor.sum.0.forward",
    ]
    assert torch.equal(run.tensor("Compiled.Sequential.0.forward.output.0"), plain)
    assert torch.equal(run.tensor("Module.block.Sequential.backward.0.output.0"), expected)
    assert torch.equal(run.tensor("Module.block.0.Linear.parameters_grad.0.bias"), model.block._orig_mod[0].bias.grad)


def test_graph_break_and_exception_stay_inside_the_region(recording, graphs):
    @torch.compile(backend=graphs.backend)
    def halves(x, fails):
        x = x.sin()
        torch._dynamo.graph_break()
        if fails:
            raise KeyError
        return x.cos()

    x = torch.ones(2)
    with recording().step() as run:
        halves(x, False)
        with pytest.raises(KeyError):
            halves(x, True)
        x.exp()
    assert list(run.calls()) == ["Compiled.halves.0.forward", "Compiled.halves.1.forward", "Tensor.exp.0.forward"]


def test_export_gives_the_same_graph(recording):
    model, x = block(), torch.ones(3, 4)
    plain = torch.export.export(model, (x,)).graph_module.code
    with recording().step(model) as run:
        assert torch.export.export(model, (x,)).graph_module.code == plain
    run.dump()
