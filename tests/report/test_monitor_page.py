"""monitor.html, in Chromium."""

import pytest

from msprobe_core.cli import main
from tests.report.browser import barriers
from tests.report.built import LAYERS, monitored
from tests.report.reading import is_in_view, words


@pytest.fixture
def open_monitor(open_page):
    def open_(folder, *arguments, **options):
        assert main(["monitor", str(folder), *arguments]) == 0
        page = open_page(folder / "monitor.html", **options)
        page.wait_for_selector(".row.chosen")
        return page

    return open_


def test_it_says_which_steps_were_left_out(open_monitor, tmp_path, capsys):
    page = open_monitor(monitored(tmp_path, range(60)), "-s", "[0-30]")
    said = (
        "No anomaly was reported in steps 0-30.",
        "Left out by -s: all steps but 0-30, with 1 anomaly from step 40 on.",
    )
    assert (words(page, "h1"), words(page, ".notes")) == said
    assert set(said) <= set(capsys.readouterr().out.splitlines())
    assert page.input_value("#to") == "30"


def test_it_says_what_came_before_a_resumed_run(open_monitor, tmp_path):
    monitored(tmp_path, range(50))
    page = open_monitor(monitored(tmp_path, range(50, 60), started=9))
    assert words(page, "h1") == "No anomaly was reported in steps 50-59 of the latest run."
    assert "1 folder of earlier runs (steps 0-49), with 1 anomaly from step 40 on" in words(page, ".notes")


def test_layers_are_sorted_by_their_jump_in_the_steps_in_view(open_monitor, tmp_path):
    page = open_monitor(monitored(tmp_path, range(60)))

    def first_rows():
        return page.locator(".row").evaluate_all("(rows) => rows.slice(0, 2).map((row) => row.title)")

    page.select_option("#order", "jump")
    assert first_rows() == [f"{LAYERS[30]}.weight", f"{LAYERS[12]}.weight"]
    assert words(page, ".row b") == "×1000"
    assert words(page, "#scale") == "norm of grad_reduced, on a log scale"
    page.locator("#curve").scroll_into_view_if_needed()
    strip, top = page.locator(".row canvas").first.bounding_box(), page.locator("#curve").bounding_box()["y"]
    page.mouse.move(strip["x"] + strip["width"] * 10.5 / 60, top + 60)
    page.mouse.down()
    page.mouse.move(strip["x"] + strip["width"] * 25.5 / 60, top + 60)
    page.mouse.up()
    page.reload()
    page.wait_for_selector(".row.chosen")
    assert (page.input_value("#from"), page.input_value("#to")) == ("10", "25")
    assert first_rows()[0] == f"{LAYERS[12]}.weight"
    assert words(page, "#scale").endswith("on a linear scale")
    page.click("#unzoom")
    assert page.input_value("#to") == "59"


def test_the_layer_and_the_op_outlast_other_choices(open_monitor, tmp_path):
    page = open_monitor(monitored(tmp_path, range(60)))
    page.select_option("#op", "max")
    page.select_option("#table", "actv")
    assert (words(page, "#chosen"), page.input_value("#op")) == (f"{LAYERS[30]}.output", "norm")
    page.select_option("#table", "grad_reduced")
    assert (words(page, "#chosen"), page.input_value("#op")) == (f"{LAYERS[30]}.weight", "max")


def test_a_small_window_and_the_keyboard(open_monitor, tmp_path):
    page = open_monitor(monitored(tmp_path, range(60)), size=(600, 500))
    assert not is_in_view(page, "#curve")
    page.click("#anomalies tbody tr")
    assert is_in_view(page, "#curve")
    assert words(page, ".row.chosen").endswith("30.self_attention.query.weight")
    page.set_viewport_size({"width": 390, "height": 500})
    page.wait_for_selector(".row.chosen:has-text('…30.se…')")
    assert words(page, ".row.chosen").endswith("query.weight")
    page.focus("#curve")
    for key, read in [("ArrowRight", "step 40: 1400"), ("ArrowRight", "step 41: 1.41"), ("Home", "step 0: 1")]:
        page.keyboard.press(key)
        assert words(page, "#readout") == read
    page.press(".row.chosen", "ArrowDown")
    assert words(page, "#chosen") == f"{LAYERS[31]}.weight"
    assert barriers(page) == []
