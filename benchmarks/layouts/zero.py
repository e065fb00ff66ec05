"""Train the perceptron with DeepSpeed's ZeRO, whose optimizer holds flat stretches of the weights."""

import os
from importlib import import_module

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist

from benchmarks.layouts.perceptron import build
from benchmarks.layouts.perceptron_weights import BATCH, INPUTS, TARGETS, WEIGHTS

KEEPS_ITS_GROUPS = True
"""DeepSpeed remembers the first process group, so each run needs new processes."""


def run(run, recording):
    rank = dist.get_rank()
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(run.ranks)}
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # gloo does without this extension
    model = build()
    zero = {"stage": run.count("stage"), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": BATCH // run.ranks, "zero_optimization": zero, "gradient_clipping": 0}
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5), config=config)
    x, y = (torch.tensor(whole[rank :: run.ranks]) for whole in (INPUTS, TARGETS))
    with recording(model=model):
        engine.backward((engine(x) - y).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {
            name: (range(one.numel()), one.detach().numpy() - WEIGHTS[name]) for name, one in model.named_parameters()
        }
