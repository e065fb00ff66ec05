"""Checkpoints that DeepSpeed and Megatron Core wrote, against the whole weights that they give. See `write_samples`."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from msprobe_core.cli import main
from tests.checkpoint.conftest import statuses

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = Path(__file__).parents[1] / "data/checkpoints"
RANK_0 = "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"


@pytest.mark.parametrize("path", ["zero2", "zero2/global_step1", "zero3", "zero3/global_step1", f"zero3/{RANK_0}"])
def test_zero_has_the_weights_that_deepspeed_joins(compare, path):
    found = compare(SAMPLES / f"{path[:5]}.safetensors", SAMPLES / path)
    assert compare.is_clear and "all 9 weights" in compare.printed
    assert set(statuses(found).values()) == ({"cast"} if path.startswith("zero2") else set())


@pytest.mark.parametrize("within", ["", RANK_0])
def test_zero3_checkpoints_of_different_models_differ(compare, tmp_path, within):
    shutil.copytree(SAMPLES / "zero3", tmp_path / "other")
    file = tmp_path / "other/global_step1/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    last_row = load_file(SAMPLES / "zero3.safetensors")["0.weight"][-1].numpy().tobytes()
    assert file.read_bytes().count(last_row) == 1
    file.write_bytes(file.read_bytes().replace(last_row, bytes(len(last_row))))
    assert statuses(compare(SAMPLES / "zero3" / within, tmp_path / "other" / within)) == {"0.weight": "differs"}


def test_one_file_of_zero3_is_not_enough(tmp_path, capsys):
    copy = shutil.copy(SAMPLES / "zero3" / RANK_0, tmp_path)
    assert main(["config_check", "-c", copy, copy]) == 2
    assert "zero_pp_rank_0_mp_rank_00_optim_states.pt is missing" in capsys.readouterr().err


@pytest.mark.parametrize("parallel", ["tensor", "expert", "pipeline"])
def test_megatrons_shards_of_a_mixture_of_experts(compare, tmp_path, parallel):
    shards, whole = SAMPLES / f"megatron_{parallel}", load_file(SAMPLES / f"megatron_{parallel}.safetensors")
    assert compare(shards, shards) == {}
    dcp.save(whole | {"chained_0.optimizer.state.m": torch.ones(2)}, checkpoint_id=tmp_path / "dist", no_dist=True)
    (tmp_path / "dist/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert compare(tmp_path / "dist", shards) == {}, compare.printed
