import re
import shutil
import socket

import pytest

from tests.conftest import ROOT
from tests.examples.pages import assert_shows, blocks, commands, run

PAGES = sorted((ROOT / "docs" / "how-to").glob("*.md"))


@pytest.fixture(autouse=True)
def launcher_on_loopback(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_a_page_does_what_it_shows(path, tmp_path):
    page = path.read_text()
    example = re.search(r"\.\./\.\./(examples/\w+)", page)[1]
    folder = shutil.copytree(ROOT / example, tmp_path / "example")
    assert blocks(page, "python") or commands(page)
    assert all(block in (file.read_text() for file in folder.glob("*.json")) for block in blocks(page, "json"))
    if program := "".join(blocks(page, "python")):
        (folder / "page.py").write_text(program)
        status, output = run("python page.py", folder)
        assert status == 0, output
        assert_shows(output, "".join(blocks(page, "text")))
    for command in commands(page):
        status, output = run(command.line, folder)
        assert status == command.status, f"{command.line}\n{output}"
        assert_shows(output, command.shown)
