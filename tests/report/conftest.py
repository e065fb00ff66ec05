from functools import cache

import pytest

from msprobe_core.workflow import compare
from tests.report.browser import chromium, open_page  # noqa: F401


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """The folder of the dumps that `runs.py` describes."""
    from tests.report.runs import record_all

    folder = tmp_path_factory.mktemp("runs")
    record_all(folder)
    return folder


@pytest.fixture(scope="session")
def decoders(tmp_path_factory):
    """Gives the page for two of the variants in `decoder.py`. Each run and each page is made once."""
    from tests.report.decoder import record

    folder = tmp_path_factory.mktemp("decoders")

    @cache
    def page_of(target, golden="plain"):
        out = folder / f"{target} against {golden}"
        compare(record(folder, target), record(folder, golden), out, workers=1)
        return out / "report.html"

    return page_of


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The result folder for a few steps with Adam."""
    from tests.report.runs import record_with_adam

    folder = tmp_path_factory.mktemp("trained")
    compare(record_with_adam(folder / "target", True), record_with_adam(folder / "golden", False), folder, workers=1)
    return folder


@pytest.fixture
def explore(open_page):  # noqa: F811
    """Open a report and wait for its tree."""

    def open_(path, address="", **options):
        page = open_page(path, address, **options)
        page.wait_for_selector("#explorer[aria-busy=false]")
        return page

    return open_


@pytest.fixture
def report(explore, tmp_path):
    """Compare two dumps and open the page."""

    def open_(target, golden, **options):
        compare(target, golden, tmp_path / "out", workers=1)
        return explore(tmp_path / "out" / "report.html", **options)

    return open_
