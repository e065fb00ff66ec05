"""The fixture `msprobe_golden`, in pytest runs of their own."""

import io
import json
import lzma
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.golden_runs.names import file_name

pytest_plugins = ["pytester"]

HEAD = """
import os
import pytest
import torch

def make(**changes):
    torch.manual_seed(0)
    norm = torch.nn.LayerNorm(8, eps=float(os.environ.get("EPS", 1e-5)))
    return torch.nn.Sequential(torch.nn.Linear(8, 8), norm, torch.nn.Linear(8, 3)), torch.randn(5, 8)

def check(msprobe_golden, scale=1, **options):
    net, x = make()
    with msprobe_golden(net, **options):
        net(x * scale).square().sum().backward()
"""
PLAIN = "def test_net(msprobe_golden):\n    check(msprobe_golden)\n"
STORED = "__msprobe__/test_model/test_net.tar.xz"


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path

    def write(self, body, name="test_model"):
        (self.path / f"{name}.py").write_text(HEAD + body)

    def run(self, *arguments, **outcomes):
        result = self.pytester.runpytest("-p", "no:hypothesispytest", "-p", "no:xdist", "--assert=plain", *arguments)
        result.assert_outcomes(**outcomes)
        return result.stdout.str()

    def update(self, *arguments, **outcomes):
        return self.run("--msprobe-update", *arguments, **outcomes)

    def files(self):
        return {str(file.relative_to(self.path)): file.read_bytes() for file in self.path.rglob("__msprobe__/*/*")}


@pytest.fixture
def project(monkeypatch, request):
    """pytester forgets every module that a run has imported, and a framework cannot be imported twice."""

    def forget_test_modules(_):
        for name in [name for name in sys.modules if name.startswith("test_")]:
            del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_test_modules)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Project(request.getfixturevalue("pytester"))


def test_a_run_is_stored_and_a_change_is_named(project, monkeypatch):
    project.write(PLAIN)
    assert f"no golden run for this test. Run `pytest --msprobe-update`, and commit {STORED}" in project.run(failed=1)
    assert not project.files()
    assert f"stored: {STORED}" in project.update(passed=1)
    stored = project.files()
    assert "golden runs" not in project.run(passed=1)

    monkeypatch.setenv("EPS", "1e-2")
    output = project.run("--msprobe-output=reports", failed=1)
    assert "DIVERGED: the first cause is in 1 (forward" in output and "eps is 0.01 here and 1e-05" in output
    report = project.path / "reports/test_model/test_net/report.html"
    assert str(report) in output and report.is_file()
    assert project.files() == stored
    project.update(passed=1)
    assert project.files().keys() == stored.keys() and project.files() != stored


def test_the_file_depends_on_nothing_but_the_run(project, monkeypatch):
    project.pytester.makeini("[pytest]")
    project.write(PLAIN)
    project.update(passed=1)
    stored = project.files()
    content = lzma.decompress(stored[STORED])
    assert b"test_model.py" in content
    assert not [word for word in (project.path.name, sys.prefix, "_pytest", "started") if word.encode() in content]

    moved = project.pytester.mkdir("别处")
    for name in ("tox.ini", "test_model.py"):
        shutil.copy(project.path / name, moved)
    project.update("别处", passed=1)
    assert (moved / STORED).read_bytes() == stored[STORED]

    (project.path / "test_model.py").write_text("\n\n# moved down\n" + HEAD + PLAIN)
    project.run("test_model.py", passed=1)
    assert "stored" not in project.update("test_model.py", passed=1)
    assert (project.path / STORED).read_bytes() == stored[STORED]


def test_every_block_of_every_test_has_its_own_file(project):
    project.write("""
IDS = ["a", "A", "../b", "中文", "x" * 300, "x" * 301, "a@2"]

@pytest.mark.parametrize("scale", range(len(IDS)), ids=IDS)
def test_net(msprobe_golden, scale):
    check(msprobe_golden, scale + 1, level="L0")

class Test模型:
    def test_net(self, msprobe_golden):
        check(msprobe_golden, 1)
        check(msprobe_golden, 2, name="解码/1")
        check(msprobe_golden, 3)
""")
    project.update(passed=8)
    names = {name.lower() for name in project.files()}
    assert len(names) == 10 and {str(Path(name).parent) for name in names} == {"__msprobe__/test_model"}
    assert "golden runs" not in project.run(passed=8)


