"""Every entry and every file is compared, or named as left out, or a doubt."""

import argparse
import copy
import json
import random
import shutil
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from msprobe_core.cli import main
from tests.checkpoint.conftest import statuses

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {"fc.weight": torch.randn(4, 3), "fc.bias": torch.randn(4)}


def other(state):
    return {name: torch.randn_like(tensor) for name, tensor in state.items()}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return folder


def places(node, path=()):
    if isinstance(node, argparse.Namespace):
        node = vars(node)
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(item, dict | list | deque | argparse.Namespace):
            yield from places(item, (*path, key))
        else:
            yield node, key, (*path, key)


def changed(value, generator):
    if isinstance(value, torch.Tensor | np.ndarray):
        value.reshape(-1)[generator.randrange(len(value.reshape(-1)))] += 1
        return value
    return value + {str: "x", bytes: b"x"}.get(type(value), 1)


def test_a_change_to_any_one_entry_or_file_is_not_clear(compare, state, tmp_path):
    generator = random.Random(0)
    beside = {"head": torch.randn(2, 4), "mean": np.arange(3.0), "gain": 0.5, "queue": deque([torch.randn(2)])}
    beside |= {"config": argparse.Namespace(act="gelu", widths=[3, 4], eps=np.float32(1)), "ids": torch.arange(300)}
    files = {
        "model-00001-of-00002.safetensors": state,
        "model-00002-of-00002.safetensors": {"out.weight": torch.randn(2, 4).bfloat16()},
        "pytorch_model.bin": other(state),
        "ema.safetensors": other(state),
        "value_head.pt": {"value.weight": torch.randn(1, 4)},
        "2_Dense/model.safetensors": other(state),
        "deep/er/last.ckpt": {"state_dict": other(state), "ema": other(state), **beside},
        "table.npz": {"rows": np.ones((2, 2))},
        "config.json": {"rope": {"theta": 10000}, "hidden_act": "silu"},
        "weights.raw": b"\0\1\2",
    }
    golden = write(tmp_path / "golden", files)
    assert compare(golden, write(tmp_path / "same", files)) == {} and compare.is_clear
    for index, (_, _, path) in enumerate(places(files)):
        target = copy.deepcopy(files)
        holder, key, _ = list(places(target))[index]
        holder[key] = changed(holder[key], generator)
        compare(golden, write(tmp_path / "target", target))
        assert not compare.is_clear, path
    for name in files.keys() - {"config.json"}:
        shutil.rmtree(tmp_path / "target")
        write(tmp_path / "target", {kept: files[kept] for kept in files if kept != name})
        compare(*generator.sample([golden, tmp_path / "target"], 2))
        assert not compare.is_clear, name


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_what_lies_beside_the_model_is_compared(compare, state, tmp_path, protocol):
    for name, number in (("golden", 0), ("target", 1)):
        beside = {"head": torch.full((2,), number), "mean": np.asfortranarray(np.eye(2, 3) * number), "on": {number}}
        torch.save({"model": state, **beside, "epoch": number}, tmp_path / name, pickle_protocol=protocol)
    found = compare(tmp_path / "golden", tmp_path / "target")
    assert statuses(found) == dict.fromkeys(("head", "mean", "on"), "differs")
    assert list(compare.left_out["golden"]) == ["epoch"]


def test_two_entries_of_one_name_are_both_compared(compare, state):
    golden = {"model": state, "fc": other(state)["fc.bias"], "fc.bias": torch.ones(4)}
    assert list(compare(golden, {**golden, "model": {**state, "fc.bias": torch.zeros(4)}})) == ["fc.bias"]
    assert list(compare(golden, {**golden, "fc.bias": torch.zeros(4)})) == ["fc.bias (2)"]


def test_a_pickled_module_has_the_names_of_its_state_dict(compare, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.ReLU())
    torch.save(model, tmp_path / "relu.pt")
    assert compare(model.state_dict(), tmp_path / "relu.pt") == {}
    model[2] = torch.nn.GELU()
    torch.save(model, tmp_path / "gelu.pt")
    assert list(compare(tmp_path / "relu.pt", tmp_path / "gelu.pt")) == ["2.__class__"]


