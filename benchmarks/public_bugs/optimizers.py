"""The gradients are right and the update is wrong."""

from contextlib import nullcontext

import torch
from torch.nn.utils import parameters_to_vector
from transformers import LlamaForCausalLM, Qwen3ForCausalLM

from benchmarks.public_bugs.models import decoder, tokens


def train(model, optimizer, steps, record):
    """Take these steps, and return how the weights moved."""
    before = parameters_to_vector(model.parameters())
    for step in steps:
        ids = tokens(step)
        with record(model):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return [parameters_to_vector(model.parameters()) - before]


def norm_weights_decayed(run, record):
    """Only `nn.LayerNorm` is exempt from weight decay, so the model's own RMSNorm is not.

    The twin exempts by rank rather than by name, lists its groups the other way round, and uses the fused kernel.
    """
    model = decoder(LlamaForCausalLM)
    is_exempt = {
        "golden": lambda name, weight: "norm" in name,
        "bug": lambda name, weight: isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.LayerNorm),
        "twin": lambda name, weight: weight.ndim < 2,
    }[run]
    decayed, exempt = {"params": [], "weight_decay": 0.1}, {"params": [], "weight_decay": 0.0}
    for name, weight in model.named_parameters():
        (exempt if is_exempt(name, weight) else decayed)["params"].append(weight)
    optimizer = torch.optim.AdamW([exempt, decayed] if run == "twin" else [decayed, exempt], 1e-3, fused=run == "twin")
    return train(model, optimizer, range(3), record)


def moments_lost_on_resume(run, record):
    """A resumed run starts Adam's moments and step count afresh, while the golden run was never interrupted.

    The twin restores them, and resumes with eager attention.
    """
    model = decoder(Qwen3ForCausalLM)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    train(model, optimizer, range(4), nullcontext)
    if run != "golden":
        saved, optimizer = optimizer.state_dict(), torch.optim.AdamW(model.parameters(), 3e-4)
        optimizer.load_state_dict(saved | {"state": {}} if run == "bug" else saved)
    if run == "twin":
        model.set_attn_implementation("eager")
    return train(model, optimizer, range(4, 6), record)