@given(st.text(), st.text())
def test_other_texts_have_other_file_names(first, second):
    for other in (second, first.swapcase(), first + " "):
        assert (file_name(first).casefold() == file_name(other).casefold()) == (first == other)
    assert len(file_name(first).encode()) < 100 and not set(file_name(first)) & set('/\\:@*?"<>|\0')


def test_a_test_that_compares_nothing_fails_and_stores_nothing(project):
    project.write("""
def test_raises(msprobe_golden):
    net, x = make()
    with msprobe_golden(net):
        net(x)
        raise KeyError("of the test")

def test_never_enters(msprobe_golden):
    pass

def test_without_with(msprobe_golden):
    msprobe_golden(make()[0])

def test_empty(msprobe_golden):
    with msprobe_golden(make()[0]):
        pass

def test_nested(msprobe_golden):
    with msprobe_golden(make()[0]):
        check(msprobe_golden)

def test_no_module(msprobe_golden):
    with msprobe_golden(len):
        pass

def test_bad_limit(msprobe_golden):
    check(msprobe_golden, max_error=5)

def test_nan(msprobe_golden):
    check(msprobe_golden, torch.nan)

def test_skipped(msprobe_golden):
    pytest.skip()

@pytest.fixture
def helper(msprobe_golden):
    pass

def test_with_a_helper(helper):
    pass
""")
    output = project.update(failed=8, skipped=1, passed=1)
    for words in ("of the test", "compares nothing", "nothing by itself", "was not stored", "inside another"):
        assert words in output
    assert "not builtin_function" in output and "below 1" in output and "all NaN" in output and not project.files()


def test_a_lost_backward_pass_or_a_further_call_fails(project):
    project.write(PLAIN)
    project.update(passed=1)
    project.write("""
def test_net(msprobe_golden):
    net, x = make()
    with msprobe_golden(net, max_error=0.5), torch.no_grad():
        net(x * 1).square().sum()
""")
    assert "only the golden run has a backward pass" in project.run(failed=1)
    project.update(passed=1)
    path = project.path / "test_model.py"
    path.write_text(path.read_text() + "        net(x * 2)\n")
    assert "calls the model 2 times and the golden run 1" in project.run(failed=1)


def test_an_acceptable_change_passes_and_is_reported(project, monkeypatch):
    project.write(PLAIN.replace("check(msprobe_golden", "check(msprobe_golden, max_error=1e-2"))
    project.update(passed=1)
    monkeypatch.setenv("EPS", "1e-4")
    assert f"differs, but within max_error=0.01: {STORED}" in project.run(passed=1)
    monkeypatch.setenv("EPS", "1e-1")
    assert "max_error is 0.01 and is exceeded" in project.run(failed=1)


def test_another_precision_passes_and_is_reported(project):
    project.write(PLAIN)
    project.update(passed=1)
    path = project.path / "test_model.py"
    path.write_text(path.read_text().replace("net, x = make()", "net, x = (part.double() for part in make())"))
    assert f"in another precision than it was stored in: {STORED}" in project.run(passed=1)


