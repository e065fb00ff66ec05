"""Give each token of vLLM's texts its log-probability, as training does. The mistake: it forgets the temperature."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
for text in json.loads(Path("texts.json").read_text()):
    ids = torch.tensor([text])
    logits = model(ids, use_cache=False).logits[:, :-1].float()
    print(logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum().item())
