"""report.html of a comparison, driven in Chromium. `open_page` fails a test on a console error or a request."""

import json
import math

import pytest

from msprobe_core.report.html import excerpts
from msprobe_core.workflow import compare
from tests.report.reading import rows, section, selected, words

# The centre of the largest patch of one of the stylesheet's colours on the canvas.
FIND_MARK = """(name) => {
    const canvas = document.querySelector("#chart canvas");
    const probe = document.createElement("canvas").getContext("2d");
    probe.fillStyle = getComputedStyle(canvas).getPropertyValue(name);
    probe.fillRect(0, 0, 1, 1);
    const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const pixels = new Uint32Array(copy.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
    const around = [0, 2, -2, 2 * canvas.width, -2 * canvas.width];
    const at = pixels.findIndex((_, i) => around.every((offset) => pixels[i + offset] === wanted));
    return at < 0 ? null : { x: at % canvas.width, y: Math.floor(at / canvas.width) };
}"""

VISIT_ROWS = """(length) => Array.from({ length }, (_, row) => {
    document.getElementById("tree").dispatchEvent(new KeyboardEvent("keydown", { key: row ? "ArrowDown" : "Home" }));
    return document.querySelector("#details h2").textContent;
})"""


def test_the_cause_comes_first(report, runs):
    page = report(runs / "epsilon", runs / "golden")
    assert words(page, "#verdict") == "≠ Diverged"
    assert words(page, "h1") == "The difference starts in blocks.1.norm"
    assert words(page, ".cause h2") == "eps is 0.1 here and 1e-05 in the golden run"
    assert words(page, ".way") == "Stack › blocks.1 › norm › layer_norm"
    assert page.locator(".cause pre").all_inner_texts() == ["return x + self.mix(self.norm(x)).tanh()"] * 2
    assert words(page, ".blamed") == "≠ eps 0.1 1e-05"
    bars = page.locator(".cause .histogram [title]").evaluate_all("(bars) => bars.map((bar) => bar.title)")
    assert sum(int(bar.split()[0]) for bar in bars) == 4 * 8
    assert selected(page) == "blocks.1.norm › layer_norm"
    page.click(".way a:has-text('blocks.1')")
    page.wait_for_selector("#details h2:text-is('blocks.1')")


def test_the_tree_tells_introduced_from_inherited_error(report, runs):
    page = report(runs / "epsilon", runs / "golden")

    def signs(label):
        return ["".join(sign for sign in row if sign in "=●□▲◆◇") for row in rows(page) if row.startswith(label)]

    assert signs("blocks.") == ["=", "◇◇▲", "▲▲"]
    assert signs("norm ") == ["=▲", "◇◇▲", "▲▲"]
    assert signs("layer_norm") == ["=▲", "◆▲", "▲▲"]


def test_details_show_tensors_dataflow_and_stack(report, runs):
    page = report(runs / "epsilon", runs / "golden")
    stored = json.loads((runs / "golden/step0/rank0/dump.json").read_text())["data"]
    output = stored["Functional.layer_norm.1.forward"]["output"][0]
    shown = section(page, "Tensors").locator(".values").last.inner_text().replace("−", "-").split()
    assert shown[0] == "golden"
    assert list(map(float, shown[1:])) == pytest.approx([output[key] for key in ("Min", "Max", "Mean", "Norm")], 1e-3)
    assert section(page, "Takes from").locator("a").all_inner_texts() == ["blocks.0 › __add__"]
    assert section(page, "Feeds").locator("a").all_inner_texts() == ["blocks.1.mix › linear"]
    assert "for weight" in section(page, "Gradients").inner_text()
    page.click("#details summary:has-text('Target stack')")
    assert "model(x).backward()" in page.inner_text("#details")
    section(page, "Feeds").locator("a").click()
    assert selected(page) == "blocks.1.mix › linear"
    assert rows(page, ".row[aria-selected=true]")[0].startswith("linear")


