"""No file that is written by default holds a secret, the user's text or an absolute path."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from msprobe_core.cli import main
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics.row_format import waves_at
from tests.conftest import ROOT

SECRET, TEXT = "S3CRET-x7Kq9Zr2", "Dear Alice, the merger closes on Friday"
IDS = np.random.default_rng(0).integers(20, 1009, (2, 12))
VOCABULARY = 1009


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The project's folder, with only what msprobe wrote left in it."""
    project = tmp_path_factory.mktemp("project")
    script = shutil.copy(Path(__file__).with_name("program.py"), project)
    (project / "planted.json").write_text(json.dumps([SECRET, TEXT, IDS.tolist()]))
    command = [sys.executable, script, "planted.json", "--api-key", SECRET]
    subprocess.run(command, cwd=project, env={**os.environ, "HF_TOKEN": SECRET}, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        for words in (
            ["compare", "-tp", project / "target", "-gp", project / "golden"],
            ["compare", "-tp", project / "failing", "-gp", project / "failing", "-o", "failed"],
            ["graph_visualize", "-tp", project / "target", "-o", "single"],
            ["acc_check", "-api_info", project / "target/step0/rank0/dump.json", "-o", "operators", "-d", "cpu"],
            ["monitor", project / "monitor_output"],
        ):
            assert main(list(map(str, words))) != 2, words
    for given in ("program.py", "planted.json"):
        (project / given).unlink()
    return project


def unpacked(content):
    """The bytes, and all that is packed in them."""
    yield content
    if zipfile.is_zipfile(io.BytesIO(content)):
        archive = zipfile.ZipFile(io.BytesIO(content))
        yield from map(archive.read, archive.namelist())
    for text in re.findall(rb">([A-Za-z0-9+/=]{40,})</script>", content):
        with suppress(zlib.error):
            yield zlib.decompress(base64.b64decode(text))


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: b"\n".join([path.name.encode(), *unpacked(path.read_bytes())]) for path in files}


def test_no_file_holds_a_secret_the_text_or_a_path(written):
    some_ids = IDS[0, :4]
    planted = [b"S3CRET", b"Alice", b"merger", *(str(path).encode() for path in (written, ROOT, sys.prefix))]
    planted += [some_ids.astype(dtype).tobytes() for dtype in ("<i8", "<i4", "<i2", "<f4", "<f8")]
    spelt_out = re.compile(r"\D{1,40}".join(map(str, some_ids)).encode())
    found = contents(written)
    assert {".json", ".bin", ".html", ".csv"} <= {path.suffix for path in found}
    for path, content in found.items():
        assert not [item for item in planted if item in content], path
        assert not spelt_out.search(content), path


def test_what_is_hidden_is_still_compared_and_the_code_is_still_shown(written):
    (cause, *_) = json.loads((written / "output/verdict.json").read_text())["causes"]
    assert (cause["module"], cause["source"]) == ("norm", "program.py:28")
    page = contents(written)[written / "output/report.html"]
    assert b"hidden = self.norm(self.embed(ids))" in page
    assert b"Functional.gelu.0.forward" in page, "the packed data was not searched"
    assert "ValueError" in read_dump(written / "failing/step0/rank0/dump.json").problems[0]
    (results,) = (written / "operators").glob("accuracy_checking_result*.csv")
    assert re.search(r"Functional.gelu.0,pass,pass", results.read_text())


def test_the_ids_cannot_be_solved_from_any_tensor(written):
    dump = read_dump(written / "target/step0/rank0/dump.json")
    leaves = [leaf for call in dump.calls for leaf in call.leaves if leaf.is_tensor]
    ids = [leaf for leaf in leaves if leaf.tensor.max == IDS.max()]
    assert {leaf.dtype for leaf in ids} == {"int64", "float32"}
    assert not [leaf.row for leaf in ids if leaf.fingerprint or dump.sketch(leaf)]
    of_vocabulary = [leaf for leaf in leaves if VOCABULARY in leaf.shape and len(leaf.shape) > 1]
    assert len(of_vocabulary) > 20
    column_waves = waves_at(np.arange(VOCABULARY))
    for leaf in of_vocabulary:
        if (sketch := dump.sketch(leaf)) is None:
            continue
        assert VOCABULARY not in sketch.shape, f"{leaf.row} has a row for each token"
        if sketch.rows == IDS.size:  # the column whose waves are most like a row's
            guesses = np.abs((sketch.waves.reshape(-1, 2) @ column_waves.conj().T).real).argmax(axis=1)
            assert np.count_nonzero(guesses == IDS.ravel()) < 2, leaf.row
