"""`msprobe convert`: a mapping that was found on two layers converts a checkpoint of more."""

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.first_ports import cases, ports
from msprobe import copy_weights
from msprobe_core.checkpoint import writing
from msprobe_core.checkpoint.formats import open_checkpoint
from msprobe_core.cli import main
from msprobe_core.experiment.weights.recipes import Recipe


def convert(folder, mapping, source, destination):
    if mapping is not None:
        (folder / "weights.yaml").write_text(yaml.safe_dump(mapping))
    return main(["convert", "--mapping", *(str(folder / name) for name in ("weights.yaml", source, destination))])


def test_a_converted_llama_loads_in_its_port_and_gives_the_original_outputs(tmp_path, monkeypatch):
    model, inputs = cases.original("llama")
    copy_weights(
        cases.port("llama", "mindspore"), model, {"tokens": inputs[0]}, call=lambda model, tokens: model(tokens)
    ).save(tmp_path / "weights.yaml")
    monkeypatch.setattr(ports, "LAYERS", 11)
    monkeypatch.setattr(writing, "_SLAB", 1000)
    (model, (ids,)), port = cases.original("llama"), cases.port("llama", "mindspore")
    model.save_pretrained(tmp_path / "original", max_shard_size="100KB")
    assert convert(tmp_path, None, "original", "port.ckpt") == 0
    assert ms.load_param_into_net(port, ms.load_checkpoint(str(tmp_path / "port.ckpt"))) == ([], [])
    expected = model(torch.tensor(ids)).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(port(ms.Tensor(ids)).asnumpy(), expected, atol=1e-3)


class Conv1D(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class Model(nn.Module):
    def __init__(self, layers, is_port):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.Sequential(*(nn.Sequential() for _ in range(layers)))
        for block in self.blocks:
            for place, sizes in enumerate([(4, 6), (6, 6), (6, 4)]):
                name, layer = (str(place), nn.Linear(*sizes, False)) if is_port else ("abc"[place], Conv1D(*sizes))
                block.add_module(name, layer)
            if not is_port:
                block.register_buffer("counter", torch.tensor(3))
        self.gain = nn.Parameter(torch.randn((1, 1, 9) if is_port else 9))

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids))) * self.gain


@pytest.mark.parametrize("source", ["original.pt", "original.safetensors"])
def test_turned_reshaped_and_tied_weights_need_no_model_at_the_conversion(tmp_path, source):
    ids = torch.arange(6)[None]
    copy_weights(Model(2, True), Model(2, False), ids).save(tmp_path / "weights.yaml")
    model, port = Model(3, False), Model(3, True)
    torch.save(model.state_dict(), tmp_path / "original.pt")
    safetensors.torch.save_model(model, tmp_path / "original.safetensors")
    assert convert(tmp_path, None, source, "port.safetensors") == 0
    port.load_state_dict(safetensors.torch.load_file(tmp_path / "port.safetensors"))
    torch.testing.assert_close(port(ids), model(ids), rtol=1e-3, atol=1e-2)
    again = Model(3, True)
    copy_weights(again, model, mapping=tmp_path / "weights.yaml")
    torch.testing.assert_close(again(ids), model(ids), rtol=1e-3, atol=1e-2)


@settings(max_examples=20, deadline=None)
@given(
    st.sampled_from([1, 2, 4]), st.integers(0, 1), st.booleans(), st.booleans(), st.sampled_from(list(writing.WRITERS))
)
def test_a_checkpoint_gets_what_a_model_would(tmp_path_factory, groups, axis, transpose, splits, suffix):
    folder, random = tmp_path_factory.mktemp("convert"), np.random.default_rng(0)
    arrays = {name: random.normal(size=(12, 12)).astype(ml_dtypes.bfloat16) for name in "qk"}
    safetensors.numpy.save_file(arrays, folder / "a.safetensors")
    entry = {"golden": ["q", "k"], "groups": groups, "axis": axis, "transpose": transpose}
    entry |= {"split": [8, 16], "part": 1, "regroup": 2 if groups == 4 else None} if splits else {}
    assert convert(folder, {"w": entry}, "a.safetensors", f"b{suffix}") == 0
    written = open_checkpoint(folder / f"b{suffix}").weights["w"].array()
    np.testing.assert_array_equal(written, Recipe(**entry).values(arrays), strict=True)


WHOLE = {"l.*.w": "h.*.w"}


@pytest.mark.parametrize(
    ("mapping", "destination", "words"),
    [
        ({"l.0.w": "h.0.w"}, "b.ckpt", "1 of the source's weights would be left over"),
        (WHOLE | {"b": "h.0.b"}, "b.ckpt", "'h.0.b', which the source lacks"),
        (WHOLE | {"l.*.b": "x.*.b"}, "b.ckpt", "'x.*.b', which the source lacks"),
        ({"w": "h.*.w"}, "b.ckpt", "as many `*`"),
        ({"l.*.w": {"golden": "h.*.w", "split": [1, 1]}}, "b.ckpt", "`split` must add up to 3"),
        ({"h.*.w": None}, "b.ckpt", "nothing to write"),
        (WHOLE, "b.pt", ".safetensors or .ckpt"),
        (WHOLE, "a.safetensors", "never overwritten"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, mapping, destination, words):
    safetensors.numpy.save_file({f"h.{n}.w": np.full((3, 2), n) for n in range(2)}, tmp_path / "a.safetensors")
    before = (tmp_path / "a.safetensors").read_bytes()
    assert convert(tmp_path, mapping, "a.safetensors", destination) == 2
    assert words in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "weights.yaml"]
    assert (tmp_path / "a.safetensors").read_bytes() == before