def test_search_filters_and_keys(report, runs):
    page = report(runs / "epsilon", runs / "golden")
    page.keyboard.press("/")
    page.keyboard.type("TANH blocks.2")
    assert [row.split()[0] for row in rows(page)] == ["Stack", "blocks.2", "tanh"]
    assert words(page, "#matches") == "1 of 24 calls"
    page.keyboard.press("Enter")
    assert selected(page) == "blocks.2 › tanh"
    page.fill("#search", "no such call")
    assert words(page, "#no-rows") == "No call matches."
    page.fill("#search", "")
    page.click("[data-filter=cause]")
    assert [row.split()[0] for row in rows(page)] == ["Stack", "blocks.1", "norm", "layer_norm"]
    page.click("[data-filter=all]")
    page.click(".row:has-text('blocks.1')")
    for key, expected in [
        ("ArrowDown", "blocks.1.norm"),
        ("ArrowRight", "blocks.1.norm › layer_norm"),
        ("ArrowLeft", "blocks.1.norm"),
        ("ArrowLeft", "blocks.1.norm"),
        ("ArrowDown", "blocks.1.mix"),
        ("End", "sum"),
        ("Home", "Stack"),
    ]:
        page.keyboard.press(key)
        assert selected(page) == expected
    page.click(".row:has-text('Stack') .fold")
    assert len(rows(page)) == 1


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_click_on_the_chart_selects_the_call(report, runs, theme):
    page = report(runs / "epsilon", runs / "golden", color_scheme=theme)
    assert page.get_attribute("html", "data-theme") == theme
    page.click("#theme")
    assert page.get_attribute("html", "data-theme") != theme
    page.fill("#search", "square")
    page.keyboard.press("Enter")
    assert selected(page) == "square"
    page.click("#chart canvas", position=page.evaluate(FIND_MARK, "--bad"))
    assert selected(page) == "blocks.1.norm › layer_norm"
    assert "introduced here" in page.inner_text("#tooltip")
    assert rows(page, ".row[aria-selected=true]")[0].startswith("layer_norm")
    page.keyboard.press("ArrowRight")
    assert selected(page) == "blocks.1.mix › linear"

    box = page.locator("#chart canvas").bounding_box()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 100)
    page.mouse.up()
    assert page.evaluate(FIND_MARK, "--bad") is None
    page.click("#unzoom")
    assert page.evaluate(FIND_MARK, "--bad")


def test_the_grid_leads_to_each_rank_and_an_echo_is_no_cause(report, peer_samples):
    sample = peer_samples / "26.2.0" / "torch_gloo_2rank"
    page = report(sample / "target", sample / "golden")
    assert [cell[:8] for cell in rows(page, "#grid button")] == ["▲ rank 0", "◆ rank 1"]
    assert words(page, ".place") == "step 0, rank 1"
    assert "introduced" in page.inner_text("#legend")
    page.click("#grid button:has-text('rank 0')")
    page.wait_for_selector(".place:has-text('rank 0')")
    assert "introduced" not in page.inner_text("#legend")
    assert "inherited" in page.inner_text("#legend")
    assert page.locator(".row.guilty").count() == 0
    page.click(".way a >> nth=0")
    page.wait_for_selector(".place:has-text('rank 1')")


def test_a_full_page_keeps_the_rank_with_the_cause(report, peer_samples, monkeypatch):
    monkeypatch.setattr(excerpts, "_BUDGET", 100)
    sample = peer_samples / "26.2.0" / "torch_gloo_2rank"
    page = report(sample / "target", sample / "golden")
    assert [cell[:8] for cell in rows(page, "#grid button:disabled")] == ["▲ rank 0"]
    assert "holds the calls of 1 of these 2" in words(page, "#grid")
    assert selected(page) == "norm › layer_norm"


def test_a_cause_in_the_optimizer(report, runs):
    page = report(runs / "fast", runs / "slow")
    assert "optimizer" in words(page, "h1")
    blamed = [" ".join(text.split()) for text in page.locator(".blamed").all_text_contents()]
    assert "≠ lr 0.002 0.001" in blamed
    assert any(row.startswith("SGD") for row in rows(page, ".row.guilty"))
    assert [cell[:8] for cell in rows(page, "#grid button")] == ["◆ step 0", "◇ step 1"]


def test_a_large_step_draws_only_the_rows_in_view(report, runs, tmp_path):
    page = report(runs / "deep", runs / "deep-golden")
    assert "4,164 records" in words(page, ".hero")
    assert (tmp_path / "out" / "report.html").stat().st_size < 1_000_000
    assert "float32 [4, 8]" in page.inner_text("#details")
    page.fill("#search", "forward")
    page.focus("#tree")
    page.keyboard.press("End")
    assert rows(page)[-1].startswith("sum")
    for top in (26 * 500, 26 * 497, 26 * 503):
        page.evaluate("(top) => document.getElementById('tree').scrollTo({ top })", top)
        page.wait_for_selector(f"#row-{top // 26 - 5}:first-child", state="attached")
        tops = page.locator(".row").evaluate_all("(rows) => rows.map((row) => row.offsetTop)")
        assert 20 < len(tops) < 60
        assert tops == list(range(tops[0], tops[-1] + 1, 26))
    # A call far from the cause keeps its errors and its dataflow, and says what it lacks.
    page.fill("#search", "blocks.250.mix functional")
    page.keyboard.press("Enter")
    assert "In a step this large" in page.inner_text("#details")
    assert "▲" in section(page, "Tensors").inner_text()
    assert section(page, "Takes from").locator("a").all_inner_texts() == ["blocks.250.norm › layer_norm"]


