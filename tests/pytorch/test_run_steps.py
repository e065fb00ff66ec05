"""Where `msprobe run` finds the steps of unusual programs. Each runs in a fork, which has PyTorch already."""

import textwrap

import pytest
import torch._dynamo  # noqa: F401  # optimizers import it, which takes seconds

from msprobe_core.cli import main
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch.processes import Child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

HEAD = """
import multiprocessing, torch
from concurrent.futures import ThreadPoolExecutor
from torch import nn
x = torch.ones(2, 4)
def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the dumps by step and rank."""
    monkeypatch.chdir(tmp_path)

    def record(script, *options):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(script))
        assert Child(main, ["run", "-o", "dump", *options, str(tmp_path / "train.py")], daemon=False).result() == (
            0,
            [],
        )
        found = find_dumps(tmp_path / "dump") if (tmp_path / "dump").exists() else []
        dumps = {(at.step, at.rank): read_dump(at.path) for at in found}
        assert not any(dump.problems for dump in dumps.values())
        return dumps

    return record


def ops(dumps):
    return {at: [c.op for c in dump.calls if c.kind == "api" and not c.is_backward] for at, dump in dumps.items()}


def updates(dumps):
    return [[call.op for call in dump.calls if call.kind == "optimizer"] for dump in dumps.values()]


