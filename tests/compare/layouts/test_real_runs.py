"""A sample of the benchmark, on real gloo processes, and what users do with such dumps."""

import gc
import json
import shutil

import pytest
from distributed import LocalCluster

from benchmarks.layouts import cases
from benchmarks.layouts.scoring import mislabelled, miss
from msprobe import MsprobeError, compare
from msprobe_core.compare.rules.layout import explain, parallel, tokens
from msprobe_core.dump.records import Call
from msprobe_core.workflow import worker
from tests.workflow.conftest import command  # noqa: F401

DATA_PARALLEL, TENSOR_PARALLEL = "finetune model=bert dp=2", "finetune model=llama tp=2"
PIPELINE = "train tp=2 pp=2 micro=2 no_reduction=layers.3.attn.out"
ON_ONE_RANK = [f"train dp=2 ddp {fault}=1" for fault in ("rate", "weighted", "smoothed")]
ON_ONE_RANK.append("train tp=2 inline output_on_rank_1=layers.1.mlp.out")
SAMPLE = {
    "train": ["train tp=2 sp", "train tp=2 scaled=embed", "train dp=2 ddp same_data", PIPELINE, *ON_ONE_RANK],
    "train fused": ["train"],
    "serve": ["serve engine fused"],
    "engine": [
        *("engine served packed prefix", "engine served forward", "engine continuous", "engine served prefix=wrong"),
        *("engine served scaled=model.layers.1.self_attn.attn", "engine served scaled=logits_processor"),
        *("engine served wrong_rows", "engine continuous scaled=lm_head"),
    ],
    "engine one": ["engine served one prefill"],
    "engine model=qwen3": ["engine served model=qwen3 packed"],
    "rollout reports scores=entropy": ["rollout reports"],
    "rollout reports scores=gather unshifted": ["rollout reports"],
    "rollout reports scores=index rolled": ["rollout reports"],
    "rollout scores=entropy temperature=0.25": ["rollout"],
    "rollout top_p=0.8 scores=logsumexp": ["rollout top_p=0.8"],
    "generate padded=right": [
        *("generate generated samples", "generate chunks step_each", "generate chunks stale_slot"),
        *("generate chunks position_offset", "generate generated no_mask", "generate packed no_restart"),
    ],
    "finetune model=bert": [DATA_PARALLEL, f"{DATA_PARALLEL} scaled=bert.pooler"],
    "finetune model=llama": [TENSOR_PARALLEL, "finetune model=llama micro=2 mean_of_means"],
    "megatron_gpt gated": ["megatron_gpt gated tp=2"],
}
CASES = [case for case in cases.HEALTHY + cases.FAULTS if case.target in SAMPLE.get(case.golden, ())]
# Each rule with a fault that it must name, and a fault of the same tensor or kind that it must not.
_BIAS, _TWICE = "train tp=2 bias_everywhere=layers.1.attn.out", "train tp=2 reduces_twice=layers.2.mlp.out"
_SWAPPED, _ONE_COPY = "train tp=2 shards_swapped=layers.1.mlp.up", "train tp=2 scaled_on_rank_1=layers.2.norm1"
_SUMMED, _MEANS = "train dp=2 sums", "finetune model=llama micro=2 mean_of_means"
_PARTIAL = "train tp=2 no_reduction=layers.1.mlp.out"
_SLOT, _OFFSET = "generate chunks stale_slot", "generate chunks position_offset"
_PADDING, _PACKED = "generate generated no_mask", "generate packed no_restart"
LOOKALIKES = [
    (parallel.missing_reduction, _PARTIAL, _ONE_COPY),
    (parallel.bias_on_every_rank, _BIAS, _TWICE),
    (parallel.wrong_reduction, _TWICE, _BIAS),
    (parallel.wrong_reduction, "train tp=2 averages=layers.3.mlp.out", _PARTIAL),
    (parallel.wrong_reduction, _SUMMED, "train dp=2 ddp weighted=1"),
    (parallel.shard_order, _SWAPPED, "train tp=2 scaled=embed"),
    (parallel.mean_of_means, _MEANS, "train dp=2 ddp weighted=1"),
    (parallel.other_loss, "train dp=2 ddp smoothed=1", _SUMMED),
    (parallel.loss_weight, "train dp=2 ddp weighted=1", _SUMMED),
    (parallel.local_clipping, "train clips=locally tp=2", _SUMMED),
    (parallel.replicas_disagree, _ONE_COPY, _TWICE),
    (tokens.position_offset, _OFFSET, _SLOT),
    (tokens.padding_attended, _PADDING, _SLOT),
    (tokens.packing, _PACKED, _PADDING),
    (tokens.cache, _SLOT, _PADDING),
]
FAULTS = {case.target: case for case in reversed(cases.FAULTS)}
SOUND_PIPELINE, FAULTY_PIPELINE = "train tp=2 pp=2", "train tp=2 pp=2 scaled_on_rank_1=layers.1.attn.k"
RUNS = [
    *(text for case in CASES for text in case[:2]),
    *(text for _, *faults in LOOKALIKES for fault in faults for text in FAULTS[fault][:2]),
    "generate generated other_data",
    SOUND_PIPELINE,
    FAULTY_PIPELINE,
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.target)
def test_the_verdict_is_right(case, recorded):
    target, golden = recorded(case.target), recorded(case.golden)
    assert mislabelled(case, target, golden) == ""
    assert miss(case, compare(target / "dump", golden / "dump")) == ""


