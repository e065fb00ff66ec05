"""Dumps that are built from arrays, and their diagnosis, with no framework."""

import numpy as np
import pytest

import msprobe
from msprobe import DumpBuilder, MsprobeError
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait
from msprobe_core.registry import ApiRegistry

RANDOM = np.random.default_rng(0)
X, FIRST, SECOND = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((6, 8), (8, 8), (8, 8)))


def read(folder):
    (place,) = find_dumps(folder)
    return read_dump(place.path)


def train(folder, ops=False, copies=False, fault=None):
    """Linear, tanh, linear, with a backward pass and an update. `fault` names the part that is wrong."""

    def factor(part):
        return np.float32(1.05 if part == fault else 1)

    def given(*arrays):
        return [array.copy() if copies else array for array in arrays]

    first, second = FIRST / 4, SECOND * factor("weight")
    with DumpBuilder(folder) as dump:

        def layer(path, kind, x, y, line, **parameters):
            if ops:
                dump.add_op(path, kind.lower(), given(x), given(y), parameters, f"net.py:{line}")
            return dump.add_call(path, kind, given(x), given(y), parameters, f"net.py:{line}")

        hidden = X @ first.T
        active = np.tanh(hidden) * factor("forward")
        y = active @ second.T
        fc = layer("block.fc", "Linear", X, hidden, 1, weight=first)
        act = layer("block.act", "Tanh", hidden, active, 2)
        block = dump.add_call("block", "Block", given(X), given(active))
        head = layer("head", "Linear", active, y, 3, weight=second)
        dump.add_call("", "Net", given(X), given(y))

        of_y = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
        of_active = of_y @ second
        of_hidden = of_active * (1 - active**2) * factor("backward")
        gradients = {"block.fc.weight": of_hidden.T @ X, "head.weight": of_y.T @ active}
        dump.add_gradients(head, given(of_y), given(of_active), {"weight": gradients["head.weight"]})
        dump.add_gradients(act, given(of_active), given(of_hidden))
        dump.add_gradients(fc, given(of_hidden), [None], {"weight": gradients["block.fc.weight"]})
        dump.add_gradients(block, given(of_active), [None])
        before = {"block.fc.weight": first, "head.weight": second}
        rate = np.float32(0.1) * factor("update")
        after = {name: before[name] - rate * gradients[name] for name in before}
        dump.add_update("SGD", before, gradients, after, "net.py:9", settings={"lr": rate})
    return folder


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("ops", [False, True])
def test_each_fault_is_named_with_its_line(tmp_path, ops, copies):
    golden = train(tmp_path / "golden", ops)
    assert msprobe.compare(train(tmp_path / "same", ops, copies), golden).verdict == "identical"
    expected = {"forward": "net.py:2", "backward": "net.py:2", "weight": "net.py:3", "update": "net.py:9"}
    for fault, source in expected.items():
        result = msprobe.compare(train(tmp_path / fault, ops, copies, fault), golden)
        assert result.verdict == "diverged"
        assert {cause.source for cause in result.causes} == {source}, fault


@pytest.mark.parametrize("copies", [False, True])
def test_nesting_follows_from_paths_and_dataflow_from_arrays(tmp_path, copies):
    dump = read(train(tmp_path, ops=True, copies=copies))
    calls = {call.name: call for call in dump.calls}
    assert [call.op for call in calls["Op.tanh.0.forward"].ancestors()] == ["Tanh", "Block", "Net"]
    assert calls["Module.head.Linear.forward.0"].tensors("input")[0].origin == "Op.tanh.0.forward.output.0"
    assert calls["Module.Net.forward.0"].tensors("output")[0].origin == "Op.linear.1.forward.output.0"
    assert dump.problems == [] and dump.holds("modules") and dump.holds("inner_ops")