def test_a_step_that_the_scaler_skips_is_a_step(run):
    dumps = run("""
        model = network()
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert updates(dumps) == [["SGD"], [], [], ["SGD"]]


def test_several_optimizers_make_one_step(run):
    dumps = run("""
        model = network()
        optimizers = torch.optim.SGD([model[0].weight]), torch.optim.Adam([model[0].bias])
        for _ in range(2):
            model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """)
    assert updates(dumps) == [["SGD", "Adam"]] * 2
    labels = {leaf.label for leaf in dumps[1, 0].calls[-1].leaves}
    assert labels == {"0.bias", "0.bias.step", "0.bias.exp_avg", "0.bias.exp_avg_sq"}


@pytest.mark.parametrize("kind", ["SGD", "LBFGS"])
def test_steps_that_begin_in_a_closure(run, kind):
    dumps = run(f"""
        model = network()
        optimizer = torch.optim.{kind}(model.parameters())
        def closure():
            (loss := model(x).sum()).backward()
            return loss
        for _ in range(3):
            optimizer.step(closure)
    """)
    assert updates(dumps) == [[kind]] * 3
    sections = "parameters", "gradients", "parameters_after"
    assert [len(dump.calls[-1].tensors(*sections)) for dump in dumps.values()] == [6] * 3


def test_evaluation_passes_are_marked_and_keep_the_numbers_of_the_steps(run):
    dumps = run("""
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model.train()(x).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model.eval()(x)
    """)
    roots = [
        [call.is_evaluation for call in dump.calls if ".Sequential.forward" in call.name] for dump in dumps.values()
    ]
    assert roots == [[False], [True, False], [True]]
    assert [dump.header.evaluation for dump in dumps.values()] == [False, False, True]


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_model_that_is_entered_through_a_method(run, method):
    dumps = run(f"""
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain, self.layer = nn.Parameter(torch.randn(4) * 2), nn.Linear(4, 4)
            def reset(self):
                self.gain.data = self.gain.data.sin()
            def {method}(self, x):
                return self.layer(self.layer(x.neg()) * self.gain)
        model = Encoder().double()
        model.reset()
        for _ in range(2):
            model.{method}(x.double()).exp()
    """)
    each = ["neg", "linear", "__mul__", "linear", "exp"]
    assert ops(dumps) == {(0, 0): [*each, "double"], (1, 0): each}
    assert "Module.layer.Linear.forward.1" in {call.name for call in dumps[1, 0].calls}


def test_generating_through_a_bound_call_has_a_step_for_each_token(run):
    dumps = run("""
        class Decoder(nn.Sequential):
            def save(self, state):
                return [tensor.neg() for tensor in state.values()]
            def generate(self, x):
                x, forward = x.exp(), self.__call__
                return forward(forward(forward(x)))
        model = Decoder(nn.Linear(4, 4))
        model.save(model.state_dict())
        model.generate(x)
    """)
    assert ops(dumps) == {(0, 0): ["exp", "linear"], (1, 0): ["linear"], (2, 0): ["linear"]}
    assert {dump.calls[-1].name for dump in dumps.values()} == {"Module.Decoder.forward.0"}


def test_programs_without_weights(run):
    assert ops(run("x.tanh().sum()")) == {(0, 0): ["ones", "tanh", "sum"]}


def test_a_model_without_weights(run):
    (dump,) = run("nn.Sequential(nn.ReLU(), nn.MaxPool1d(2))(x)", "--level", "L0").values()
    assert [(call.module, call.op) for call in dump.listed] == [("0", "ReLU"), ("1", "MaxPool1d"), ("", "Sequential")]


def test_training_without_modules(run):
    dumps = run("""
        weight = torch.randn(4, 4, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for _ in range(2):
            (x @ weight).sum().backward()
            optimizer.step()
    """)
    assert ops(dumps) == {(step, 0): ["__matmul__", "sum", "add_"] for step in range(2)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_begins_no_step(run, workers):
    dumps = run(f"""
        class Features(torch.utils.data.Dataset):
            whiten = nn.Linear(4, 4).requires_grad_(False)
            def __len__(self): return 2
            def __getitem__(self, index): return self.whiten(x[index])
        model = network()
        for batch in torch.utils.data.DataLoader(Features(), 2, num_workers={workers}):
            model(batch)
    """)
    assert ops(dumps) == {(0, 0): ["linear", "tanh"]}


@pytest.mark.parametrize(
    ("launch", "ranks"),
    [
        ("torch.multiprocessing.spawn(work)", 1),
        ("torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork'); work(2)", 3),
        ("with multiprocessing.get_context('fork').Pool(1) as pool: pool.map(work, [0])", 1),
    ],
)
def test_children_are_followed_and_numbered(run, launch, ranks):
    dumps = run(f"""
        def work(index):
            network()(torch.full((4,), float(index)))
        if __name__ == "__main__":
            {launch}
    """)
    assert ops(dumps) == {(0, rank): ["linear", "tanh"] for rank in range(ranks)}
    assert [dump.calls[0].leaves[0].tensor.max for dump in dumps.values()] == list(range(ranks))


def test_a_run_that_records_nothing_says_why(run, capfd):
    assert run("x.tanh()", "--level", "L0") == {}
    assert "nothing was recorded" in capfd.readouterr().err


def test_a_model_is_followed_from_thread_to_thread(run):
    dumps = run("""
        model = network()
        for _ in range(2):
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: model(x).exp()).result()
        model(x).sin()
    """)
    assert ops(dumps) == {(step, 0): ["linear", "tanh", last] for step, last in enumerate(("exp", "exp", "sin"))}


def test_a_python_subprocess_is_followed(run, tmp_path):
    (tmp_path / "prepare.py").write_text("import sys; print(sys.argv[1:])")
    (tmp_path / "serve.py").write_text(HEAD + "network()(x)")
    dumps = run("""
        import subprocess, sys
        assert subprocess.check_output([sys.executable, "-m", "prepare", "-a", "b"], text=True) == "['-a', 'b']\\n"
        subprocess.run(args=[sys.executable, "-u", "serve.py"], check=True)
    """)
    assert ops(dumps) == {(0, 0): ["linear", "tanh"]}


def test_a_weight_loader_begins_no_step(run):
    dumps = run("""
        class Layer(nn.Linear):
            def weight_loader(self, parameter, loaded):
                parameter.data.copy_(loaded)
        model = nn.Sequential(Layer(4, 4), Layer(4, 4))
        for layer in model:
            layer.weight_loader(layer.weight, torch.eye(4))
        model(x)
    """)
    assert ops(dumps) == {(0, 0): ["linear", "linear"]}
    assert {call.module for call in dumps[0, 0].calls} == {"", "0", "1"}
