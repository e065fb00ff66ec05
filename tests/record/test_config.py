"""Configurations as people write and save them."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import load_config

TASKS = {name: collector.Options for name, collector in Plugins().collectors().items()}
CLEAN = """{"task": "tensor",
"level": "mix",
"dump_path": "/数据 a+b=c//#",
"step": [1, "3-4"],
"tensor": {"list": ["fc"]}}"""


@pytest.fixture
def load(tmp_path):
    def read(content, name="config.json"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / name, {}, TASKS)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "gbk")),
        CLEAN.replace("mix", "MIX").replace('"tensor"', '"Tensor"').replace("list", "LIST"),
        "// first\n" + CLEAN.replace("\n", " # why\n /* more\n lines */"),
        CLEAN.replace("]", ",]").replace("}", ", }"),
        CLEAN.replace('["fc"]', '"fc"').replace('[1, "3-4"]', '"1, 3-4"'),
        CLEAN.replace("{", '{"rank": null, "acc_check": {"white_list": []}, "extra_info": "true",', 1),
    ],
)
def test_every_way_of_saving_gives_the_same(load, saved):
    assert load(saved) == load(CLEAN)


def test_yaml_gives_the_same(load):
    text = 'task: tensor\nlevel: mix\ndump_path: "/数据 a+b=c//#"\nstep: [1, 3-4]\ntensor:\n  list: fc\n'
    assert load(text, "config.YML") == load(CLEAN)


@pytest.mark.parametrize("name", ["2025-31-01", "2025-01-31", "2025", "0755", "12:30"])
def test_yaml_means_what_was_typed(load, name):
    config = load(f"dump_path: {name}\nstep: [010, 08]", "config.yaml")
    assert (config.dump_path.name, str(config.steps)) == (name, "10, 8")


def test_yaml_pasted_from_a_web_page(load):
    assert load("level:\xa0L0", "config.yaml").level == "L0"


def test_yaml_aliases_are_followed_up_to_a_limit(load):
    assert str(load("step: &some [1, 2]\nrank: *some", "config.yaml").ranks) == "1, 2"
    levels = ["&a0 [1,1,1,1,1,1,1,1,1,1]", *(f"&a{n} [{','.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 9))]
    for text in (f"step: [[{', '.join(levels)}]]", "step: &self [*self]"):
        with pytest.raises(MsprobeError, match="aliases stand for more than 100,000 values"):
            load(text, "config.yaml")


@pytest.mark.parametrize("text", ["step: !!int x", "step: !!timestamp x", "step: !!bool x", "step: " + "[" * 99])
def test_bad_yaml_is_named(load, text):
    with pytest.raises(MsprobeError, match="not valid YAML"):
        load(text, "config.yaml")


def test_the_peers_configurations_load(peer_samples):
    files = [file for file in peer_samples.glob("*/*/config.json") if "monitor" not in file.parent.name]
    assert len(files) >= 8
    for file in files:
        assert load_config(file, {}, TASKS).task == json.loads(file.read_text())["task"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"levle": "L0"}', "unknown key 'levle'. Did you mean 'level'"),
        ('{"task": "statistic"}', "Did you mean 'statistics'"),
        ('{"list": ["fc"]}', "It belongs under 'statistics'"),
        ('{"statistics": {"data_mode": ["foward"]}}', "Did you mean 'forward'"),
        ('{"statistics": {"summary_mode": "sha"}}', "The choices are statistics, md5, xor"),
        ('{"statistics": {"scope": ["a"]}}', "exactly two record names"),
        ('{"task": "tensor", "tensor": {"bench_path": "a"}}', '"summary_mode": "md5"'),
        ('{"step": ["5-2"]}', "whole numbers or ranges"),
        ('{"extra_info": 3}', "extra_info: Expected `bool`"),
        ('{"level": "L0", "level": "L1"}', "gives 'level' twice"),
        ('{"level": "L0", "LEVEL": "L1"}', "gives 'LEVEL' twice"),
        ('{\n"level"： "L0"}', "line 2: .* has '：' where plain ASCII"),
        (r'{"dump_path": "D:\dump"}', "doubled backslashes"),
        ('{"step": [1-3]}', "not valid JSON"),
        ('{\n"extra_info": True,\n"level": "L0"}', "line 2: this is not valid JSON"),
        ('{"level": "L0"} /* open', "ends inside a comment"),
        ("", "The file is empty"),
        ("[1]", "must hold keys with values"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(MsprobeError, match=message):
        load(text)


documents = st.recursive(
    st.none() | st.integers() | st.floats() | st.text('ab"\\/#*,]} \n'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a"/#,'), inner),
    max_leaves=10,
)


@given(documents)
def test_plain_json_is_read_unchanged(tmp_path_factory, document):
    file = tmp_path_factory.getbasetemp() / "document.json"
    file.write_text(json.dumps(document, indent=1))
    assert repr(read_document(file)) == repr(document)
