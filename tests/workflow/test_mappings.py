import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe import MsprobeError, compare
from msprobe_core.compare.pair.mapping.files import read_mappings
from tests.workflow.dumps import Step, chain, only_table

X, Y, Z = np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float32)


def twins(root, block="block"):
    """Two modules that nothing but their names tells apart, and two such calls."""
    dump = Step(root)
    parent = f"Module.{block}.Block.forward.0"
    for name in ("left.0", "right.0"):
        dump.call(f"Module.{block}.{name}.Wave.forward.0", [X], np.sin(X), parent)
    dump.call("Torch.first.0.forward", [X, Y, Z], X + Y, parent)
    dump.call("Torch.second.0.forward", [X, Y, Z], X + Y, parent)
    dump.call(parent, [X], np.sin(X))
    dump.end()


@pytest.fixture
def partners(compare_dumps, tmp_path):
    twins(tmp_path / "target"), twins(tmp_path / "golden")

    def run(flag, text, encoding="utf-8"):
        (tmp_path / "map.yaml").write_bytes(text.encode(encoding))
        assert "has no effect" not in compare_dumps(flag, "map.yaml").out
        return {name: row["Bench Name"] for name, row in only_table(tmp_path / "out").items()}

    return run


LEFT, RIGHT = (f"Module.block.{name}.0.Wave.forward.0.output.0" for name in ("left", "right"))


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-cm", "block.left.0.Wave: block.right.0.Wave"),
        ("-cm", "left: right"),
        ("-lm", "Block:\n  left: right"),
        ("-lm", "TopLayer:\n  block: block\nBlock:\n  left.0: right.0\n"),
        ("-dm", f"{LEFT}: {RIGHT}"),
    ],
)
def test_a_mapping_overrides_the_names(partners, flag, text):
    assert partners(flag, "# nothing yet\n")[LEFT] == LEFT
    assert partners(flag, text)[LEFT] == RIGHT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_files_as_people_save_them(partners, encoding):
    assert partners("-cm", "# 映射\r\n---\r\n'left' : right  # 注\r\n\r\n", encoding)[LEFT] == RIGHT


@pytest.mark.parametrize(
    "text",
    [
        "- {ms_api: Torch.first, pt_api: Torch.second, ms_args: [0, 1], pt_args: [1, 0], ms_output: 0, pt_output: 0}",
        "MS_API: Torch.first\npt_api: Torch.second\nms_args: [0, 1]\npt_args: [1, 0]\nms_outputs: 0\npt_outputs: 0",
    ],
)
def test_api_mapping_pairs_the_listed_slots_only(partners, text):
    found = partners("-am", text)
    slots = [found[f"Torch.first.0.forward.{slot}"] for slot in ("input.0", "input.1", "input.2", "output.0")]
    assert [slot.removeprefix("Torch.second.0.forward.") for slot in slots] == ["input.1", "input.0", "N/A", "output.0"]


def test_a_row_can_be_kept_unpaired_or_paired_across_calls(partners, tmp_path):
    first = "Torch.first.0.forward"
    text = f"{LEFT}: N/A\n{first}.output.0: {first}.output.0\n{first}.input.0: Torch.second.0.forward.input.1"
    found = partners("-dm", text)
    assert (found[LEFT], found[f"{first}.input.0"]) == ("N/A", "Torch.second.0.forward.input.1")
    assert only_table(tmp_path / "out")[LEFT]["Result"] == "warning"


def test_the_written_pairing_reads_back(peer_samples, tmp_path):
    samples = peer_samples / "26.2.0"
    runs = samples / "mindspore_tensor_mix/target", samples / "torch_tensor_mix/golden"
    first = compare(*runs, tmp_path / "first", write_mapping=tmp_path / "map.yaml")
    second = compare(*runs, tmp_path / "second", data_mapping=tmp_path / "map.yaml")
    assert "LayerNorm.forward.0.parameters.gamma: Module.norm.LayerNorm.forward.0.parameters.weight\n" in (
        (tmp_path / "map.yaml").read_text()
    )
    assert second.details == first.details
    assert only_table(tmp_path / "second") == only_table(tmp_path / "first")
    with pytest.raises(MsprobeError, match="may hold your edits"):
        compare(*runs, write_mapping=tmp_path / "map.yaml")


