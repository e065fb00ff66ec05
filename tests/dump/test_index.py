"""With its index or without, in any layout, a dump.json gives the calls that the parser makes of each whole record."""

import json
import math
import random
from pathlib import Path

import pytest

from msprobe import MsprobeError
from msprobe_core.dump import reader, tape
from msprobe_core.dump.calls import CallReader
from msprobe_core.dump.entries import number
from msprobe_core.dump.parser import Parser
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call
from msprobe_core.dump.writer import StepWriter
from tests.workflow.dumps import chain

STORED = sorted((Path(__file__).parents[1] / "data/format1").rglob("dump.json"))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tape, "_STRETCH", 5)
    monkeypatch.setattr(tape, "_MOST_REMEMBERED", 8)


def tensor(norm=1.5, **more):
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1.0, "Min": 0.0, "Norm": norm} | more


def written(folder, records, frames=()):
    writer = StepWriter(folder, {"task": "statistics", "level": "mix"})
    for place, (name, body) in enumerate(records.items()):
        (writer.add_frame if name in frames else writer.add)(name, body)
        if place == 20:
            writer.publish()
        elif place % 3 == 0:
            writer.flush()
    writer.publish()
    return folder / "dump.json"


def described(calls):
    return {
        call.name: repr((call.body, call.is_frame, call.has_nulls, call.nulls))
        + repr([(leaf.section, leaf.path, leaf.is_tensor, leaf.entry) for leaf in call.leaves])
        for call in calls
    }


def seen(path):
    calls = read_dump(path).calls
    return described(calls), repr([(call, call.module, call.parent, call.forward, call.source) for call in calls])


def parsed_whole(path):
    document = json.loads(path.read_text())
    records = [(section, *member) for section in ("data", "frames") for member in document[section].items()]
    return described(Call.of(name, Parser().record(name, body), part == "frames") for part, name, body in records)


def assert_read_alike(path):
    with_index = seen(path)
    assert with_index[0] == parsed_whole(path)
    (path.parent / "index.bin").unlink()
    assert seen(path) == with_index
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1))
    assert seen(path) == with_index


def random_records(generator):
    norms = [1, 1.0, True, 2.5, -0.0, number(math.inf), number(math.nan)]
    tensors = [tensor(generator.choice(norms), origin=f"%b{place}") for place in range(12)]
    tensors += [tensor(values=8), tensor(nonfinite={"posinf": 1})]
    plains = [None, *({"type": "float", "value": value} for value in norms), {"type": "str", "value": "100%s\1"}]

    def value(depth=0):
        if depth < 2 and generator.random() < 0.2:
            items = [value(depth + 1) for _ in range(generator.randrange(3))]
            return generator.choice([items, tuple(items), dict(zip(("type", "shape"), items))])
        return generator.choice(generator.choice([tensors, tensors, plains]))

    records = {}
    for place in range(40):
        path = generator.choice(["a", "b.0", 'q"\\%', "层"])
        forward = {"module": path, "parent": generator.choice([None, f"Module.{path}.M.forward.{place + 1}"])}
        forward |= {"input_args": [value() for _ in range(generator.randrange(3))], "output": [value()]}
        name, body = generator.choice(
            [
                (f"Torch.sin.{place}.forward", forward),
                (f"Module.{path}.M.forward.{place}", forward | {"settings": {"eps": generator.choice(norms)}}),
                (f"Torch.sin.{place}.backward", {"input": [value()], "forward": f"Torch.sin.{place - 1}.forward"}),
                (f"Module.{path}.M.parameters_grad.{place}", {"module": [generator.choice(tensors)]}),
            ]
        )
        records[name] = body
    return records


