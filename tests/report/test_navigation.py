"""The page's address, its theme and its narrow form, in Chromium."""

from urllib.parse import parse_qsl, urlsplit

from tests.report.browser import barriers
from tests.report.reading import is_in_view, selected, words


def address(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def shows(page, step, call, search):
    page.wait_for_selector(f"#explorer[aria-busy=false] #details h2:text-is('{call}')")
    page.wait_for_selector(f".place:text-is('step {step}, rank 0')")
    assert (selected(page), page.input_value("#search")) == (call, search)


def test_the_address_survives_reload_back_and_forward(explore, decoders):
    page = explore(decoders("three twice", "twice"))
    page.click("#grid button:has-text('step 1')")
    shows(page, 1, "blocks.0.norm › layer_norm", "")
    page.type("#search", "softmax")
    page.keyboard.press("Enter")
    page.click("#grid button:has-text('step 0')")
    shows(page, 0, "softmax", "softmax")
    assert address(page) == {"step": "0", "rank": "0", "call": "Tensor.softmax.0.forward", "search": "softmax"}
    page.reload()
    shows(page, 0, "softmax", "softmax")
    for earlier in [(1, "softmax", "softmax"), (1, "blocks.0.norm › layer_norm", "softmax")]:
        page.go_back()
        shows(page, *earlier)
    page.go_back()  # the seven keys are one entry
    page.wait_for_function("() => search.value === ''")
    page.go_back()
    shows(page, 0, "blocks.0.norm › layer_norm", "")
    page.evaluate("history.go(3)")
    shows(page, 1, "softmax", "softmax")


def test_a_link_opens_at_its_call(explore, decoders):
    page = explore(decoders("three twice", "twice"), "#step=1&call=blocks.2.up&search=up")
    shows(page, 1, "blocks.2.up", "up")
    assert is_in_view(page, "#details h2")
    for wrong, said in [("#step=7", "step or rank"), ("#call=%3Cb%3E%&filter=x", "call, <b>%")]:
        page.evaluate("(hash) => { location.hash = hash; }", wrong)
        page.wait_for_selector(f"#lacking:has-text('{said}')")
        shows(page, 0, "blocks.0.norm › layer_norm", "")


def test_the_theme_is_remembered(explore, decoders):
    page = explore(decoders("three twice", "twice"), color_scheme="light")
    page.click("#theme")
    page.reload()
    page.wait_for_selector("html[data-theme=dark]")
    assert words(page, "#theme") == "Light theme"


def test_a_narrow_window_brings_the_details_into_view(explore, decoders):
    page = explore(decoders("three twice", "twice"), size=(420, 760))
    assert page.evaluate("document.documentElement.scrollWidth") == 420
    page.evaluate("() => tree.scrollIntoView({ block: 'end' })")
    assert not is_in_view(page, "#details h2")
    page.click(".row:has-text('LayerNorm') >> nth=0")
    assert selected(page) == "blocks.0.norm"
    assert is_in_view(page, "#details h2") and is_in_view(page, ".row[aria-selected=true]")
    assert barriers(page, within="#grid, #explorer") == []


def test_the_checks_find_a_barrier(open_page, tmp_path):
    body = '<button id="theme">Theme</button><input><i style="color: #999">▲</i>'
    (tmp_path / "bad.html").write_text(f'<meta charset="utf-8"><body style="background: #fff">{body}', encoding="utf-8")
    assert {"label", "pale"} <= {found.partition(":")[0] for found in barriers(open_page(tmp_path / "bad.html"))}
