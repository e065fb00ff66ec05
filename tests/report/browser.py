"""Fixtures that drive a page in headless Chromium. A conftest.py imports both `chromium` and `open_page`."""

import shutil

import pytest

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(scope="module")
def chromium(unavailable):
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        unavailable("Chromium is not on PATH. On Debian, get it with: apt-get install chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("Playwright is not installed. Get it with: pip install playwright")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Open a file from disk. The test fails if the page logs an error, opens a dialog or requests anything."""
    pages, complaints = [], []

    def open_(path, **options):
        page = chromium.new_page(**{"viewport": {"width": 1280, "height": 900}, "offline": True, **options})
        pages.append(page)
        page.set_default_timeout(20_000)
        own = (path.resolve().as_uri(), "data:")
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(own) or complaints.append(request.url))
        page.goto(own[0])
        return page

    yield open_
    for page in pages:
        page.close()
    assert complaints == []
