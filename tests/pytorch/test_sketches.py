"""Which tensors get a row sketch or are kept whole, and the file that holds them."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics.row_sketch import RESOLUTION, RowSketch
from tests.pytorch.models import Lambda

IDS = torch.arange(30).reshape(3, 10) * 7 % 50


def train(run):
    torch.manual_seed(0)
    model = Lambda(
        lambda self, ids: self.head(self.embed(ids).sin().cos()), embed=nn.Embedding(50, 24), head=nn.Linear(24, 20)
    )
    with run.step(model):
        model(IDS).tanh().square().mean().backward()
    return run.dump()


def tensors(dump):
    return {leaf.row: leaf for call in dump.calls for leaf in call.leaves if leaf.is_tensor}


def test_boundaries_weights_and_calls_outside_modules_have_true_sketches(recording):
    dump, saved = train(recording()), train(recording(task="tensor", sketches=False))
    leaves, references = tensors(dump), tensors(saved)
    for row, leaf in leaves.items():
        sketch = dump.sketch(leaf)
        assert sketch is not None or leaf.call.op in ("sin", "cos") or leaf.tensor.shape in (IDS.shape, (50, 24)), row
        if sketch is not None:
            expected = RowSketch.of(saved.load(references[row]))
            assert sketch.distance(expected) <= RESOLUTION * expected.norm, row
    assert dump.sketch(leaves["Tensor.sin.0.forward.output.0"]) is None
    assert leaves["Module.head.Linear.forward.0.input.0"].origin == "Tensor.cos.0.forward.output.0"


def test_ids_are_numbered_the_loss_is_kept_whole_and_each_content_once(recording):
    dump = train(recording())
    leaves = tensors(dump)
    ids, loss = leaves["Functional.embedding.0.forward.input.0"], leaves["Tensor.mean.0.forward.output.0"]
    assert dump.values(ids) is None and dump.numbers(ids).ravel().tolist() == list(range(30))
    assert dump.values(loss) == loss.tensor.max
    assert dump.values(leaves["Tensor.tanh.0.forward.output.0"]) is None
    blocks = {(leaf.fingerprint, leaf.norm, leaf.tensor.sketch) for leaf in leaves.values() if leaf.tensor.sketch}
    assert len(blocks) == len({block[:2] for block in blocks})
    assert pickle.loads(pickle.dumps(dump._blocks)).read(ids.tensor.numbers, 60) == dump.numbers(ids).tobytes()


def test_a_write_that_no_statistic_shows_is_seen_in_a_small_tensor(recording):
    run, model, x = recording(level="L0"), nn.Identity(), torch.tensor([1e30, 1.0, -1e30])
    with run.step(model):
        model(x)
        x.numpy()[1] = 2
        model(x)
    assert [run.dump().values(call.leaves[0])[1] for call in run.dump().calls] == [1, 2]


def test_they_can_be_turned_off(recording):
    dump = train(recording(sketches=False))
    assert not (dump.folder / "sketches.bin").exists()
    assert all(dump.sketch(leaf) is None and dump.values(leaf) is None for leaf in tensors(dump).values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, data: path.unlink(),
        lambda path, data: path.write_bytes(b""),
        lambda path, data: path.write_bytes(data[: len(data) // 2]),
        lambda path, data: path.write_bytes(data[:900] + bytes([data[900] ^ 1]) + data[901:]),
    ],
)
def test_a_damaged_file_gives_no_wrong_sketch_and_one_warning(recording, caplog, damage):
    run = recording(level="L0")
    intact = train(run)
    before = {row: intact.sketch(leaf) for row, leaf in tensors(intact).items()}
    path = intact.folder / "sketches.bin"
    damage(path, path.read_bytes())
    dump = run.dump()
    after = {row: sketch for row, leaf in tensors(dump).items() if (sketch := dump.sketch(leaf)) is not None}
    assert len(after) < len(before) and all(sketch.distance(before[row]) == 0 for row, sketch in after.items())
    assert len(caplog.records) == 1 and "sketches.bin" in caplog.text


def test_an_older_tensor_dump_has_sketches_of_its_files():
    (place,) = find_dumps(Path(__file__).parent.parent / "data" / "format1" / "pytorch_tensor")
    dump = read_dump(place.path)
    leaves = [leaf for leaf in tensors(dump).values() if leaf.data_name]
    assert leaves and [dump.sketch(leaf).norm for leaf in leaves] == pytest.approx([leaf.norm for leaf in leaves])


def test_a_large_tensor_that_is_written_unseen_gets_a_new_sketch(recording):
    values = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    array, run = values.numpy(), recording()
    with run.step():
        values.sum(), values.sum()
        array[[0, 1]] = array[[1, 0]]  # which leaves the four statistics as they are
        values.sum()
    dump = run.dump()
    first, same, changed = (call.leaves[0] for call in dump.calls)
    assert same.tensor == first.tensor and changed.origin == changed.row
    assert dump.sketch(changed).distance(RowSketch.of(array)) == 0 < dump.sketch(first).distance(RowSketch.of(array))
