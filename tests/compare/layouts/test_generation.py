"""Generation against scoring: dumps of real vLLM, and live models."""

import tarfile

import numpy as np
import pytest
import torch

from benchmarks.engines.cases import miss
from benchmarks.layouts.engine import tiny_model
from msprobe import compare, compare_models
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.conftest import ROOT

ARCHIVE = ROOT / "tests/data/vllm.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    STORED = sorted({name.rpartition("/target")[0] for name in archive.getnames() if "/target" in name})
PROMPTS = torch.tensor([[101, 57, 230, 18, 99], [45, 388, 61, 402, 77]])


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return folder


@pytest.mark.parametrize("case", STORED)
def test_vllm_gets_the_right_verdict(case, vllm):
    assert miss(case.partition("/")[2], compare(vllm / case / "target", vllm / case / "golden")) == ""


@pytest.mark.parametrize(("temperature", "rules"), [(0.5, []), (1.0, ["temperature"])])
def test_live_generation_is_held_to_its_scoring(temperature, rules):
    made = {}

    def generate(model, prompts):
        options = {"temperature": 0.5, "top_k": 0, "max_new_tokens": 4, "eos_token_id": None}
        output = model.generate(prompts, do_sample=True, output_scores=True, return_dict_in_generate=True, **options)
        made["text"] = output.sequences
        made["old"] = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
        return made["old"]

    def score(model, prompts):
        logits = model(made["text"]).logits[:, 4:-1] / temperature
        made["new"] = logits.log_softmax(-1).gather(-1, made["text"][:, 5:, None])[..., 0]
        return made["new"]

    model = tiny_model("llama")
    result = compare_models(model, tiny_model("llama"), PROMPTS, call=(generate, score))
    assert (result.verdict, [cause.rule for cause in result.causes]) == ("diverged" if rules else "close", rules)
    logs = (made["new"] - made["old"]).detach().double().numpy()
    expected = {"error": abs(logs).max(), "tokens": 8, "kl": np.mean(np.expm1(logs) - logs)}
    expected |= {"min_ratio": np.exp(logs.min()), "max_ratio": np.exp(logs.max())}
    found = result.details["results"]["log_probs"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_dump_keeps_no_row_of_probabilities(tmp_path):
    model = tiny_model("llama")
    with PrecisionDebugger(dump_path=str(tmp_path), level="L0", model=model):
        probabilities = model(PROMPTS.repeat(60, 1)).logits.softmax(-1)
        probabilities[0, -1].gather(0, torch.arange(500))
        probabilities.gather(-1, PROMPTS.repeat(60, 1)[..., None])
    calls = read_dump(find_dumps(tmp_path)[0].path).calls
    assert [len(call.form.picked) for call in calls if call.form.picked] == [600]


def _held_to_scoring(text, score_logits, scorer=None):
    """Decode `text` after its first five tokens, and score it. Gives the result and the true log-ratios."""
    made = {}

    def generate(model, prompts):
        cache, chosen = None, []
        for start, stop in zip([0, *range(5, text.shape[1])], range(5, text.shape[1])):
            output = model(text[:, start:stop], past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            chosen.append((output.logits[:, -1] / 0.5).log_softmax(-1).gather(-1, text[:, stop, None]))
        made["old"] = torch.cat(chosen, 1)
        return made["old"]

    def score(model, prompts):
        flipped = text.flip(0)
        made["new"] = score_logits(model(flipped).logits[:, 4:-1]).gather(-1, flipped[:, 5:, None])[..., 0].flip(0)
        return made["new"]

    result = compare_models(tiny_model("llama"), scorer or tiny_model("llama"), PROMPTS, call=(generate, score))
    return result, (made["new"] - made["old"]).detach().double().numpy()


def _assert_figures(result, logs):
    found = result.details["results"]["log_probs"]
    expected = np.exp(logs.min()), np.exp(logs.max()), np.mean(np.expm1(logs) - logs)
    assert (found["min_ratio"], found["max_ratio"], found["kl"]) == pytest.approx(expected, rel=1e-4)


def test_samples_of_one_prompt_keep_their_own_log_probs():
    endings = torch.tensor([[70, 200 + 9 * row, 300 + row, 30 + row] for row in range(6)])
    scorer = tiny_model("llama")
    with torch.no_grad():
        scorer.lm_head.weight.copy_(scorer.lm_head.weight.roll(1, 0))
    text = torch.cat([PROMPTS[:1].repeat(6, 1), endings], 1)
    _assert_figures(*_held_to_scoring(text, lambda logits: (logits / 0.5).log_softmax(-1), scorer))


def test_a_temperature_after_the_softmax_is_named_and_measured():
    result, logs = _held_to_scoring(torch.cat([PROMPTS, PROMPTS + 1], 1), lambda logits: logits.log_softmax(-1) / 0.5)
    assert [cause.rule for cause in result.causes] == ["temperature"]
    assert "does not divide its logits by the temperature of 0.5 before the softmax" in str(result)
    _assert_figures(result, logs)
