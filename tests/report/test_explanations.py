"""What the page says of causes, layers and layouts, in Chromium."""

import copy
import csv
import json
import re

import pytest
import torch

from msprobe import compare, compare_models
from msprobe_core.cli import main
from tests.report.browser import barriers
from tests.report.reading import figures, rows, section, selected, words


def verdict_of(path):
    return json.loads(path.with_name("verdict.json").read_text())


def test_the_heat_map_names_the_token_and_the_channel(explore, decoders):
    page = explore(decoders("spoilt tensor", "tensor"))
    index, target, golden, difference = page.locator(".cause .worst tbody tr").first.locator("td").all_inner_texts()
    assert (index, difference) == ("[1, 9, 3]", "2")
    assert figures(target)[0] - figures(golden)[0] == pytest.approx(2, abs=1e-4)
    assert page.locator(".cause .elements .of-rows span").all_inner_texts() == [
        "0, 0",
        "0, 4",
        "0, 8",
        "1, 0",
        "1, 4",
        "1, 8",
    ]
    assert figures(words(page, ".cause .elements .of-columns")) == list(range(0, 16, 2))
    page.focus(".cause .elements .map")
    assert words(page, ".cause .elements output") == f"[1, 9, 3]: target {target}, golden {golden}, difference 2"
    page.keyboard.press("ArrowUp")
    assert re.fullmatch(r"\[1, 8, 3\].*difference 0\.5", words(page, ".cause .elements output"))
    box = page.locator(".cause .elements .map").bounding_box()
    page.hover(".cause .elements .map", position={"x": box["width"] * 10.5 / 16, "y": box["height"] * 2.5 / 24})
    assert re.fullmatch(r"\[0, 2, 10\].*difference 0", words(page, ".cause .elements output"))


def test_statistics_show_the_first_token_that_departs(explore, decoders):
    page = explore(decoders("spoilt"))
    assert words(page, ".cause .departure") == "It first departs at position 5 of sequence 1. 7 of 24 tokens depart."
    assert words(page, ".cause .row-errors output").startswith("position 9 of sequence 1: error 0.")
    page.focus(".cause .row-errors .map")
    page.keyboard.press("ArrowUp")
    assert words(page, ".cause .row-errors output") == "position 9 of sequence 0: error 0"
    assert page.locator(".cause .elements").count() == 0

    # The blamed op has no partner, and nothing stands in its place.
    assert words(page, ".cause > .sides tr:has-text('Call') > :last-child") == "No such call"
    assert words(page, ".cause > .sides tr:has-text('Source') > :last-child") == "–"
    # So its errors are those of a later tensor, which the details name.
    assert words(page, "#details .errors").startswith(words(page, ".cause .errors"))
    assert "Module.blocks.1.up.Linear.forward.0.output.0, where the difference first" in words(page, "#details .errors")


def test_three_causes_and_what_follows_from_each(explore, decoders):
    page = explore(path := decoders("three tensor", "tensor"))
    page.evaluate("() => document.querySelectorAll('details').forEach((one) => { one.open = true; })")
    assert page.locator(".rule").all_inner_texts() == [cause["rule"] for cause in verdict_of(path)["causes"]]
    first, second, third = (page.locator(".cause").nth(place) for place in range(3))
    assert "Not confirmed" in first.inner_text()
    assert first.locator(".evidence tr:has-text('eps') td").inner_text() == "[0.01, 1e−5]"
    assert "No such call. In its place: Torch.tanh.1.forward" in second.inner_text()
    assert second.locator("pre").all_inner_texts() == [
        f"return x + self.down(torch.{op}(hidden))" for op in ("sigmoid", "tanh")
    ]
    assert third.locator(".departure").inner_text() == "It first departs at row [5]. 1 of 16 rows departs."

    for search, numbers in [("0.down module", "(1)"), ("1.down module", "(1,2)"), ("softmax", "(1–3)")]:
        page.fill("#search", search)
        assert words(page, ".row:not(.around) > :nth-child(3) small") == numbers
    page.press("#search", "Enter")
    assert "Output: a consequence of causes 1, 2, and 3." in words(page, "#details")
    assert section(page, "Its output follows from").locator("a").count() == 3
    second.locator("text=Show what follows").click()
    page.wait_for_selector("[data-filter=from-2][aria-pressed=true]")
    assert selected(page) == "blocks.1 › sigmoid"
    page.fill("#search", "down module")
    assert [row.split()[0] for row in rows(page)] == ["Decoder", "blocks", "1", "down", "2", "down"]
    page.fill("#search", "norm")
    assert barriers(page) == []


def test_the_blamed_module_does_not_inherit_its_error(explore, decoders):
    page = explore(decoders("three tensor", "tensor"), "#call=blocks.0.norm")
    assert selected(page) == "blocks.0.norm"
    assert "A cause lies inside it, in blocks.0.norm › layer_norm: (1) eps is 0.01" in words(page, "#details")
    assert "Output: from a cause inside the call." in words(page, "#details")
    assert "inherited" not in words(page, "#details")


