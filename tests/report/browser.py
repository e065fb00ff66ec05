"""Fixtures that drive a page in headless Chromium. A conftest.py imports both `chromium` and `open_page`."""

import shutil
from uuid import uuid4

import pytest

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(scope="module")
def chromium(unavailable):
    """One tab for all tests of a file, since a new one costs more than a test."""
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        unavailable("Chromium is not on PATH. On Debian, get it with: apt-get install chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("Playwright is not installed. Get it with: pip install playwright")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Open a file from disk. The test fails if the page logs an error, opens a dialog or requests anything."""
    page, own, complaints = chromium, ["data:"], []
    listeners = {
        "console": lambda message: message.type in ("error", "warning") and complaints.append(message.text),
        "pageerror": lambda error: complaints.append(str(error)),
        "dialog": lambda dialog: (complaints.append(f"dialog: {dialog.message}"), dialog.dismiss()),
        "request": lambda request: request.url.startswith(tuple(own)) or complaints.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_default_timeout(20_000)

    def open_(path, address="", size=(1280, 900), color_scheme="light"):
        own.append(path.resolve().as_uri())
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.emulate_media(color_scheme=color_scheme)
        page.goto(f"{own[-1]}?{uuid4()}{address}")  # without the query, a file that is open would not be loaded anew
        return page

    yield open_
    page.evaluate("() => location.protocol === 'file:' && localStorage.clear()")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert complaints == []


# The text whose contrast is under 4.5:1, signs included, which axe-core passes over.
_PALE_TEXT = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (layers) => {
        for (const colour of layers) Object.assign(pen, { fillStyle: colour }).fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    return [...document.body.querySelectorAll("*")].filter((node) => {
        if (!hasText(node) || !node.checkVisibility()) return false;
        const styles = [];
        for (let outer = node; outer; outer = outer.parentElement) styles.unshift(getComputedStyle(outer));
        const grounds = styles.map((style) => style.backgroundColor);
        const opacity = styles.reduce((product, style) => product * style.opacity, 1);
        const ink = `color-mix(in srgb, ${styles.at(-1).color} ${100 * opacity}%, transparent)`;
        const ratio = luminance(grounds) / luminance([...grounds, ink]);
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map((node) => node.outerHTML.slice(0, 100));
}"""

_AXE = """async ([within, options]) =>
    (await axe.run(within ?? document, { resultTypes: ["violations"], ...options })).violations"""


def barriers(page, within=None):
    """What axe-core finds serious, and text that is too pale, in the page's theme and then in the other."""
    from axe_playwright_python.sync_playwright import Axe

    page.evaluate(Axe().axe_script)
    found = []
    for options in ({}, {"runOnly": ["color-contrast", "link-in-text-block"]}):  # only colours differ by theme
        violations = page.evaluate(_AXE, [within, options])
        serious = (one for one in violations if one["impact"] in ("serious", "critical"))
        found += [f"{one['id']}: {node['html'][:100]}" for one in serious for node in one["nodes"]]
        found += [f"pale: {html}" for html in page.evaluate(_PALE_TEXT)]
        page.click("#theme")
    return found
