import ast
import re
import shlex
import shutil
import socket
from collections import defaultdict

import pytest

from tests.conftest import ROOT
from tests.examples.pages import assert_shows, blocks, commands, run


def example_of(page):
    return re.search(r"\.\./\.\./(examples/\w+)", page)[1]


def twins():
    """The pages, grouped by what they run. A Chinese page then costs no further run."""
    groups = defaultdict(list)
    for path in sorted([*ROOT.glob("docs/how-to/*.md"), *ROOT.glob("docs/zh/*.md")]):
        page = path.read_text(encoding="utf-8")
        program = ast.dump(ast.parse("".join(blocks(page, "python"))))
        lines = tuple(tuple(shlex.split(command.line, comments=True)) for command in commands(page))
        groups[example_of(page), program, lines].append(path)
    return list(groups.values())


@pytest.fixture(autouse=True)
def launcher_on_loopback(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_each_chinese_page_runs_what_its_english_twin_runs():
    assert [paths for paths in twins() if paths[0].parent.name == "zh"] == []


# The page on Flax needs another environment, in which tests/jax runs it.
@pytest.mark.parametrize(
    "paths", [paths for paths in twins() if paths[0].stem != "port-to-flax"], ids=lambda paths: paths[0].stem
)
def test_a_page_does_what_it_shows(paths, tmp_path):
    pages = [path.read_text(encoding="utf-8") for path in paths]
    folder = shutil.copytree(ROOT / example_of(pages[0]), tmp_path / "example")
    assert blocks(pages[0], "python") or commands(pages[0])
    files = [file.read_text() for file in folder.glob("*.json")]
    assert all(block in files for page in pages for block in blocks(page, "json"))
    if program := "".join(blocks(pages[0], "python")):
        (folder / "page.py").write_text(program)
        status, output = run("python page.py", folder)
        assert status == 0, output
        for page in pages:
            assert_shows(output, "".join(blocks(page, "text")))
    for versions in zip(*map(commands, pages)):
        status, output = run(versions[0].line, folder)
        for command in versions:
            assert status == command.status, f"{command.line}\n{output}"
            assert_shows(output, command.shown)
