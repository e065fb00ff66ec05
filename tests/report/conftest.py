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


@pytest.fixture
def explore(open_page):  # noqa: F811
    """Open a report and wait for its tree."""

    def open_(path, **options):
        page = open_page(path, **options)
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
