"""Build a model with its changes and record its training, through the interface that we share with mindstudio-probe."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.faults import language, vision

DOWNLOADS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_SMOLLM2_LAYERS = 8  # of 30, which keeps a tensor dump to a few gigabytes
_TEXT = (
    "The committee met on a grey morning to decide whether the old bridge should be repaired or replaced. "
    "Nobody expected the engineer to arrive with a third plan, which involved a ferry, two cranes and a great deal of "
    "patience from the people who lived along the river and had been promised an answer by the end of the spring."
)


class Run(NamedTuple):
    model: str
    changes: frozenset[str]
    steps: int = 1
    seed: int = 0

    def value(self, key):
        """What follows `key:` in a change; None if there is no such change."""
        return next((change.partition(":")[2] for change in self.changes if change.startswith(f"{key}:")), None)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        return self.module(inputs)


def build(run):
    changes = set(run.changes)
    if run.model in DOWNLOADS:
        return _pretrained(run)
    kind = {"decoder": language.Decoder, "moe": language.Decoder, "encoder": language.Encoder, "cnn": vision.Cnn}
    base = {"routed"} if run.model == "moe" else set()
    torch.manual_seed(run.seed)
    reference = kind[run.model](base)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            if "norm" in name or ".bn." in name:
                weight.add_(0.1 * torch.randn_like(weight))
            elif weight.ndim == 2 and "embed" not in name and "position" not in name:
                weight.normal_(std=weight.shape[1] ** -0.5)
    model = kind[run.model](base | (set() if "mindspore" in changes else changes))
    model.load_state_dict(reference.state_dict(), strict=False)
    return model.bfloat16() if "cast_everything" in changes else _cast(model, changes)


def _cast(model, changes):
    """Weights and running statistics take the run's dtype; tables of frequencies stay in float32."""
    for dtype in changes & {"bfloat16", "float16", "float64"}:
        kept = [(module, module.inv_freq) for module in model.modules() if hasattr(module, "inv_freq")]
        model.to(getattr(torch, dtype))
        for module, frequencies in kept:
            module.inv_freq = frequencies
    return model


def _pretrained(run):
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    changes = set(run.changes)
    options = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    options = options if run.model == "distilgpt2" else {"num_hidden_layers": _SMOLLM2_LAYERS}
    attention = "sdpa" if "sdpa" in changes else "eager"
    model = AutoModelForCausalLM.from_pretrained(
        DOWNLOADS[run.model], dtype=torch.float32, attn_implementation=attention, use_cache=False, **options
    )
    if setting := run.value("set"):
        path, _, value = setting.partition("=")
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, json.loads(value))
    if path := run.value("exact_gelu"):
        model.get_submodule(path).act = nn.GELU()
    return model.bfloat16() if "cast_everything" in changes else _cast(model, changes)


@torch.no_grad()
def _damage(model, run):
    """Faults in the weights, and hooks that stand for a faulty kernel."""
    edits = {
        "transposed": lambda weight: weight.T.clone(),
        "reversed": lambda weight: weight.flip(0),
        "corrupted": lambda weight: weight + 0.3 * weight.std() * torch.randn_like(weight),
        "concatenated": lambda weight: (
            weight.view(language.HEADS, 3, -1, weight.shape[1]).transpose(0, 1).flatten(0, 2)
        ),
    }
    for key, edit in edits.items():
        if name := run.value(key):
            model.get_parameter(name).copy_(edit(model.get_parameter(name)))
    if name := run.value("frozen"):
        model.get_submodule(name).requires_grad_(False)
    if name := run.value("eval"):
        model.get_submodule(name).eval()
    if name := run.value("last_row_lost"):
        model.get_submodule(name).register_forward_hook(lambda _, __, out: F.pad(out[..., :-1, :], (0, 0, 0, 1)))


def _batches(run, rank):
    generator = torch.Generator().manual_seed(1000 * run.seed + rank + 100 * ("other_data" in run.changes))
    for _ in range(run.steps):
        if run.model == "cnn":
            yield (
                torch.randn(4, 3, 18, 18, generator=generator),
                torch.randint(vision.CLASSES, (4,), generator=generator),
            )
            continue
        if run.model in DOWNLOADS:
            from transformers import AutoTokenizer

            ids = AutoTokenizer.from_pretrained(DOWNLOADS[run.model])(_TEXT, return_tensors="pt").input_ids[:, :49]
        else:
            ids = torch.randint(language.VOCABULARY, (2, language.TOKENS + 1), generator=generator)
        yield ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def _optimizer(model, run):
    weights = [weight for name, weight in model.named_parameters() if name != run.value("not_optimised")]
    factor = 2 if "double_rate" in run.changes else 1
    if "adam" not in run.changes:
        return torch.optim.SGD(weights, lr=0.05 * factor, momentum=0.9 * ("sgd_momentum" in run.changes))
    return torch.optim.AdamW(weights, lr=1e-3 * factor, foreach="foreach" in run.changes)


def _backward(model, inputs, labels, changes):
    inputs = inputs.to(next(model.parameters()).dtype) if inputs.is_floating_point() else inputs
    if "warm_up" in changes:
        with torch.no_grad():
            model(inputs.flip(0))
    parts = 2 if "accumulate" in changes else 1
    for part, part_labels in zip(inputs.chunk(parts), labels.chunk(parts)):
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in changes):
            output = model(part)
        logits = getattr(output, "logits", output)
        smoothing = 0.1 * ("label_smoothing" in changes)
        loss = F.cross_entropy(logits.float().flatten(0, -2), part_labels.flatten(), label_smoothing=smoothing)
        loss = loss / parts if parts > 1 and "not_rescaled" not in changes else loss
        (loss * 1024 if "loss_scaling" in changes else loss).backward()


def _all_reduce(model, run):
    for name, weight in model.named_parameters():
        skips = name == run.value("skipped_all_reduce") and dist.get_rank() == 1
        dist.all_reduce(weight.grad.clone() if skips else weight.grad)  # it must still answer, or the others hang


def record(run, task, level, folder):
    """Record `run` into `folder`. Under torch.distributed, each rank calls this."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    if rank == 0 and "on_rank_1" in run.changes:
        run = run._replace(changes=frozenset({"two_ranks"}))
    config = Path(f"{folder}.{rank}.json")
    config.write_text(
        json.dumps({"task": task, "level": level, "dump_path": str(folder), "risk_level": "ALL", task: {}})
    )
    model = build(run).train()
    if "mindspore" in run.changes:
        from benchmarks.faults.ports import train_port
        from msprobe.mindspore import PrecisionDebugger

        train_port(model, _batches(run, rank), run.changes, PrecisionDebugger(str(config)))
        return
    from msprobe.pytorch import PrecisionDebugger

    _damage(model, run)
    model = Wrapper(model) if "wrapped" in run.changes else model
    model = model.to(memory_format=torch.channels_last) if "channels_last" in run.changes else model
    optimizer, debugger = _optimizer(model, run), PrecisionDebugger(str(config))
    for inputs, labels in _batches(run, rank):
        optimizer.zero_grad()
        debugger.start(model)
        _backward(model, inputs, labels, run.changes)
        if dist.is_initialized():
            _all_reduce(model, run)
        debugger.stop()
        optimizer.step()
        debugger.step()
