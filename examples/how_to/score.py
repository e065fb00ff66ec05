"""Pass the text of generate.py through the model whole, as training does."""

import json
from pathlib import Path

import llama
import torch

text = torch.tensor(json.loads(Path("text.json").read_text()))
llama.load().train()(text, labels=text, use_cache=False).loss.backward()
