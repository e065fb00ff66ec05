"""Our records of the peer's sample model against the peer's own."""

import json

import pytest
import torch

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch.models import Tiny, train_tiny


def assert_has_the_peers_records(ours, theirs):
    ours = {leaf.row: leaf for call in ours.calls for leaf in call.leaves}
    leaves = [leaf for call in theirs.calls for leaf in call.leaves]
    assert len(leaves) >= 9
    for leaf in leaves:
        mine = ours[leaf.row]
        assert mine.value == leaf.value
        if leaf.is_tensor:
            assert mine.statistics == pytest.approx(leaf.statistics, rel=1e-5, abs=1e-7)
            # The peer's mistake: it gives linear's gradient of the weight transposed.
            transposed = leaf.row == "Functional.linear.0.backward.output.2"
            assert (mine.dtype, mine.shape) == (leaf.dtype, leaf.shape[::-1] if transposed else leaf.shape)
            assert mine.entry.get("data_name") == leaf.entry.get("data_name")
            assert ("md5" in mine.entry) == ("md5" in leaf.entry)


@pytest.mark.parametrize("sample", ["torch_statistics_L1", "torch_md5_mix", "torch_tensor_mix", "torch_debug"])
def test_every_record_of_the_peer_is_there(recording, peer_samples, sample):
    folder = peer_samples / "26.2.0" / sample
    config = json.loads((folder / "config.json").read_text())
    del config["dump_path"]
    run = recording(**config)
    model = Tiny(save=run.debugger.save)
    with run.step(model):
        train_tiny(model)
    ours, theirs = run.dump(), read_dump(find_dumps(folder / "golden")[0].path)
    assert_has_the_peers_records(ours, theirs)
    for file in theirs.folder.glob("dump_tensor_data/*"):
        expected = torch.load(file).detach()
        expected = expected.T if file.stem == "Functional.linear.0.backward.output.2" else expected
        torch.testing.assert_close(run.tensor(file.stem), expected)


def test_md5_has_the_peers_values(recording, peer_samples):
    """From the tensors that the peer saved: the last bits of a convolution depend on the processor."""
    checksums, tensors = (
        read_dump(find_dumps(peer_samples / "26.2.0" / sample / "golden")[0].path)
        for sample in ("torch_md5_mix", "torch_tensor_mix")
    )
    expected = {leaf.row: leaf.entry.get("md5") for call in checksums.calls for leaf in call.leaves}
    saved = {file.stem: torch.load(file) for file in tensors.folder.glob("dump_tensor_data/*")}
    assert len(saved) > 20
    with recording(statistics={"summary_mode": "md5"}).step() as run:
        for tensor in saved.values():
            tensor.clone()
    assert [call.leaves[0].entry["md5"] for call in run.calls().values()] == [expected[row] for row in saved]


def test_structure_has_the_peers_hierarchy(recording, peer_samples):
    model = Tiny()
    with recording(task="structure").step(model) as run:
        train_tiny(model)
    theirs = json.loads(next(peer_samples.glob("26.2.0/torch_tensor_mix/golden/*/*/construct.json")).read_text())
    # The peer's mistake: it ends a module's backward too early where the input needs no gradient.
    theirs["Functional.conv2d.0.backward"] = "Module.conv.Conv2d.backward.0"
    assert json.loads((run.dump().folder / "construct.json").read_text()).items() >= theirs.items()
    assert json.loads((run.dump().folder / "dump.json").read_text())["data"] == {}


def test_xor_has_the_peers_values(recording):
    a = torch.arange(6.0).reshape(2, 3)
    with recording(statistics={"summary_mode": "xor"}).step() as run:
        (a < 1).float().sum()
    checksums = [leaf.entry["md5"] for call in run.calls().values() for leaf in call.tensors("input", "output")]
    assert (checksums[0], checksums[1], checksums[-1]) == ("0x3f60000000800000", "0x0000000000000001", 1.0)
