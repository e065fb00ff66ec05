"""One step leaves something behind that spoils a later one."""

from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM

from benchmarks.public_bugs.models import cast_weights, decoder, tokens

CHANNELS = 16


class ConvolutionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False), nn.BatchNorm2d(CHANNELS)

    def forward(self, x):
        return x + F.silu(self.norm(self.conv(x)))


class ImageClassifier(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.stem, self.head = nn.Conv2d(3, CHANNELS, 3, stride=2), nn.Linear(CHANNELS, 10)
        self.blocks = nn.ModuleList(ConvolutionBlock() for _ in range(2))

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = self.call(block, x) if self.training else block(x)
        return self.head(x.mean((2, 3)))


@contextmanager
def scratch_buffers(module):
    kept = dict(module.named_buffers())
    for name, buffer in kept.items():
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for name, buffer in kept.items():
            setattr(module, name, buffer)


def running_statistics_updated_twice(run, record):
    """Recomputation updates batch norm's statistics again, which shows in evaluation. The twin recomputes on copies."""
    calls = {
        "golden": lambda block, x: block(x),
        "bug": lambda block, x: checkpoint(block, x, use_reentrant=False),
        "twin": lambda block, x: checkpoint(
            block, x, use_reentrant=False, context_fn=lambda: (nullcontext(), scratch_buffers(block.norm))
        ),
    }
    model = ImageClassifier(calls[run])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    *training, validation = torch.randn(3, 8, 3, 17, 17)
    for images, labels in zip(training, torch.randint(10, (2, 8))):
        with record(model):
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    with record(model.eval()), torch.no_grad():
        return [model(validation)]


def rotary_frequencies_not_reset(run, record):
    """Dynamic rotary scaling forgets that it grew, so a short prompt gets a long one's frequencies.

    The twin serves in float16.
    """
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}
    model = decoder(LlamaForCausalLM, max_position_embeddings=32, rope_parameters=rope).eval()
    if run == "twin":
        cast_weights(model, torch.float16)
    for request, length in enumerate((64, 24)):
        ids = tokens(request, (1, length))
        with record(model), torch.no_grad():
            logits = model(ids).logits
        if run == "bug":  # the grown length was stored under another name
            model.model.rotary_emb.max_seq_len_cached = 32
    return [logits]