def test_names_paths_and_source_lines_stay_text(report, runs):
    from tests.report.runs import HOSTILE

    page = report(runs / "<b>目标", runs / "<i>标杆")
    assert HOSTILE in page.inner_text("h1")
    assert "<b>目标" in page.inner_text(".masthead")
    assert "(0 <img> 0)" in page.inner_text(".cause pre")
    page.fill("#search", "<img src=x onerror=alert(1)>层")
    page.keyboard.press("Enter")
    assert selected(page) == HOSTILE
    page.click("#layers a:has-text('层')")
    page.reload()
    page.wait_for_selector("#explorer[aria-busy=false]")
    assert selected(page) == HOSTILE == page.inner_text("#layers a:has-text('层')")
    page.hover("#chart canvas", position=page.evaluate(FIND_MARK, "--bad"))
    assert HOSTILE in page.inner_text("#tooltip")
    assert page.locator("img").count() == 0


def test_nan_and_a_call_that_one_run_lacks(report, runs):
    page = report(runs / "nan", runs / "golden")
    assert selected(page) == "log"
    assert " NaN" in section(page, "Tensors").inner_text()
    assert "target NaN" in words(page, ".elements output")
    page.click("[data-filter=unpaired]")
    assert rows(page)[1:] == ["log only in target ◆"]
    page = report(runs / "golden", runs / "nan")
    page.click(".row:has-text('only in golden')")
    assert selected(page) == "log"
    page.reload()
    page.wait_for_selector("#details:has-text('no partner in the target run')")


def test_empty_tensors(report, runs):
    page = report(runs / "empty", runs / "empty")
    page.click(".row:has-text('blocks.0')")
    assert "float32 [0, 8]" in page.inner_text("#details")


def write_dump(folder, names, **entry):
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "Max": 1, "Min": 1, "Mean": 1, "Norm": 1, **entry}
    records = {
        name: {"input_args": [tensor, {"type": "float", "value": math.inf}], "output": [tensor]} for name in names
    }
    folder.mkdir()
    (folder / "dump.json").write_text(json.dumps({"task": "statistics", "level": "L1", "data": records}))
    return folder


@pytest.mark.parametrize("names", [["Torch.sin.0.forward"], ["Torch.\ud800.0.backward"], []])
def test_nothing_paired(report, tmp_path, names):
    target = write_dump(tmp_path / "a", names, shape=[3], Mean=math.nan)
    page = report(target, write_dump(tmp_path / "b", ["Torch.exp.0.forward"], shape=[5, 7]))
    assert words(page, "#verdict") == "? Inconclusive"
    assert "No tensor could be compared" in page.inner_text("#doubts")
    assert "nothing to draw" in page.inner_text("#legend")
    assert len(rows(page)) == len(names) + 1
    assert "only in golden exp" in rows(page)


@pytest.mark.parametrize("sample", ["1.2.2/torch_tensor_mix", "26.2.0/mindspore_tensor_mix", "26.2.0/torch_debug"])
def test_every_call_of_the_peers_dumps_can_be_selected(report, peer_samples, sample):
    page = report(peer_samples / sample / "target", peer_samples / sample / "golden")
    page.fill("#search", ".")
    calls = int(words(page, "#matches").split()[0])
    titles = page.evaluate(VISIT_ROWS, calls)
    assert len(titles) == calls > 1
    assert all(titles)
    assert page.locator(".row").last.get_attribute("aria-selected") == "true"


def test_a_notebook_shows_the_verdict(open_page, runs, tmp_path):
    from tests.report.runs import HOSTILE

    fragment = compare(runs / "<b>目标", runs / "<i>标杆", workers=1)._repr_html_()
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{fragment}", encoding="utf-8")
    page = open_page(tmp_path / "cell.html")
    assert f"Diverged. The difference starts in {HOSTILE}" in words(page, "body")
    assert "eps is 0.1 here and 1e-05 in the golden run" in words(page, "body")
    assert page.locator("img, script, style").count() == 0
    assert ["(0 <img> 0)" in line for line in page.locator("pre").all_inner_texts()] == [True, True]


def test_a_notebook_shows_the_whole_report(open_page, runs, tmp_path):
    fragment = compare(runs / "epsilon", runs / "golden", workers=1).report()._repr_html_()
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{fragment}", encoding="utf-8")
    frame = open_page(tmp_path / "cell.html").frame_locator("iframe")
    frame.locator(".row:has-text('blocks.2')").click()
    frame.locator("#details h2:text-is('blocks.2')").wait_for()
    frame.locator(".way a:has-text('blocks.1')").click()
    frame.locator("#details h2:text-is('blocks.1')").wait_for()
