"""The writer's lines, read in bulk, give what the same JSON gives in any other layout."""

import json
import math
import shutil
from pathlib import Path

import pytest

from msprobe import MsprobeError
from msprobe_core.dump.entries import number
from msprobe_core.dump.lines import LineReader
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.writer import StepWriter
from tests.workflow.dumps import chain

STORED = sorted((Path(__file__).parents[1] / "data/format1").rglob("dump.json"))


def tensor(norm=1.5, **more):
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1.0, "Min": 0.0, "Norm": norm} | more


def written(folder, records):
    writer = StepWriter(folder, {"task": "statistics", "level": "mix"})
    for name, body in records.items():
        writer.add(name, body)
    writer.publish()
    return folder / "dump.json"


def seen(path):
    return [
        repr((call, call.body, call.module, call.parent, call.forward, call.is_frame, call.nulls, call.source))
        + repr([(leaf.section, leaf.path, leaf.is_tensor, leaf.entry) for leaf in call.leaves])
        for call in read_dump(path).calls
    ]


def assert_read_alike(path, copy):
    shutil.copytree(path.parent, copy)
    (copy / "dump.json").write_text(json.dumps(json.loads(path.read_text())))
    assert seen(path) == seen(copy / "dump.json")


def test_stored_dumps(tmp_path):
    assert STORED
    for place, path in enumerate(STORED):
        assert_read_alike(path, tmp_path / str(place))


AWKWARD = {
    "a name among the settings": {"module": "m", "settings": {"module": "inner", "parent": "x"}},
    "a tensor among the settings": {"settings": {"scale": tensor()}, "output": [tensor(2.0)]},
    "a tensor under an unknown key": {"later": tensor(), "output": [tensor(2.0)]},
    "outputs before inputs": {"output": [tensor(2.0), None], "input_args": [{"type": "int", "value": 1}, tensor()]},
    "braces and quotes in names": {"module": 'a"},\n{', "parent": "\\", "output": [tensor(origin="x}{y")]},
    "objects inside a tensor": {"output": [tensor(number(math.inf), nonfinite={"posinf": 1}), tensor()]},
    "deeper objects": {"output": [tensor(placements=[{"Shard": {"dim": {"of": 0}}}], later=1)]},
    "keys in another order": {"output": [dict(reversed(tensor().items())), tensor(2.0)]},
    "a plain value with a dtype": {"input_args": [{"type": "cast", "dtype": "int8"}]},
    "a link of the other direction": {"forward": "A.b.0.forward", "parent": None},
    "control characters": {"module": "\1" + "0", "input_args": [{"type": "\1", "value": "\2"}, tensor(type="\1")]},
}


@pytest.mark.parametrize("body", AWKWARD.values(), ids=AWKWARD)
def test_awkward_records_between_usual_ones(tmp_path, body):
    records = {
        "A.b.0.forward": {"module": "first", "output": [tensor(3.0)]},
        "A.b.1.forward": body,
        "A.b.1.backward": body,
        'Module.q"}\t.M.forward.0': body,
        "A.b.2.forward": {"module": "last", "output": [tensor(4.0)]},
    }
    assert_read_alike(written(tmp_path / "lines", records), tmp_path / "whole")


def test_more_lines_than_are_read_at_once(tmp_path):
    assert_read_alike(chain(tmp_path / "lines", repeat=80) / "step0/rank0/dump.json", tmp_path / "whole")


def test_a_damaged_tensor_is_named_with_its_place(tmp_path):
    with pytest.raises(MsprobeError, match=r"A.b.0.forward.output.1.Norm: expected"):
        read_dump(written(tmp_path, {"A.b.0.forward": {"output": [tensor(), tensor("big")]}}))


def test_two_dumps_share_what_is_equal_in_them(tmp_path):
    reader = LineReader()
    ours, theirs = (
        read_dump(chain(tmp_path / str(fault), fault=fault) / "step0/rank0/dump.json", reader).calls
        for fault in (0, None)
    )
    assert ours[0].form is ours[2].form is theirs[0].form and ours[0].name is theirs[0].name
    assert ours[0].leaves[0].tensor is theirs[0].leaves[0].tensor
    assert ours[0].leaves[-1].tensor != theirs[0].leaves[-1].tensor