def test_any_name_survives_the_round_trip(tmp_path):
    names = ["a: b #c", '"\\\n\x1b\x85\u2028😀', "层" * 2000]
    runs = [chain(tmp_path / side, names=names) for side in ("target", "golden")]
    compare(*runs, write_mapping=tmp_path / "map.yaml")
    rules = read_mappings(tmp_path / "map.yaml", None, None, None).rows
    assert {f"Module.{name}.Wave.forward.0.output.0" for name in names} <= {rule.golden for rule in rules}
    assert compare(*runs, data_mapping=tmp_path / "map.yaml").details.notes == []


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("-cm", "a: b\nc: d: e", "line 2: this is not valid YAML"),
        ("-cm", "\n\nfc.Dense:fc.Linear", "line 3: expected lines such as"),
        ("-cm", "a: b\nc:\n", "line 2: expected the golden run's name for 'c'"),
        ("-cm", "a: b\nc: d\na: e", "line 3: 'a' already stands on line 1"),
        ("-dm", "a: b\nc: [d]", "line 2: expected the golden row for 'c'"),
        ("-dm", "[" * 50 + "]" * 50, "line 1: this is not valid YAML (it nests more than 32"),
        ("-dm", "[" * 50_000, "line 1: this "),
        ("-lm", "Block:\n  a: b\nOther: c", "line 3: expected the children of Other"),
        ("-am", "- ms_api: a\n  pt_apy: b", "line 2: unknown key 'pt_apy'. Did you mean 'pt_api'?"),
        ("-am", "- {ms_api: a, pt_api: b}\n- ms_api: a", "line 2: this entry has no `pt_api`"),
        ("-am", "ms_api: a\npt_api: b\nms_args: [0, 1]\npt_args: [0]", "line 4: `ms_args` has 2 items"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_its_line_and_the_reason(compare_dumps, tmp_path, flag, text, message):
    twins(tmp_path / "target"), twins(tmp_path / "golden")
    (tmp_path / "map.yaml").write_text(text)
    assert f"map.yaml, {message}" in compare_dumps(flag, "map.yaml", status=2).err


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("-cm", "\nblock.left.0.Wave: block.rite.0.Wave", "the golden run has no module 'block.rite.0.Wave'. Did you"),
        ("-lm", "Block:\n  left: rite", "the golden run has no module 'block.rite.0'"),
        ("-lm", "Blok:\n  left: right", "no Blok of the target run calls a child 'left'"),
        ("-am", "\n{ms_api: Torch.frist, pt_api: Torch.first}", "the target run has no API 'Torch.frist'. Did you"),
        ("-dm", f"\n{LEFT}: {RIGHT}1", "the golden run has no row"),
    ],
)
def test_a_line_without_effect_is_told(compare_dumps, tmp_path, flag, text, message):
    twins(tmp_path / "target"), twins(tmp_path / "golden")
    (tmp_path / "map.yaml").write_text(text)
    assert f"map.yaml, line 2 has no effect: {message}" in compare_dumps(flag, "map.yaml").out


WORDS = [
    *"\n|\n  |: |:|- |[|]|{|}|, |&a |*a |? |'|\"|!!python/name:os.system |---\n|#|\t|\0|.|0|~".split("|"),
    *("ms_api", "pt_api", "ms_args", "pt_args", "Torch.first", "Block", "TopLayer", "left", "block", LEFT, RIGHT),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    twins(folder / "target"), twins(folder / "golden")
    return folder


@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join), st.sampled_from(["data", "cell", "layer", "api"]))
def test_any_text_gives_a_verdict_or_a_message_that_names_the_file(runs, text, kind):
    (runs / "map.yaml").write_text(text)
    try:
        assert compare(runs / "target", runs / "golden", **{f"{kind}_mapping": runs / "map.yaml"}).coverage.paired
    except MsprobeError as error:
        assert "map.yaml" in str(error)
