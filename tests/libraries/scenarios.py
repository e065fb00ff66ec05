"""The recorder and the monitor under DeepSpeed, Megatron Core and FSDP2. It is run by test_training_libraries.py.

The libraries are imported once, and two ranks are forked that go through all scenarios. Each prints what passed.
"""

import datetime
import faulthandler
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tests.libraries import on_cpu  # isort: skip

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import nn
from torch.distributed.fsdp import fully_shard

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.compare.combine.nonfinite import trace_nonfinite
from msprobe_core.dump.reader import read_dump
from tests.libraries import recorded


def zero(stage):
    def wrap(model):
        return model, on_cpu.with_deepspeed(model, stage)[1]

    recorded.check(f"recorded_zero{stage}", wrap)
    torch.use_deterministic_algorithms(True)  # which fills the buffers from `torch.empty` with NaN
    recorded.losses(wrap, "mix", folder=f"buffers_zero{stage}")
    torch.use_deterministic_algorithms(False)
    dist.barrier()
    for step in Path(f"buffers_zero{stage}").glob("step*"):
        assert not trace_nonfinite((rank, read_dump(step / f"rank{rank}/dump.json")) for rank in range(2))


def zero_3_with_a_weight_that_its_module_never_uses():
    """Attention uses the weights of `out_proj` itself, and they are empty again when the model returns."""
    results = []
    for level in (None, "L0"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(4, 1, 4, 0.0))
        train = on_cpu.with_deepspeed(model, 3)[1]
        with PrecisionDebugger(dump_path="attention", level=level, model=model) if level else nullcontext():
            results.append([train(lambda model: model(torch.eye(4))[0, 0]).item() for _ in range(3)])
    assert results[0] == results[1]


def fsdp2():
    def wrap(model):
        fully_shard(model[2])
        return recorded.with_adam(fully_shard(model))

    recorded.check("fsdp2", wrap)


def megatron(sharded):
    dump = recorded.check(f"megatron_{sharded}", lambda layers: on_cpu.with_megatron(layers, sharded)[::2], sharded)
    reduction = next(call for call in dump.calls if call.op.startswith("reduce_scatter" if sharded else "all_reduce"))
    result, given = reduction.tensors("output")[0], reduction.tensors("input")[-1]
    dist.all_reduce(total := torch.tensor([[result.tensor.mean, given.tensor.mean]]))
    assert abs(total[0, 0] - 2 * total[0, 1]) < 1e-8 < abs(total[0, 1]), "the output of a coalesced call is the sum"


def megatron_tensor_parallel():
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "tensor_model_parallel_size": 2}
    config = TransformerConfig(**sizes, hidden_dropout=0.0, attention_dropout=0.0, use_cpu_initialization=True)
    tokens, future = torch.arange(8).view(2, 4), torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1)
    results = []
    for level in (None, "L0", "L1", "mix"):
        torch.manual_seed(0)
        model, train = recorded.with_adam(GPTModel(config, get_gpt_layer_local_spec(), 16, 4))
        with PrecisionDebugger(dump_path=f"gpt_{level}", level=level, model=model) if level else nullcontext():
            train(lambda model: model(tokens, tokens % 4, future, labels=tokens + 1).mean())
        results.append(torch.cat([parameter.flatten() for parameter in model.parameters()]))
    assert all(torch.equal(results[0], other) for other in results[1:])


def loss_scales(name, wrap):
    """Two runs in float16 whose scales are a factor of 2 apart, as dynamic ones are after one overflow."""
    for level in ("L0", "mix"):
        for scale in (512, 1024):
            model, train = wrap(recorded.network().half(), scale)
            with PrecisionDebugger(dump_path=f"{name}_{level}_{scale}", level=level, model=model):
                train(lambda model: model(recorded.batch(dist.get_rank()).half()).float().square().mean())
        dist.barrier()
        assert read_dump(Path(f"{name}_{level}_512/step0/rank0/dump.json")).header.loss_scale == 512
        if dist.get_rank() == 0:
            result = compare(f"{name}_{level}_1024", f"{name}_{level}_512", workers=1)
            assert result, (level, result)


def deepspeed_loss_scales(stage):
    loss_scales(f"scaled{stage}", lambda model, scale: (model, on_cpu.with_deepspeed(model, stage, False, scale)[1]))


def megatron_loss_scales():
    loss_scales("scaled", lambda layers, scale: on_cpu.with_megatron(layers, False, loss_scale=scale)[::2])


def scenarios():
    from tests.libraries import monitored  # it reads its rank as it is imported

    return {
        **{f"recorded_zero_{stage}": partial(zero, stage) for stage in (1, 2, 3)},
        "recorded_zero_3_attention": zero_3_with_a_weight_that_its_module_never_uses,
        **{f"loss_scales_zero_{stage}": partial(deepspeed_loss_scales, stage) for stage in (2, 3)},
        "recorded_fsdp2": fsdp2,
        **{f"monitored_zero_{stage}": partial(monitored.deepspeed, stage) for stage in (1, 2, 3)},
        "monitored_deepspeed_copies": partial(monitored.deepspeed, 0, bfloat16=True),
        "monitored_deepspeed_flat_copies": monitored.deepspeed_with_flat_copies,
        "megatron_on_cpu": on_cpu.point_megatron_at_the_cpu,
        "recorded_megatron": partial(megatron, sharded=False),
        "recorded_megatron_sharded": partial(megatron, sharded=True),
        "loss_scales_megatron": megatron_loss_scales,
        "monitored_megatron": partial(monitored.megatron, "whole32", False, torch.float32),
        "monitored_megatron_half": partial(monitored.megatron, "whole16", False, torch.bfloat16),
        "monitored_megatron_sharded": partial(monitored.megatron, "parts32", True, torch.float32),
        "monitored_megatron_sharded_half": partial(monitored.megatron, "parts16", True, torch.bfloat16),
        "monitored_megatron_sharded_mixed": partial(monitored.megatron, "mixed", True, torch.bfloat16, 4),
        "recorded_megatron_tensor_parallel": megatron_tensor_parallel,
    }


def main(rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    meeting, patience = f"file://{Path.cwd() / 'meeting'}", datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    for name, scenario in scenarios().items():
        faulthandler.dump_traceback_later(300, exit=True)  # says where a rank hangs
        if not sys.argv[1:] or any(word in name for word in (*sys.argv[1:], "on_cpu")):
            scenario()
            os.write(1, f"passed {name} {rank}\n".encode())


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