@pytest.mark.parametrize("seed", range(15))
def test_random_records(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    records = random_records(generator)
    path = written(tmp_path, records, {name for name in records if "_grad" not in name and generator.random() < 0.3})
    with monkeypatch.context() as patch:
        patch.delattr(reader, "MemberReader")  # so the index must do
        read_dump(path)
    assert_read_alike(path)


def test_stored_dumps():
    assert STORED
    for path in STORED:
        dump = read_dump(path)
        assert dump.header.task == "structure" or described(dump.calls) == parsed_whole(path)


def test_a_stored_index_is_used(monkeypatch):
    path = Path(__file__).parents[1] / "data/0.2.0/statistics/step0/rank0/dump.json"
    monkeypatch.delattr(reader, "MemberReader")
    assert described(read_dump(path).calls) == parsed_whole(path)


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
    "both links": {"forward": "A.b.0.forward", "parent": "A.b.2.forward"},
    "control characters": {"module": "\1" + "0", "input_args": [{"type": "\1", "value": "\2"}, tensor(type="\1")]},
    "a negative position": {"position": -1, "settings": {"scale": tensor()}},
    "a tensor inside a plain value": {"output": [{"type": "box", "value": [tensor()]}, tensor(2.0)]},
    "an integer beyond 64 bits": {"input_args": [{"type": "int", "value": 1 << 70}, tensor()]},
    "a mapping of another class": {"output": [type("Outputs", (dict,), {})(logits=tensor()), tensor(2.0)]},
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
    assert_read_alike(written(tmp_path, records))


def test_an_edit_of_dump_json_is_seen_though_the_size_stays(tmp_path):
    shared = tensor(7.25)
    path = written(tmp_path, {f"A.b.{place}.forward": {"output": [shared]} for place in range(30)})
    text = path.read_text()
    for place in (0, 1, 29):
        head, name, rest = text.partition(f"A.b.{place}.forward")
        path.write_text(head + name + rest.replace("7.25", "9.75", 1))
        assert [call.number for call in read_dump(path).calls if call.leaves[0].norm == 9.75] == [place]
    path.write_text(text.replace('"frames":{\n', '"frames":{\n"A.c.0.forward":{"position":0}'))
    assert read_dump(path).calls[0].name == "A.c.0.forward"


def test_a_damaged_or_foreign_index_changes_nothing(tmp_path):
    generator = random.Random(0)
    path, other = (written(tmp_path / name, dict([*random_records(generator).items()][:12])) for name in "ab")
    expected, index = seen(path), (path.parent / "index.bin").read_bytes()
    damaged = [b"", index[:-1], index * 2, (other.parent / "index.bin").read_bytes()]
    for at in (*range(30), *generator.sample(range(len(index)), 20)):
        damaged.append(index[:at] + bytes([index[at] ^ 1 << generator.randrange(8)]) + index[at + 1 :])
    for content in damaged:
        (path.parent / "index.bin").write_bytes(content)
        assert seen(path) == expected


def test_a_record_that_cannot_be_encoded_costs_only_itself(tmp_path):
    shared = tensor(2.0)
    records = {"A.b.0.forward": {"output": [shared, tensor(object())]}, "A.b.1.forward": {"output": [tensor(), shared]}}
    dump = read_dump(written(tmp_path, records))
    assert [leaf.norm for call in dump.calls for leaf in call.leaves] == [1.5, 2.0]
    assert "A.b.0.forward: TypeError" in dump.problems[0]


def test_the_scanner_refuses_a_line_that_is_cut_short(tmp_path):
    path = written(tmp_path, dict([*random_records(random.Random(1)).items()][:8]))
    for line in path.read_bytes().partition(b'"data":{\n')[2].partition(b"\n}")[0].split(b",\n"):
        assert tape._scanner.scan(line)
        assert not any(tape._scanner.scan(line[:end]) for end in range(1, len(line)))


def test_without_a_compiler_a_dump_has_no_index(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "_scanner", None)
    path = written(tmp_path, random_records(random.Random(2)))
    assert not path.with_name("index.bin").exists() and seen(path)[0] == parsed_whole(path)


def test_a_damaged_tensor_is_named_with_its_place(tmp_path):
    with pytest.raises(MsprobeError, match=r"A.b.0.forward.output.1.Norm: expected"):
        read_dump(written(tmp_path, {"A.b.0.forward": {"output": [tensor(), tensor("big")]}}))


@pytest.mark.parametrize("has_index", [True, False])
def test_two_dumps_share_what_is_equal_in_them(tmp_path, has_index):
    shared = CallReader()
    paths = [chain(tmp_path / str(fault), fault=fault) / "step0/rank0/dump.json" for fault in (0, None)]
    if not has_index:
        for path in paths:
            path.with_name("index.bin").unlink()
    ours, theirs = (read_dump(path, shared).calls for path in paths)
    assert ours[0].form is ours[2].form is theirs[0].form and ours[0].name is theirs[0].name
    assert ours[0].leaves[0].tensor is theirs[0].leaves[0].tensor
    assert ours[0].leaves[-1].tensor != theirs[0].leaves[-1].tensor
