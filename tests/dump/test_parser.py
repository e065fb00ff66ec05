import json
from pathlib import Path

import pytest

from msprobe import MsprobeError
from msprobe_core.dump.reader import read_dump
from tests.workflow.dumps import chain

STORED = sorted((Path(__file__).parents[1] / "data/format1").rglob("dump.json"))


def test_the_views_for_plugins_spell_values_as_the_file_does():
    with_records = [path for path in STORED if json.loads(path.read_text())["data"]]
    assert with_records
    for path in with_records:
        document = json.loads(path.read_text())
        for call in read_dump(path).calls:
            written = document["frames" if call.is_frame else "data"][call.name]
            keys = written.keys() if call.kind == "parameters_grad" else {"input_args", "input", "output", "parameters"}
            for key in keys & written.keys():
                assert json.dumps(call.body[key], sort_keys=True) == json.dumps(written[key], sort_keys=True)


def test_equal_tensors_and_settings_are_shared_and_cannot_be_changed(tmp_path):
    op, module, next_op, next_module, *_ = read_dump(chain(tmp_path) / "step0/rank0/dump.json").calls
    assert op.leaves[-1].tensor is module.leaves[-1].tensor is next_op.leaves[0].tensor
    assert op.leaves[1].plain is next_op.leaves[1].plain and module.settings is next_module.settings
    op.leaves[0].entry["shape"].clear()
    assert op.leaves[0].shape == [4, 8]
    with pytest.raises(AttributeError):
        op.leaves[0].tensor.max = 0


def read(tmp_path, records):
    (tmp_path / "dump.json").write_text(json.dumps({"data": records}))
    return read_dump(tmp_path / "dump.json").calls


def test_values_that_python_holds_equal_are_not_shared(tmp_path):
    values = [1, 1.0, True]
    records = {
        f"A.b.{at}.forward": {"settings": {"p": value}, "output": [{"type": "number", "value": value}]}
        for at, value in enumerate(values)
    }
    calls = read(tmp_path, records)
    assert repr([(call.settings["p"], call.leaves[0].value) for call in calls]) == repr(list(zip(values, values)))


def test_a_parameter_may_have_the_name_of_a_records_key(tmp_path):
    gradient = [{"type": "Tensor", "dtype": "float32", "shape": [2]}]
    (call,) = read(tmp_path, {"Module.a.A.parameters_grad.0": {"module": gradient, "output": gradient}})
    assert (call.module, [leaf.path for leaf in call.leaves]) == ("a", ["module", "output"])


@pytest.mark.parametrize(
    "records",
    [
        {"no record": {"output": []}},
        {"A.b.0.forward": {"arg_names": [1]}},
        {"A.b.0.forward": {"output": [{"type": "Tensor", "dtype": "int64", "shape": [], "Max": 10**400, "Min": 0}]}},
        {"A.b.0.backward": {"output": [{"type": "int", "value": 1}], "gradient_of": {"output": []}}},
    ],
)
def test_a_record_that_breaks_the_format_is_refused(tmp_path, records):
    with pytest.raises(MsprobeError, match="is damaged"):
        read(tmp_path, records)