def test_equal_values_of_other_calls_and_a_reused_buffer_are_kept_apart(tmp_path):
    buffer, left, right = X.copy(), np.zeros(3), np.zeros(3)
    with DumpBuilder(tmp_path) as dump:
        dump.add_call("left", "Gate", buffer, left, {"weight": np.ones(3)})
        dump.add_call("right", "Gate", buffer, right, {"weight": FIRST})
        buffer += 1
        dump.add_call("sum", "Sum", [left, right, buffer], left.sum())
    origins = [leaf.origin for leaf in read(tmp_path).calls[-1].leaves]
    rows = ["left.Gate.forward.0.output.0", "right.Gate.forward.0.output.0", "sum.Sum.forward.0.input.2"]
    assert origins == [f"Module.{row}" for row in (*rows, "sum.Sum.forward.0.output.0")]


def test_a_setting_may_be_a_numpy_number(tmp_path):
    with DumpBuilder(tmp_path) as dump:
        dump.add_call("norm", "LayerNorm", X, X * 2, settings={"eps": np.float32(1e-5), "axes": np.array([1])})
    assert read(tmp_path).calls[0].settings == {"eps": 1e-5, "axes": [1]}


def test_steps_and_ranks_belong_to_one_run(tmp_path):
    for rank in range(2):
        with DumpBuilder(tmp_path, rank=rank, task="tensor") as dump:
            for step in range(2):
                dump.add_call("fc", "Linear", X, X + step)
                dump.step()
    places = find_dumps(tmp_path)
    assert sorted((place.step, place.rank) for place in places) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    last = read_dump(places[-1].path)
    assert np.array_equal(last.load(last.calls[0].leaves[-1]), X + 1)


def test_an_exception_or_an_unreadable_array_gives_no_all_clear(tmp_path):
    for run in ("target", "golden"):
        with pytest.raises(ZeroDivisionError), DumpBuilder(tmp_path / "raised" / run) as dump:
            dump.add_call("fc", "Linear", X, X + 1)
            raise ZeroDivisionError
        with DumpBuilder(tmp_path / "unreadable" / run) as dump:
            dump.add_call("fc", "Linear", X, [X + 1, np.array([object()])])
    for name in ("raised", "unreadable"):
        assert msprobe.compare(tmp_path / name / "target", tmp_path / name / "golden").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda dump, call: dump.add_call(X, "Linear", X, X), "as text"),
        (lambda dump, call: dump.add_call("fc", "Linear", X, X, [FIRST]), "must be a dictionary"),
        (lambda dump, call: dump.add_gradients(call, X.T, X), "has no output.0 of shape"),
        (lambda dump, call: dump.add_gradients(call, X, {"x": X}), "no input named 'x'"),
        (lambda dump, call: dump.add_gradients(call, X, X, {"bias": X}), "has no parameters.bias"),
        (lambda dump, call: dump.close() or dump.add_call("fc", "Linear", X, X), "is closed"),
    ],
)
def test_misuse_is_named(tmp_path, misuse, message):
    with DumpBuilder(tmp_path) as dump, pytest.raises(MsprobeError, match=message):
        misuse(dump, dump.add_call("fc", "Linear", X, X + 1))


def test_any_module_prefix_gives_a_dump_that_compares(tmp_path):
    for name, fault in (("golden", None), ("target", "forward")):
        for path in train(tmp_path / name, ops=True, fault=fault).glob("*/*/*.json"):
            path.write_text(path.read_text().replace('"Module.', '"Layer.'))
    (cause,) = msprobe.compare(tmp_path / "target", tmp_path / "golden").causes
    assert cause.module == "block.act"
    kinds = {call.kind for call in read(tmp_path / "target").calls if call.prefix == "Layer"}
    assert kinds == {"module", "parameters_grad"}


def test_a_plugin_adds_traits_to_those_that_are_known():
    added = ApiRegistry(("numpy",), ops={"simplenorm": "rmsnorm"}, traits={"rmsnorm": Trait.APPROXIMATED})
    traits = Vocabulary([added]).traits(Call.of("Op.SimpleNorm.0.forward"))
    assert traits == Trait.NORMALISING | Trait.APPROXIMATED
