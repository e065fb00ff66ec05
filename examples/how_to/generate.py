"""Decode with a cache, and save the text. The mistake: each new token's position is one too high."""

import json
from pathlib import Path

import llama
import torch

model = llama.load()
text = torch.tensor([[1, 17, 42, 5, 99, 23]])
with torch.no_grad():
    output = model(text)
    for _ in range(4):
        token = output.logits[:, -1:].argmax(-1)
        text = torch.cat([text, token], 1)
        position = torch.tensor([[text.shape[1]]])
        output = model(token, position_ids=position, cache=output.cache)
Path("text.json").write_text(json.dumps(text.tolist()))