def test_an_export_need_not_have_the_state_of_its_training(compare, tmp_path):
    model = torch.nn.Linear(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = model.state_dict()
    training = {"opt": optimizer.state_dict(), "rng_state": torch.get_rng_state(), "best_loss": torch.tensor(0.1)}
    training |= {"model_ema": other(state), "args": argparse.Namespace(lr=0.1), "lr_scheduler": {"last_epoch": 3}}
    assert compare({"model": state, **training}, state) == {}
    assert {name.partition(".")[0] for name in compare.left_out["golden"]} == set(training)
    assert "model_ema.weight" in compare.printed


@pytest.mark.parametrize("key", ["optimizer", "chained_0.optimizer", "app.optim"])
def test_optimizer_state_of_a_distributed_checkpoint_is_left_out(compare, state, tmp_path, key):
    moments = {f"{key}.state.exp_avg.{name}": tensor for name, tensor in other(state).items()}
    dcp.save({"app": {"model": state}, **moments, "step": 3}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert compare(state, tmp_path / "dcp") == {}
    assert set(compare.left_out["target"]) == {*moments, "step"}


@pytest.mark.parametrize("name", ["optimizer.fc.weight", "scaler.mean", "linear.fc.weight", "step", "rng.noise"])
def test_a_weight_with_a_name_like_training_state_is_compared(compare, state, name):
    shape = (1,) if name == "step" else (4, 3)
    assert list(compare({**state, name: torch.ones(shape)}, {**state, name: torch.zeros(shape)})) == [name]


def test_mindspores_training_checkpoint_against_a_state_dict(compare, tmp_path):
    import mindspore as ms

    net = ms.nn.SequentialCell(ms.nn.Dense(3, 4), ms.nn.BatchNorm1d(4))
    trained = ms.nn.TrainOneStepCell(net, ms.nn.Adam(net.trainable_params()))
    ms.save_checkpoint(trained, str(tmp_path / "net.ckpt"), append_dict={"epoch_num": 2})
    twin = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).state_dict()
    twin |= {name: torch.tensor(value.asnumpy()) for name, value in net[0].parameters_dict().items()}
    assert compare(twin, tmp_path / "net.ckpt") == {}
    assert {"moment1.0.weight", "global_step", "learning_rate"} <= set(compare.left_out["target"])
    assert list(compare.left_out["golden"]) == ["1.num_batches_tracked"]


def test_a_buffer_that_no_model_loads_may_be_dropped_from_all_layers(compare, state):
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 3, 3).tril() for layer in range(2)}
    assert compare({**state, **masks, "position_ids": torch.arange(5)[None]}, state) == {}
    assert list(compare({**state, "position_ids": torch.arange(5).flip(0)}, state)) == ["position_ids"]
    assert list(compare({**state, **masks}, {**state, "h.0.attn.bias": masks["h.0.attn.bias"]})) == ["h.1.attn.bias"]


def test_a_published_folder_against_its_export(compare, state, tmp_path):
    published = {
        "model.safetensors": state,
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(state, "model.safetensors")},
        "flax_model.msgpack.index.json": {"weight_map": {"fc/kernel": "flax_model-00001-of-00001.msgpack"}},
        "flax_model-00001-of-00001.msgpack": b"\x82\0",
        "pytorch_model.bin": state,
        "original/consolidated.00.pth": {f"meta.{name}": tensor.flip(0).half() for name, tensor in state.items()},
        "checkpoint-5/model.safetensors": other(state),
        "optimizer.pt": {"moments": torch.ones(2)},
        "tokenizer.model": b"\n\0",
        "README.md": b"\n# A model",
        ".git/HEAD": b"",
        "config.json": {"hidden_size": 4, "transformers_version": "4.1", "torch_dtype": "float32"},
    }
    export = {"model.safetensors": state, "config.json": {"hidden_size": 4, "transformers_version": "5.0"}}
    assert compare(write(tmp_path / "published", published), write(tmp_path / "export", export)) == {}
    named = [*compare.left_out["golden"], "model.safetensors"]
    assert all(any(name.startswith(file.partition("/")[0]) for name in named) for file in published)
    assert compare(state, tmp_path / "published/model.safetensors.index.json") == {}


def test_what_cannot_be_read_is_a_doubt(compare, state, tmp_path):
    assert statuses(compare({**state, "mask": torch.eye(2)}, {**state, "mask": torch.eye(2).to_sparse()})) == {
        "mask": "unread"
    }
    assert compare.printed.startswith("inconclusive")
    half = write(tmp_path / "half", {"model-00001-of-00002.safetensors": state})
    assert "only 1 of its 2 shards" in compare(half, half)["model.safetensors"]


def test_placeholders_of_a_sharded_model_are_not_equal(compare, state, tmp_path, capsys):
    partial = {**state, "fc.weight": torch.empty(0)}
    assert statuses(compare(partial, partial)) == {"fc.weight": "unread"}
    torch.save({"fc.weight": torch.empty(0)}, tmp_path / "empty.pt")
    assert main(["config_check", "-c", *[str(tmp_path / "empty.pt")] * 2]) == 2
    assert "empty placeholder" in capsys.readouterr().err


def test_text_is_not_shown(compare, state, tmp_path):
    found = compare({**state, "hub": "hf_first"}, {**state, "hub": "hf_second"})
    assert list(found) == ["hub"] and "hf_" not in compare.printed + (tmp_path / "out.json").read_text()
