import csv

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from msprobe import MsprobeError, compare_models
from msprobe.pytorch.compile_accuracy_checker.precision_checker import PrecisionChecker

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Dropout(), nn.Tanh()))


def corrupting(op):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is op:
                node.target = lambda *args: op(*args) * 1.01
        graph.recompile()
        return graph.forward

    return backend


def found(result):
    return [(cause.module, cause.phase, cause.evidence["stage"]) for cause in result.causes]


def test_a_corrupted_op_is_traced_to_its_module(model, tmp_path):
    target = torch.compile(model, backend=corrupting(torch.tanh))
    compiled = target.forward
    assert found(compare_models(target, model, X, out=tmp_path)) == [("1.1", "forward", "code generator")]
    assert target.forward is compiled


@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_a_corrupted_gradient_in_a_module_that_was_compiled_in_place(model):
    backward = corrupting(torch.ops.aten.tanh_backward.default)
    model[1].compile(backend=aot_autograd(fw_compiler=corrupting(None), bw_compiler=backward))
    assert found(compare_models(model, model, X)) == [("1.1", "backward", "code generator")]


def test_the_stage_is_the_first_at_which_the_module_departs():
    class Branching(nn.Module):
        def forward(self, x):
            return x * (2 if torch.compiler.is_compiling() else 3)

    torch.library.define("msprobe_tests::halve", "(Tensor x) -> Tensor")

    @torch.library.impl("msprobe_tests::halve", "CompositeImplicitAutograd")
    def halve(x):
        return x * (0.5 if type(x) is torch.Tensor else 0.4)

    class Decomposed(nn.Module):
        def forward(self, x):
            return torch.ops.msprobe_tests.halve(x)

    model = nn.Sequential(Branching(), Decomposed())
    result = compare_models(torch.compile(model, backend="aot_eager"), model, X)
    assert found(result) == [("0", "forward", "graph capture"), ("1", "forward", "backward graph")]


def step(model):
    loss = model(X).square().mean()
    loss.backward()
    return loss


def test_the_precision_checker_compares_a_copy_and_reports(model, tmp_path, capsys):
    checker = PrecisionChecker(corrupting(torch.tanh), single_pass=False, dump_graphs=True, graph_dir=tmp_path)
    result = checker.compare(step, checker.wrap_all_children(model, depth=2))
    assert not result.all_pass and result.loss_diff == pytest.approx(0.0201 * result.loss_eager, rel=1e-3)
    assert {diff.name: diff.fwd_output[0].allclose for diff in result.diffs} == {"0": True, "1.0": True, "1.1": False}
    assert model[0].weight.grad is None and any("tanh" in file.read_text() for file in tmp_path.glob("*.py"))
    checker.report(result, tmp_path / "report.csv")
    assert "FAIL  1.1  fwd_output, grad_input" in capsys.readouterr().out
    with (tmp_path / "report.csv").open() as table:
        assert [row["module_name"] for row in csv.DictReader(table) if row["status"] == "FAIL"] == [
            "LOSS",
            "1.1",
            "1.1",
        ]


def test_the_precision_checker_in_a_training_loop(model):
    checker = PrecisionChecker(corrupting(torch.tanh))
    checker.ignore_by_policy(checker.wrap_by_policy(model, (nn.Linear, nn.Tanh)), nn.Tanh)
    checker.install(model)
    loss = step(model)
    result = checker.collect(loss)
    assert result.all_pass and result.loss_compiled == loss.item() and [diff.name for diff in result.diffs] == ["0"]
    assert len(result.diffs[0].grad_parameters) == 2
    with pytest.raises(MsprobeError, match=r"Call install\(model\)"):
        checker.collect()


def test_a_later_call_with_another_shape_is_compiled_too():
    class Decoding(nn.Module):
        def forward(self, x):
            return x * (2 if torch.compiler.is_compiling() and len(x) == 1 else 3)

    model = nn.Sequential(Decoding())
    result = compare_models(torch.compile(model, backend="eager"), model, X, call=lambda m, x: (m(x), m(x[:1])))
    assert found(result) == [("0", "forward", "graph capture")]
