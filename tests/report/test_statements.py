"""That what a page states is true of the runs, and that a reader can find it. In Chromium."""

import json
import re
import shutil

import pytest

from msprobe import compare
from msprobe_core.cli import main
from tests.report import built
from tests.report.browser import barriers
from tests.report.reading import figures, rows, selected, words

# The texts that the chart draws on its canvas, with their places.
CHART_TEXTS = """() => {
    const [pen, texts] = [document.querySelector("#chart canvas").getContext("2d"), []];
    pen.fillText = (text, x, y) => texts.push([String(text), x, y]);
    dispatchEvent(new Event("themechange"));
    return texts;
}"""


def test_the_worst_elements_of_a_large_tensor_are_all_found(report, tmp_path):
    errors = {(0, 1, 5): 500, (0, 2099, 2047): -400, (0, 1000, 0): 3} | {(0, 7 + 2 * row, 9): 1 for row in range(4)}
    target = built.one_layer(tmp_path / "target", (1, 2100, 2048), errors)
    page = report(target, built.one_layer(tmp_path / "golden", (1, 2100, 2048), {}))
    assert words(page, ".cause .tally").startswith("7 of 4,300,800 elements are wrong")
    assert page.locator(".cause .worst tbody tr").count() == 5
    page.click(".cause button:text-is('List all 7')")
    listed = [figures(row) for row in page.locator(".cause .worst tbody tr").all_inner_texts()]
    assert {tuple(row[:3]): row[-1] for row in listed} == errors
    assert [row[-1] for row in listed[:3]] == [500, -400, 3]
    assert "differs in 7 rows" in words(page, ".cause h2")
    assert "7 of 2,100 rows depart" in words(page, ".cause .departure")


def test_a_card_says_why_it_lacks_a_picture_and_what_its_bound_is_made_of(explore, decoders):
    page = explore(path := decoders("spoilt"))
    assert "it needs the saved tensors of the task tensor" in words(page, ".lacking")
    evidence = json.loads(path.with_name("verdict.json").read_text())["causes"][0]["evidence"]
    assert re.findall(r"[a-z]{5,}(?= \d)", words(page, ".terms").lower()) == ["bound", *evidence["terms"]]
    assert figures(words(page, ".terms")) == pytest.approx([evidence["bound"], *evidence["terms"].values()], rel=0.05)


def test_a_page_without_a_cause_has_pictures(explore, decoders):
    page = explore(decoders("bfloat16 tensor", "tensor"), "#call=blocks.1.up")
    assert words(page, "#verdict") == "≈ Close"
    assert re.fullmatch(r"position \d+ of sequence \d: error .*", words(page, "#output-pictures .row-errors output"))
    assert "Functional.linear.2.forward.output.0" in words(page, "#details .row-errors figcaption")
    assert "of shape [2, 12, 16]" in words(page, "#details .elements figcaption")
    assert "wrong" not in words(page, "#details")
    assert barriers(page, within="#output-pictures, #details") == []
    page = explore(decoders("bfloat16"), "#call=blocks.1.up")
    assert words(page, "#details .row-errors h3") == "The error of each token"


def test_a_fault_that_acts_again_is_not_called_inherited(explore, trained):
    page = explore(trained / "report.html", "#step=2")
    assert words(page, "h1") == "The difference starts in blocks.1.norm in step 1"
    assert selected(page) == "blocks.1.norm › layer_norm"
    assert "It was first blamed in step 1, and acts again here." in words(page, "#details")
    assert "inherited" not in words(page, "#details")
    cells = [text.split() for text in page.locator("#grid button").all_inner_texts()]
    assert [cell[0] for cell in cells] == ["=", "◆", "◇"]
    parts = json.loads((trained / "verdict.json").read_text())["parts"]
    largest = [max(result["error"] for result in part["results"].values()) for part in parts]
    assert figures(" ".join(cell[-1] for cell in cells)) == pytest.approx(largest, rel=0.05)


def test_the_optimizers_ops_are_folded(explore, trained):
    page = explore(trained / "report.html")

    def optimizers_share():
        (left,) = (x for text, x, _ in page.evaluate(CHART_TEXTS) if text == "Optimizer")
        return 1 - left / page.locator("#chart canvas").bounding_box()["width"]

    assert optimizers_share() < 0.15
    assert rows(page)[-1].startswith("Adam")
    page.click("#fold")
    assert optimizers_share() > 0.4


def test_a_title_is_found_as_it_is_shown(explore, trained):
    page = explore(trained / "report.html")
    for title in ("blocks.2.mix › linear", "blocks.2"):
        page.fill("#search", title)
        page.keyboard.press("Enter")
        assert selected(page) == title


