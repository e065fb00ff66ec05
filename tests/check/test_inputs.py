"""What reaches the check from outside: op names, messages, statistics, options and plugins."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.check.calls.generated_inputs import generate
from msprobe_core.check.calls.serialisation import Packed, read_array, read_content, verify
from msprobe_core.check.criteria.call_check import judge
from msprobe_core.check.reference.lookup import References
from msprobe_core.cli import main
from msprobe_core.dump.entries import add_summary
from msprobe_core.dump.parser import Parser, as_read
from msprobe_core.hookspecs import hookimpl
from msprobe_core.numerics.summary import summarise
from msprobe_core.plugins import Plugins
from msprobe_core.registry import ApiRegistry
from msprobe_torch.check.lookup import find_op

NOT_OPS = """save load from_file compile hub manual_seed set_num_threads set_default_dtype import_module os _print warn
    backward register_hook apply_ map_ share_memory_ set_ numpy __reduce_ex__ __setstate__ __class__ __getattribute__
    __init__ nn.Module Tensor torch handle_torch_function load_library""".split()


@pytest.mark.parametrize("prefix", ["Torch", "Functional", "Tensor", "VF", "Aten", "NPU", "os"])
def test_a_name_resolves_to_nothing_but_a_tensor_op(prefix):
    assert [name for name in NOT_OPS if find_op(prefix, name)] == []


def test_ops_resolve_under_the_names_that_records_give_them():
    assert find_op("Torch", "inv") is torch.linalg.inv
    assert find_op("Torch", "linalg_norm") is torch.linalg.norm
    assert find_op("Functional", "logsigmoid") is torch.nn.functional.logsigmoid
    assert find_op("Functional", "hardswish") is torch.nn.functional.hardswish
    assert find_op("Tensor", "__rtruediv__")(torch.tensor(2.0), 1) == 0.5


@given(
    st.lists(
        arrays(st.sampled_from([np.bool_, np.int64, np.float16, np.complex128]), array_shapes(min_dims=0, min_side=0))
    )
)
def test_a_message_gives_back_what_was_packed(tmp_path_factory, tensors):
    path = tmp_path_factory.getbasetemp() / "message"
    named = {"wide": np.arange(600_001).astype(ml_dtypes.bfloat16), **{str(at): x.T for at, x in enumerate(tensors)}}
    packed = Packed({"name": "线"}, named)
    packed.write(path)
    verify(path)
    content, found = read_content(path), {name: read_array(path, name) for name in named}
    assert content == {"name": "线"} and packed.size == path.stat().st_size
    assert [(x.dtype, x.shape, x.tobytes()) for x in found.values()] == [
        (x.dtype, x.shape, x.tobytes()) for x in named.values()
    ]


@given(st.data())
def test_any_damage_to_a_message_is_a_value_error(tmp_path_factory, data):
    raw = bytearray(b"".join(Packed([1], {"x": np.ones((2, 3), np.float32)}).chunks()))
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(raw[: data.draw(st.integers(0, len(raw)))])
    with pytest.raises(ValueError):
        verify(path)


def entry_of(array):
    entry = {"type": "torch.Tensor", "dtype": array.dtype.name, "shape": list(array.shape)}
    add_summary(entry, summarise(array), array.dtype.name)
    return entry


def tensor_of(array):
    return Parser().record("call", as_read({"output": entry_of(array)})).output


@given(arrays(st.sampled_from([np.bool_, np.uint8, np.int32, np.float16, np.float32]), array_shapes(min_dims=0)))
def test_made_up_values_stay_in_the_recorded_range(array):
    entry = tensor_of(np.asarray(np.nan_to_num(array)))
    made = generate(entry, 0)
    assert (made.dtype, made.shape) == (array.dtype, array.shape)
    assert entry.min <= made.min() and made.max() <= entry.max
    assert np.array_equal(made, generate(entry, 0))


@pytest.mark.parametrize("hidden", [-np.inf, -1e4, np.finfo(np.float32).min])
def test_a_made_up_additive_mask_leaves_each_row_something(hidden):
    mask = np.triu(np.full((16, 16), hidden, np.float32), 1)
    made = generate(tensor_of(mask), 0)
    assert sorted(made.flat) == sorted(mask.flat)
    assert (made == 0).any(-1).all()


@pytest.fixture
def verdict_on(tmp_path):
    """Judge a call from its tensors, with the references of a plugin beside the built-in ones."""

    class Plugin:
        @hookimpl
        def msprobe_api_registries(self):
            return [ApiRegistry(("pytorch",), references=lambda: {"mylib.cube": lambda x: x**3})]

    def run(name, args, outputs, standard="rounding"):
        tensors = {str(at): part for at, part in enumerate((*args, *outputs)) if isinstance(part, np.ndarray)}
        Packed(None, tensors).write(tmp_path / "call")
        entries = [
            {**entry_of(part), "data_name": str(at)} if str(at) in tensors else {"type": "int", "value": part}
            for at, part in enumerate((*args, *outputs))
        ]
        body = {"input_args": entries[: len(args)], "output": entries[len(args) :]}
        case = RecordedCall(
            f"{name}.0", "pytorch", *name.split("."), Parser().record(name, body), [], [str(tmp_path / "call")]
        )
        return judge(case, References(Plugins([Plugin()])), standard, tmp_path / "evidence").forward

    return run


def test_a_plugin_adds_a_reference(verdict_on):
    x = np.float32([1, 2, 3])
    assert [verdict_on("mylib.cube", [x], [result]) for result in (x**3, x**2)] == ["pass", "error"]


def test_topk_may_choose_among_equal_values_only(verdict_on):
    x, best = np.float32([5, 5, 5, 1]), np.float32([5, 5])
    choices = ([2, 1], [0, 1], [0, 3], [1, 1])
    assert [verdict_on("Torch.topk", [x, 2], [best, np.int64(at)]) for at in choices] == [
        "pass",
        "pass",
        "error",
        "error",
    ]


def test_a_named_standard_replaces_the_default_judgement(verdict_on):
    x = np.float32([1, 2, 3])
    nearly = np.nextafter(x, np.float32(9))
    assert [verdict_on("Torch.abs", [x], [nearly], standard) for standard in ("rounding", "operator")] == [
        "pass",
        "error",
    ]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("acc_check", "Give a dump with -api_info"),
        ("acc_check -api_info absent.json", "does not exist"),
        ("acc_check -api_info empty.json", "holds no API calls"),
        ("acc_check -api_info empty.json -n 0", "from 1 to 64"),
        ("acc_check -api_info empty.json -d npu:x", "-d cannot be"),
        ("acc_check -api_info one.json -config typo.json", "Did you mean 'white_list'"),
        ("acc_check -api_info one.json -csv_path typo.json", "is not a result file"),
        ("acc_check -api_info one.json -n 1 --replay --import absent_module", "No module named 'absent_module'"),
        ("api_precision_compare -npu typo.json -gpu typo.json", "is not a details file"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").write_text('{"data": {}}')
    (tmp_path / "one.json").write_text(json.dumps({"data": {"Torch.ones.0.forward": {"input_args": [], "output": []}}}))
    (tmp_path / "typo.json").write_text('{"acc_check": {"whitelist": []}}')
    assert main(words.split()) == 2
    assert complaint in capsys.readouterr().err
