"""Fine-tune with LoRA and a Trainer. It takes the options of TrainingArguments, and knows nothing of msprobe."""

import llama
import torch
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, Trainer, TrainingArguments

parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(max_steps=3, save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False)
(arguments,) = parser.parse_args_into_dataclasses()

model = get_peft_model(llama.load(), LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (32, 12))]
Trainer(model, arguments, train_dataset=data).train()
