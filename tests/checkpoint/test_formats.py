"""Each format, as its framework writes it, against a plain state dict."""

import argparse
import json
import os
import pickle
import random
import shutil
from itertools import product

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
    return {
        "fc.weight": torch.randn(5, 7, 3),
        "norm.weight": torch.randn(7).bfloat16(),
        "norm.count": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }


def test_the_formats_of_pytorch(compare, state, tmp_path):
    for folder in ("sharded", "dcp"):
        (tmp_path / folder).mkdir()
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, tmp_path / "sharded" / file)
    (tmp_path / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save(state, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    torch.save({name: torch.nn.Parameter(x, False) for name, x in state.items()}, tmp_path / "new", pickle_protocol=4)
    dcp.save({"model": state, "optimizer": {"lr": 1, "m": torch.ones(2)}}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for name in ("sharded", "old.bin", "new", "dcp"):
        assert compare(state, tmp_path / name) == {}
        assert statuses(compare({**state, "norm.count": torch.tensor(4)}, tmp_path / name)) == {"norm.count": "differs"}


def test_a_distributed_checkpoint_of_two_ranks(compare, state, tmp_path):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    whole = {"rows": torch.randn(6, 4), "columns": torch.randn(6, 4)}

    def save(rank):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        mesh = DeviceMesh("cpu", [0, 1])
        parts = {name: (x.chunk(2, axis)[rank].clone(), [Shard(axis)]) for axis, (name, x) in enumerate(whole.items())}
        dcp.save(
            {name: DTensor.from_local(x, mesh, at) for name, (x, at) in parts.items()}, checkpoint_id=tmp_path / "dcp"
        )

    torch.multiprocessing.start_processes(save, nprocs=2, start_method="fork")
    assert compare(whole, tmp_path / "dcp") == {}
    assert statuses(compare({**whole, "columns": whole["columns"].flip(0)}, tmp_path / "dcp")) == {
        "columns": "permuted"
    }


def test_mindspore_with_a_tensor_in_several_values(compare, state, tmp_path, monkeypatch):
    import mindspore as ms

    monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 1)  # KB
    state["wide"] = torch.randn(9, 11, 7)
    del state["empty"]
    kinds = {torch.bfloat16: ms.bfloat16, torch.float32: ms.float32, torch.int64: ms.int64}
    values = [
        {"name": name.replace("norm.weight", "norm.gamma"), "data": ms.Tensor(x.tolist(), kinds[x.dtype])}
        for name, x in state.items()
    ]
    ms.save_checkpoint(values, str(tmp_path / "net.ckpt"), crc_check=True, append_dict={"note": "text"})
    assert (tmp_path / "net.ckpt").read_bytes().count(b"wide") > 1
    assert compare(state, tmp_path / "net.ckpt") == {}


def megatron(folder, tp=1, pp=1, ep=1, vpp=1, gated=True):
    """Four layers of four experts, saved in shards. Returns the whole weights."""
    generator, shards, whole = torch.Generator().manual_seed(0), {}, {}
    rows, columns = (lambda w, t: w.chunk(tp)[t]), (lambda w, t: w.chunk(tp, 1)[t])
    halves = (lambda w, t: torch.cat([half.chunk(tp)[t] for half in w.chunk(2)])) if gated else rows
    for layer, (name, shape, cut), expert in product(
        range(4),
        [
            ("input_layernorm.weight", (4,), lambda w, t: w),
            ("self_attention.linear_qkv.weight", (12, 4), rows),
            ("mlp.experts.local_experts.{}.linear_fc1.weight", (8 + 8 * gated, 4), halves),
            ("mlp.experts.local_experts.{}.linear_fc1.bias", (8 + 8 * gated,), halves),
            ("mlp.experts.local_experts.{}.linear_fc2.weight", (4, 8), columns),
        ],
        range(4),
    ):
        weight = whole.setdefault(
            f"decoder.layers.{layer}.{name.format(expert)}", torch.randn(shape, generator=generator)
        )
        chunk, local = divmod(layer, 4 // pp // vpp)
        for t, e in product(range(tp), [expert // (4 // ep)] if "{}" in name else range(ep)):
            model = shards.setdefault((t, chunk % pp, e), {}).setdefault(f"model{chunk // pp if vpp > 1 else ''}", {})
            model[f"decoder.layers.{local}.{name.format(expert % (4 // ep))}"] = cut(weight, t).clone()
    sizes = {f"{kind}_model_parallel_size": size for kind, size in zip(("tensor", "pipeline", "expert"), (tp, pp, ep))}
    for (t, p, e), content in shards.items():
        path = folder / "iter_0000005" / (f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) + f"_{e:03}" * (ep > 1))
        path.mkdir(parents=True)
        torch.save({**content, "args": argparse.Namespace(**sizes, num_experts=4)}, path / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("5\n")
    return whole


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"tp": 2, "gated": False}, {"ep": 2}, {"pp": 2, "vpp": 2}, {"tp": 2, "pp": 2, "ep": 2}],
    ids=str,
)
def test_megatron_equals_itself_at_any_layout(compare, tmp_path, layout):
    whole = megatron(tmp_path / "one", gated=layout.get("gated", True))
    megatron(tmp_path / "many", **layout)
    assert compare(tmp_path / "one", tmp_path / "many") == {} == compare(whole, tmp_path / "many" / "iter_0000005")


def test_megatron_shards_that_disagree_or_are_missing(compare, tmp_path, capsys):
    whole, name = megatron(tmp_path / "many", tp=2), "decoder.layers.1.input_layernorm.weight"
    file = tmp_path / "many/iter_0000005/mp_rank_01/model_optim_rng.pt"
    content = torch.load(file, weights_only=False)
    content["model"][name] += 1
    torch.save(content, file)
    assert compare(whole, tmp_path / "many") == {
        name: "differs: the target checkpoint's shards hold different copies of it"
    }
    shutil.rmtree(file.parent)
    assert main(["config_check", "-c", *[str(tmp_path / "many")] * 2]) == 2
    assert "tensor rank 1, pipeline rank 0 and expert rank 0 is missing" in capsys.readouterr().err


def test_megatrons_stacked_layers_and_older_names(compare, tmp_path):
    stacked = torch.randn(2, 12, 4)
    dcp.save({"decoder.layers.self_attention.linear_qkv.weight": stacked}, checkpoint_id=tmp_path / "new", no_dist=True)
    (tmp_path / "new/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    layers = {f"layers.{index}.self_attention.query_key_value.weight": stacked[index] for index in range(2)}
    (tmp_path / "old/mp_rank_00").mkdir(parents=True)
    torch.save({"model": {"language_model": {"encoder": layers}}}, tmp_path / "old/mp_rank_00/model_optim_rng.pt")
    assert compare(tmp_path / "old", tmp_path / "new") == {}
    assert len(json.loads((tmp_path / "out.json").read_text())) == 2


def test_no_pickle_is_run(compare, state, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert compare(state, {**state, "trap": Trap()}) == {}
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Trap()))
    assert main(["config_check", "-c", *[str(tmp_path / "plain.pt")] * 2]) == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_damage_gives_a_verdict_or_names_the_file(state, tmp_path, capsys, save):
    save(state, tmp_path / "whole")
    whole, generator = (tmp_path / "whole").read_bytes(), random.Random(0)
    for trial in range(60):
        raw = bytearray(whole[: generator.randrange(len(whole))] if trial % 4 == 0 else whole)
        for _ in range(len(raw) and 2):
            raw[generator.randrange(min(len(raw), 600))] = generator.randrange(256)
        (tmp_path / "damaged").write_bytes(raw)
        status = main(["config_check", "-c", str(tmp_path / "whole"), str(tmp_path / "damaged"), "-o", str(tmp_path)])
        assert status == 0 or "/damaged" in capsys.readouterr().err
