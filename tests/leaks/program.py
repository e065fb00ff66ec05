"""A user's program with a secret in every place that is read. It is copied into a project's folder and run there."""

import enum
import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger, TrainerMon

SECRET, TEXT, IDS = json.loads(Path(sys.argv[1]).read_text())
Key = enum.Enum("Key", {"PRIVATE": SECRET})


class Model(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(1009, 24), nn.LayerNorm(24, eps), nn.Linear(24, 1009)
        self.hf_token, self.url = f"hf_{SECRET}", f"https://user:{SECRET}@example.org"
        self.keys, self.system_prompt, self.prompt_ids = [SECRET, 3], TEXT, IDS[0]
        self.norm.api_key = SECRET
        self.register_buffer("history", torch.tensor(IDS))

    def forward(self, ids, *notes, **options):
        hidden = self.norm(self.embed(ids))  # log in with S3CRET-comment
        hidden = nn.functional.gelu(hidden, approximate="tanh")
        return {"logits": self.head(hidden), "answer": TEXT, TEXT: ids.tolist()}


class Unreadable(torch.Tensor):
    @property
    def shape(self):
        raise ValueError(f"{TEXT} {SECRET}")


def train(model, optimizer):
    ids = torch.tensor(IDS)
    notes = TEXT, {SECRET: TEXT, TEXT: torch.ones(2)}, Key.PRIVATE, IDS, np.array(IDS), Path(SECRET), SECRET.encode()
    logits = model(ids, *notes, password="S3CRET-literal", copy=ids.float(), codes=nn.functional.one_hot(ids, 1009))
    logits = logits["logits"]
    nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward(retain_graph=True)
    nn.functional.cross_entropy(logits.transpose(1, 2), ids).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def set_up(eps):
    torch.manual_seed(0)
    model = Model(eps)
    return model, torch.optim.SGD([{"params": model.parameters(), "name": SECRET}], 0.1)


for folder, eps in (("golden", 1e-5), ("target", 0.1)):
    model, optimizer = set_up(eps)
    with PrecisionDebugger(dump_path=folder, level="mix", model=model):
        train(model, optimizer)

with PrecisionDebugger(dump_path="failing", level="L0", model=(layer := nn.Identity())):
    layer(torch.ones(2).as_subclass(Unreadable))

model, optimizer = set_up(1e-5)
Path("monitor.json").write_text(json.dumps({"xy_distribution": True, "wg_distribution": True, "stack_info": True}))
TrainerMon("monitor.json").set_monitor(model, optimizer=optimizer)
train(model, optimizer)
