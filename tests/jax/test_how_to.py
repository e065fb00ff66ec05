from tests.conftest import ROOT
from tests.examples import pages, test_how_to


def test_the_page_does_what_it_shows(tmp_path):
    pages.PROCESSES.set_forkserver_preload(["msprobe_core.cli.run", "msprobe_core.workflow.coordinator", "torch"])
    test_how_to.test_a_page_does_what_it_shows([ROOT / "docs" / "how-to" / "port-to-flax.md"], tmp_path)