@pytest.mark.parametrize("width", [390, 600])
def test_a_narrow_page_keeps_names_and_numbers_apart(report, runs, width):
    page = report(runs / "golden", runs / "nan", size=(width, 800))
    cut = "(cells) => cells.filter((cell) => cell.scrollWidth > cell.clientWidth).map((cell) => cell.innerText)"
    assert any(row.startswith("log only in golden") for row in rows(page))
    page.fill("#search", "blocks.0.norm › layer_norm")
    page.keyboard.press("Enter")
    assert page.locator(".row > :first-child, .values td, .values").evaluate_all(cut) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_chart_of_one_run_reaches_its_largest_value(explore, tmp_path):
    assert main(["graph_visualize", "-tp", str(built.growing(tmp_path / "dump")), "-o", str(tmp_path)]) == 0
    page = explore(tmp_path / "report.html", "#step=2&call=layers.0")
    assert figures(" ".join(page.locator("#grid small").all_inner_texts())) == [1.5e18, 1.5e24, 1.5e30]
    assert max(float(text) for text, *_ in page.evaluate(CHART_TEXTS) if text.startswith("1e")) >= 1e28
    heights = []
    for _ in range(5):
        page.press("#chart canvas", "ArrowRight")
        heights.append(page.locator("#tooltip").bounding_box()["y"])
    assert heights == sorted(set(heights), reverse=True)


def test_overflow_check_writes_the_page_and_names_the_same_phase(explore, tmp_path, capsys):
    from tests.report.runs import record_nan_in_adam

    record_nan_in_adam(tmp_path / "dump")
    assert main(["overflow_check", "-i", str(tmp_path / "dump"), "-o", str(tmp_path)]) == 0
    assert "(optimizer, step 0, rank 0)" in capsys.readouterr().out
    assert words(explore(tmp_path / "report.html"), ".cause summary .hint") == "optimizer"


def test_one_run_keeps_a_comparisons_page_and_clears_no_incomplete_dump(explore, tmp_path):
    dump = built.growing(tmp_path / "dump", steps=1)
    compare(dump, dump, tmp_path / "out", workers=1)
    before = (tmp_path / "out" / "report.html").read_bytes()
    file = next(dump.rglob("dump.json"))
    file.write_text(re.sub(r'"complete": ?true', '"complete":false', file.read_text()))
    assert main(["overflow_check", "-i", str(dump), "-o", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out" / "report.html").read_bytes() == before
    page = explore(tmp_path / "out" / "one_run.html")
    assert words(page, "#verdict") == "? Inconclusive"
    assert "incomplete" in words(page, "#doubts")


def test_a_merged_page_speaks_of_the_ranks_as_they_were_recorded(report, explore, tmp_path):
    from benchmarks.layouts.runs import Run, record

    record(runs := [Run("train dp=2 scaled_on_rank_1=layers.3.mlp.up"), Run("train")], tmp_path, "mix")
    target, golden = (run.folder(tmp_path, "mix") / "dump" for run in runs)
    for dump in (target, golden):
        shutil.copytree(dump / "step0", dump / "step6")
    report(target, golden)
    page = explore(tmp_path / "out" / "report.html", "#step=6&rank=1")
    assert words(page, "h1") == "The difference starts in layers.3.mlp.up on rank 1 in step 0"
    assert words(page, "#layout tbody") == "Target Data parallel 2 rank 0 ◆ rank 1 Golden One process"
    assert (words(page, "#overview .place"), page.is_hidden("#lacking")) == ("step 6, all ranks", True)
    assert page.get_attribute("#grid button", "title").startswith("Step 0, all ranks: holds a cause")
    assert words(page, ".masthead").count("level mix") == 2
    page.click(".way a:has-text('layers.3')")
    page.wait_for_selector("#details h2:text-is('layers.3')")

    shutil.rmtree(target / "step0" / "rank1")
    shutil.rmtree(target / "step6")
    page = report(target, golden)
    assert words(page, "#layout tbody").startswith("Target 1 of 2 ranks")
    assert "lacks rank 1: record and compare every rank" in words(page, "#doubts")


def test_log_probabilities_are_shown_by_token(explore, tmp_path):
    from tests.report.decoder import decode_and_score

    sampled, scored = decode_and_score(tmp_path)
    page = explore(tmp_path / "report.html")
    assert "Error of the log-probabilities" in words(page, "#results")
    sequence, step = divmod(int((sampled - scored).abs().argmax()), sampled.shape[1])
    expected = [step + 3, sequence, sampled[sequence, step].item(), scored[sequence, step].item()]
    assert figures(words(page, "#log-probs output"))[:4] == pytest.approx(expected, abs=1e-4)
    assert words(page, "#log-probs .tally").startswith("8 of 8 tokens are wrong")
