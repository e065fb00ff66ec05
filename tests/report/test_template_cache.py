"""Compiled templates are kept beside Python's bytecode, and a page needs none of them."""

import sys

import jinja2
import pytest

from msprobe_core.report.html.template_cache import TemplateCache


def rendered(source):
    environment = jinja2.Environment(loader=jinja2.DictLoader({"page": source}), bytecode_cache=TemplateCache())
    return environment.get_template("page").render(number=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return tmp_path / TemplateCache().directory


def test_a_template_is_compiled_once_and_again_when_it_changes(folder, monkeypatch):
    folder.mkdir(parents=True)
    assert rendered("a{{ number }}") == "a1"
    assert rendered("b{{ number }}") == "b1"
    monkeypatch.delattr(jinja2.Environment, "compile")
    assert rendered("b{{ number }}") == "b1"


def test_a_cache_that_cannot_be_written_or_was_cut_short(folder):
    assert rendered("{{ number }}") == "1" and not folder.exists()
    folder.mkdir(parents=True)
    rendered("{{ number }}")
    (file,) = folder.glob("*.cache")
    whole = file.read_bytes()
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        assert rendered("{{ number }}") == "1"