def test_a_healthy_bfloat16_run_ranks_its_layers(explore, decoders):
    page = explore(path := decoders("bfloat16"))
    verdict = verdict_of(path)
    assert words(page, "#verdict") == "≈ Close"
    assert words(page, "#setups") == "The target computes in bfloat16, and the golden run in float32."
    assert page.locator("#results dt").all_inner_texts() == [f"Error of the {kind}" for kind in verdict["results"]]
    for text, result in zip(page.locator("#results dd").all_inner_texts(), verdict["results"].values()):
        assert figures(text) == pytest.approx([result["error"], result["bound"]], rel=0.05)
    assert {"loss", "gradients"} <= verdict["results"].keys()
    paired = verdict["coverage"]["paired"]
    assert f"Compared {paired} records of calls and their gradients" in words(page, ".hero")
    assert re.fullmatch(rf"\d+ calls \({paired} paired records\)", words(page, "#matches"))

    def column(place):
        return page.locator(f"#layers tbody td:nth-child({place})").all_inner_texts()

    layers = list(csv.DictReader(path.with_name("layers.csv").read_text().splitlines()))
    assert column(1) == [layer["module"] or "the root" for layer in layers]
    assert figures(" ".join(column(3))) == pytest.approx([float(layer["own_error"]) for layer in layers], rel=0.05)
    for is_reversed in (True, False):
        page.click("#layers th:has-text('Accumulated error') button")
        errors = figures(" ".join(column(4)))
        assert errors == sorted(errors, reverse=is_reversed) and errors[0] != errors[-1]
    page.click("#layers th:has-text('Module') button")
    assert column(1)[:3] == ["the root", "blocks", "blocks.0"]
    page.click("#layers a:has-text('blocks.2.up')")
    page.wait_for_selector("#details h2:text-is('blocks.2.up')")


def test_a_mask_is_explained(explore, decoders, tmp_path):
    path = decoders("bfloat16")
    assert main(["graph_visualize", "-tp", str(path.parent.parent / "plain"), "-o", str(tmp_path)]) == 0
    for page_path in (path, tmp_path / "report.html"):
        page = explore(page_path, "#call=Tensor.masked_fill.0.forward")
        assert "It holds −Inf in 132 places. A mask fills" in words(page, "#details")
        assert "Inf" not in words(page, "#tree") + words(page, "#legend")


def test_an_experiment_shows_own_and_accumulated_errors(explore, tmp_path):
    from tests.report.decoder import TOKENS, build

    result = compare_models(build("three"), build("plain"), (TOKENS,), out=tmp_path)
    page = explore(tmp_path / "report.html")
    assert "✓ Confirmed on the golden inputs" in words(page, ".cause")
    assert words(page, ".subject").startswith("Target Decoder PyTorch") and "msprobe-" not in words(page, ".subject")
    assert "measured on the golden inputs" in words(page, "#layers")
    worst = page.locator("#layers tbody a").all_inner_texts()[:3]
    assert sorted(worst) == ["blocks.0.norm", "blocks.1", "blocks.2.down"]
    assert words(page, ".columns").startswith("Target Golden Own error Accumulated error")
    layers = result.layers().set_index("module")
    assert layers.loc["", "own_error"] == 0 < layers.loc["", "accumulated_error"]
    for module in ("", "blocks.1"):
        page = explore(tmp_path / "report.html", f"#call={module or '.'}")
        expected = pytest.approx(list(layers.loc[module, ["own_error", "accumulated_error"]]), rel=0.05)
        assert figures(words(page, "#details .figures"))[:2] == expected
        assert figures(" ".join(rows(page, ".row[aria-selected=true] > :nth-child(n + 3)")[:2])) == expected
        assert "Output: equal" not in words(page, "#details")


def test_a_quantised_model_shows_its_format_its_effects_and_its_plan(explore, tmp_path):
    torch.manual_seed(0)
    golden = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    target = copy.deepcopy(golden)
    for layer in target:
        step = layer.weight.data.abs().amax(1, keepdim=True) / 7
        layer.weight.data = (layer.weight.data / step).round() * step
    result = compare_models(target, golden, (torch.randn(16, 64),), out=tmp_path)
    result.precision_plan(1e-6)
    plan = result.precision_plan(0.08)
    page = explore(tmp_path / "report.html", "#call=1")
    assert words(page, "h1") == "The runs differ only by rounding and quantisation"
    assert "int4" in result.details.quantisation() in words(page, "#setups")
    effects = result.layers().set_index("module")["effect"]
    assert figures(words(page, "#details .figures"))[2] == pytest.approx(effects["1"], rel=0.05)
    assert rows(page, "#layers th")[2:5] == ["Own error", "Accumulated error", "Effect"]
    assert "within what its quantisation explains" in words(page, "#details .finding")
    assert "int4" in words(page, "#layers tbody tr")
    assert words(page, "#plan pre") == f"modules = {json.dumps(plan.modules)}"
    shown = figures(" ".join(rows(page, "#plan td:last-child")))
    assert shown == pytest.approx([step.error for step in plan.steps], rel=0.05)
    assert barriers(page, within="#plan, #layers") == []


def test_a_stated_tolerance_is_not_called_rounding(explore, tmp_path):
    from tests.report.decoder import TOKENS, build

    target = build("plain")
    target.blocks[0].norm.eps = 1e-3
    result = compare_models(target, build("plain"), (TOKENS,), max_error=0.1)
    (tmp_path / "report.html").write_text(result.report().html, encoding="utf-8")
    page = explore(tmp_path / "report.html")
    assert words(page, "#verdict") == "≈ Close"
    assert words(page, "h1").endswith("more than rounding, but the results are within max_error=0.1")
    assert words(page, "#accepted + .cause h2").startswith("eps is 0.001")


@pytest.fixture
def merged(explore, tmp_path):
    from benchmarks.layouts.runs import Run, record

    def open_(*texts):
        record(runs := list(map(Run, texts)), tmp_path, "L0")
        compare(*(run.folder(tmp_path, "L0") / "dump" for run in runs), tmp_path / "out", workers=1)
        return explore(tmp_path / "out" / "report.html")

    return open_


def test_decoding_shows_the_first_position_that_reads_the_cache(merged):
    page = merged("serve engine wrong_slot=layers.2.attn", "serve")
    assert "decoding" in words(page, "#layout")
    assert words(page, ".cause .departure").startswith("It first departs at position 3 of sequence 1.")
    assert "position 3 of sequence 1" in words(page, ".cause h2")