def test_unused_runs_are_listed_and_only_those_are_deleted(project):
    other = PLAIN.replace("test_net", "test_other")
    project.write(PLAIN + "    check(msprobe_golden)\n" + other + PLAIN.replace("test_net", "test_gone"))
    project.write(PLAIN, "test_gone")
    project.update(passed=4)
    (project.path / "test_gone.py").unlink()
    (project.path / "__msprobe__/test_model/notes.txt").write_text("mine")
    project.write(PLAIN + other)
    assert "No block of this test was compared with __msprobe__/test_model/test_net@2" in project.run(
        failed=1, passed=1
    )
    project.update("test_model.py::test_net", passed=1)
    project.pytester.maketxtfile(test_model=">>> 1\n1")
    project.update("test_model.txt", passed=1)
    (project.path / "test_model.txt").unlink()
    assert len(project.files()) == 5
    assert project.run("-k", "test_net", passed=1, deselected=1).count("used by no test") == 2
    project.write(PLAIN + "@pytest.mark.skip\n" + other)
    assert project.update(passed=1, skipped=1).count("deleted: ") == 2
    assert sorted(Path(name).name for name in project.files()) == ["notes.txt", "test_net.tar.xz", "test_other.tar.xz"]


def archive_of(**members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_bad_file_fails_with_the_reason_and_an_update_replaces_it(project):
    project.write(
        "@pytest.mark.parametrize('n', range(6))\n" + PLAIN.replace("(msprobe_golden):", "(msprobe_golden, n):")
    )
    project.update(passed=6)
    stored, outside = project.files(), project.path / "outside"
    good = next(iter(stored.values()))
    bad = [
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        b"",
        good[:-20],
        good[:900] + bytes([good[900] ^ 1]) + good[901:],
        archive_of(**{str(outside): b"x", "../" * 9 + str(outside): b"x", "dump.json": outside}),
        archive_of(**{"dump.json": json.dumps({"format": 99, "data": {}}).encode()}),
    ]
    for name, content in zip(stored, bad):
        (project.path / name).write_bytes(content)
    output = project.run("-rN", failed=6)
    assert "git lfs pull" in output and output.count("it is damaged") == 3 and "Upgrade msprobe" in output
    assert "no dump.json" in output and not outside.exists()
    project.update(passed=6)
    assert project.files() == stored


def test_a_transformer_layer_with_its_update_takes_under_100_kb(project):
    project.write("""
def test_net(msprobe_golden):
    torch.manual_seed(0)
    net = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
    optimizer = torch.optim.SGD(net.parameters())
    with msprobe_golden(net):
        net(torch.randn(2, 16, 384)).square().sum().backward()
        optimizer.step()
""")
    project.update(passed=1)
    assert len(project.files()[STORED]) < 100_000


def test_mindspore(project, monkeypatch):
    project.write("""
def test_net(msprobe_golden):
    import mindspore as ms, numpy as np

    net = ms.nn.SequentialCell(ms.nn.LayerNorm([4], epsilon=float(os.environ.get("EPS", 1e-5))), ms.nn.Tanh())
    with msprobe_golden(net):
        ms.grad(lambda x: net(x).sum())(ms.Tensor(np.arange(8, dtype="float32").reshape(2, 4) ** 2))
""")
    project.update(passed=1)
    stored = project.files()
    shutil.rmtree(project.path / "__msprobe__")
    project.update(passed=1)
    assert project.files() == stored
    project.run(passed=1)
    monkeypatch.setenv("EPS", "0.5")
    assert "epsilon is 0.5 here" in project.run(failed=1)


def test_xdist_stores_the_same_bytes_and_deletes_unused_runs(project):
    project.write(PLAIN + PLAIN.replace("test_net", "test_gone"))
    project.update(passed=2)
    expected = project.files()[STORED]
    (project.path / STORED).unlink()
    project.write(PLAIN)
    result = project.pytester.runpytest_subprocess("-n1", "--msprobe-update", "-p", "no:hypothesispytest")
    result.stdout.fnmatch_lines(["deleted: *test_gone.tar.xz", f"stored: {STORED}"])
    assert result.ret == 0 and project.files() == {STORED: expected}


def test_loading_the_plugin_imports_nothing_heavy(python):
    code = "import sys, pytest; known = set(sys.modules); import msprobe_core.golden_runs.plugin"
    code += "; print(*set(sys.modules) - known)"
    packages = {name.partition(".")[0] for name in python("-c", code).stdout.split()}
    assert packages - sys.stdlib_module_names == {"msprobe_core"}