@pytest.mark.parametrize(("rule", "own", "lookalike"), LOOKALIKES)
def test_a_rule_that_is_asked_alone_names_its_own_fault_only(rule, own, lookalike, recorded, monkeypatch):
    answers = []
    monkeypatch.setattr(explain, "RULES", [lambda blamed: answers.append(rule(blamed))])

    def named(text):
        answers.clear()
        compare(*(recorded(run) / "dump" for run in FAULTS[text][:2]), workers=1)
        assert answers
        return {reason.rule for reason in answers if reason}

    assert named(own) == {FAULTS[own].rule}
    assert not named(lookalike)


def test_the_sample_is_in_the_benchmark():
    assert len(CASES) == sum(map(len, SAMPLE.values()))


def test_in_one_layout_the_ranks_that_only_receive_a_difference_are_not_blamed(recorded):
    causes = compare(recorded(FAULTY_PIPELINE) / "dump", recorded(SOUND_PIPELINE) / "dump").causes
    assert [(cause.rank, cause.module) for cause in causes] == [(1, "layers.1.attn.k")]


def test_no_row_or_rank_is_named_for_a_table_whose_rows_are_not_recorded(recorded):
    cause = compare(recorded("train tp=2 scaled=embed") / "dump", recorded("train") / "dump").causes[0]
    assert "row_index" not in cause.evidence
    assert (cause.evidence["ranks"], cause.evidence["at_fault"]) == ([0, 1], "one of these")


@pytest.fixture
def copies(recorded, tmp_path):
    """A run and its golden one as `target` and `golden` in the test's folder."""

    def copy(text):
        golden = next(case.golden for case in CASES if case.target == text)
        pairs = (text, "target"), (golden, "golden")
        return [shutil.copytree(recorded(one) / "dump", tmp_path / name) for one, name in pairs]

    return copy


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_the_command_states_the_layout_and_the_page_leads_to_the_merged_model(copies, command, tmp_path):  # noqa: F811
    copies(PIPELINE)
    peer = "--rank_size 4 1 --tp 2 1 --pp 2 1 --vpp 1 1 --order tp-pp".split()
    said = command("graph_visualize", "-tp", "target", "-gp", "golden", "-o", "out", *peer).out
    assert "layers.3.attn.out (forward, step 0, rank 2)" in said
    assert (
        "tensor parallel 2 \N{MULTIPLICATION SIGN} pipeline parallel 2 (2 micro-batches), against one process" in said
    )
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert verdict["causes"][0]["evidence"]["rank_record"] == "Module.layers.1.attn.out.RowParallelLinear.forward.0"
    assert "#step=0&amp;rank=0&amp;call=Module.layers.3.Layer.forward.0" in (tmp_path / "out/report.html").read_text()
    (table,) = (tmp_path / "out").glob("compare_result*.csv")
    assert "error: the 2 ranks hold partial sums" in table.read_text()


