"""One architecture with seeded weights and a batch, and a step of it in any precision."""

import re

import torch
import transformers

from benchmarks.architectures import batches
from benchmarks.architectures.catalogue import ARCHITECTURES, CLASSES, USUAL
from benchmarks.trials.planting import is_float_tensor
from benchmarks.trials.true_results import take_step

_RANDOMNESS = re.compile("drop|jitter")
_DTYPES = {"bfloat16": torch.bfloat16, "float64": torch.float64}
_RATES = {"AdamW": 1e-3, "SGD": 0.1}


class Subject:
    def __init__(self, name, seed):
        self._architecture = ARCHITECTURES[name]
        self._class = getattr(transformers, self._architecture.model_class)
        torch.manual_seed(seed)
        self._batch = getattr(batches, self._architecture.inputs)()
        self.attention_mask = self._batch.get("attention_mask")
        model = self._new(torch.float32)
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases leave their initial ones and zeros, as in training
                weight.data += 0.1 * torch.randn_like(weight)
        self._state = model.state_dict()
        self.has_other_attention = model.config._attn_implementation != "eager"

    def _new(self, dtype, **options):
        defaults = self._class.config_class()
        usual = {name: value for name, value in USUAL.items() if hasattr(defaults, name)}
        steady = {name: 0.0 for name, value in vars(defaults).items() if _RANDOMNESS.search(name) and value}
        config = self._class.config_class(**usual | steady | self._architecture.settings, num_labels=CLASSES)
        return self._class._from_config(config, dtype=dtype, **options).train()

    def build(self, variant):
        """`variant` is a dtype's name, `autocast`, or `eager` for float32 with the attention spelled out."""
        options = {
            "eager": {"attn_implementation": "eager", "experts_implementation": "eager"},
            "float64": {"experts_implementation": "eager"},  # the grouped product has no such kernel
        }
        model = self._new(_DTYPES.get(variant, torch.float32), **options.get(variant, {}))
        model.load_state_dict(self._state)
        return model

    def step(self, model, variant, debugger=None):
        dtype = _DTYPES.get(variant, torch.float32)
        batch = {name: value.to(dtype) if is_float_tensor(value) else value for name, value in self._batch.items()}

        def compute():
            with torch.autocast("cpu", enabled=variant == "autocast"):
                output = model(**batch)
            return output.loss, {key: value for key, value in output.items() if is_float_tensor(value) and value.ndim}

        kind = self._architecture.optimizer
        optimizer = kind and getattr(torch.optim, kind)(model.parameters(), _RATES[kind])
        return take_step(dict(model.named_parameters()), compute, optimizer, debugger)