def test_a_mapping_corrects_the_order_of_the_ranks(copies, command, tmp_path):  # noqa: F811
    target, golden = copies(TENSOR_PARALLEL)
    for old, new in ((0, 2), (1, 0), (2, 1)):
        (target / f"step0/rank{old}").rename(target / f"step0/rank{new}")
    arguments = "compare -tp target -gp golden --consistent_check --backend megatron".split()
    assert "shard_order" in command(*arguments, "--write_mapping", "pairs.yaml").out
    mapping = tmp_path / "pairs.yaml"
    mapping.write_text(mapping.read_text().replace("target: [0, 1]", "target: [1, 0]"))
    result = compare(target, golden, data_mapping=mapping)
    assert (result.verdict, result.details.notes) == ("close", [])
    mapping.write_text("layout: {target: [0, 5]}")
    with pytest.raises(MsprobeError, match=r"lists \[0, 5\] for the target run, which has ranks \[0, 1\]"):
        compare(target, golden, data_mapping=mapping)


@pytest.mark.parametrize("text", [DATA_PARALLEL, TENSOR_PARALLEL])
def test_a_missing_rank_is_inconclusive(text, copies):
    target, golden = copies(text)
    selected = compare(target, golden, ranks=0)
    shutil.rmtree(target / "step0/rank1")
    for result in (selected, compare(target, golden)):
        assert result.verdict == "inconclusive"
        assert "the target run lacks rank 1" in result.details.notes[0]


def test_the_ranks_that_are_there_are_still_searched(copies):
    target, golden = copies(f"{DATA_PARALLEL} scaled=bert.pooler")
    shutil.rmtree(target / "step0/rank0")
    cause = compare(target, golden).causes[0]
    assert (cause.module, cause.rank) == ("module.bert.pooler", 1)


@pytest.mark.parametrize(("ranks", "note"), [([1], "no optimizer step on rank 1"), ([0, 1], "after their reduction")])
def test_a_rank_without_an_update_is_inconclusive(ranks, note, copies):
    target, golden = copies(DATA_PARALLEL)
    for rank in ranks:
        edit(target / f"step0/rank{rank}/dump.json", lambda dump: dump["frames"].pop("Optimizer.SGD.step.0"))
    result = compare(target, golden)
    assert result.verdict == "inconclusive"
    assert note in result.details.notes[0]


def test_dumps_without_sketches_are_inconclusive(copies, tmp_path):
    target, golden = copies(DATA_PARALLEL)
    (target / "step0/rank1/sketches.bin").unlink()
    result = compare(target, golden, tmp_path / "out")
    assert result.verdict == "inconclusive"
    assert "without row sketches" in result.details.notes[0]
    assert (tmp_path / "out/report.html").exists()


def test_other_data_is_inconclusive(recorded):
    result = compare(recorded("generate generated other_data") / "dump", recorded("generate padded=right") / "dump")
    assert result.verdict == "inconclusive"
    assert "give both the same data" in result.details.notes[0]


def test_decoding_that_is_cut_short_is_inconclusive(copies):
    target, golden = copies("generate chunks step_each")
    for step in (3, 4, 5):
        shutil.rmtree(target / f"step{step}")
    assert compare(target, golden).verdict == "inconclusive"


def test_a_worker_holds_the_records_of_one_rank_at_a_time(copies, monkeypatch):
    target, golden = copies(DATA_PARALLEL)
    held, read = [], worker.read_dump

    def counting(*arguments):
        held.append(sum(type(one) is Call for one in gc.get_objects()))
        return read(*arguments)

    gc.collect()
    monkeypatch.setattr(worker, "read_dump", counting)
    compare(target, golden, workers=1)
    assert len(held) == 2 + 2 + 1
    assert max(held) - held[0] <= len(read(target / "step0/rank0/dump.json").calls)


def test_dask_gives_the_same_verdict(copies):
    target, golden = copies(f"{DATA_PARALLEL} scaled=bert.pooler")
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        assert compare(target, golden, scheduler=cluster.scheduler_address).details == compare(target, golden).details
