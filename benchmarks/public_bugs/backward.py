"""The logits are right and the gradients are wrong."""

import warnings
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM, Qwen2ForCausalLM

from benchmarks.public_bugs.models import VOCABULARY, WIDTH, decoder, gradients, tokens


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, stride):
        log_probabilities = logits - logits.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(log_probabilities.exp() - F.one_hot(labels, VOCABULARY))
        ctx.stride = stride
        return -log_probabilities.gather(1, labels[:, None]).squeeze(1)

    @staticmethod
    def backward(ctx, incoming):
        (slope,) = ctx.saved_tensors
        return slope * incoming.contiguous().as_strided((len(slope), 1), (ctx.stride, 1)), None, None


class TokenLoss(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, logits, labels):
        return self.kernel(logits.flatten(0, 1), labels.flatten()).view_as(labels)


class MaskedLossModel(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.decoder, self.loss = decoder(LlamaForCausalLM), TokenLoss(kernel)

    def forward(self, ids, labels, is_answer):
        return (self.loss(self.decoder(ids).logits, labels) * is_answer).sum() / is_answer.sum()


def loss_kernel_reads_one_gradient(run, record):
    """A fused loss gives every token the first one's incoming gradient, which is zero. The twin's kernel is right."""

    def fused(logits, labels):
        return FusedCrossEntropy.apply(logits, labels, 0 if run == "bug" else 1)

    model = MaskedLossModel(partial(F.cross_entropy, reduction="none") if run == "golden" else fused)
    ids, labels = tokens(0), tokens(1)
    is_answer = (torch.arange(32) >= torch.tensor([[5], [12], [8], [20]])).float()
    with record(model):
        model(ids, labels, is_answer).backward()
    return gradients(model)


class Classifier(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.embed = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 128, 0.0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x[:, 0])


def checkpoint_cuts_gradients(run, record):
    """After frozen embeddings, reentrant checkpoints leave only the head to train. The twin's are not reentrant."""
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
    model = Classifier(
        (lambda block, x: block(x)) if run == "golden" else partial(checkpoint, use_reentrant=run == "bug")
    )
    ids, labels = tokens(), torch.tensor([0, 3, 1, 4])
    with record(model):
        F.cross_entropy(model(ids), labels).backward()
    return gradients(model)


def accumulation_averages_means(run, record):
    """Micro-batches with unequal numbers of labels get equal weight. The twin computes the right loss in the loop."""
    model = decoder(Qwen2ForCausalLM)
    batches = [tokens(index, (2, 32)) for index in range(2)]
    labels = [ids.masked_fill(torch.arange(32) < prompt, -100) for ids, prompt in zip(batches, (6, 14))]
    count = sum(int((part != -100).sum()) for part in labels)
    with record(model):
        for ids, answers in zip(batches, labels):
            if run == "golden":
                loss = model(ids, labels=answers, num_items_in_batch=count).loss
            elif run == "bug":
                loss = model(ids, labels=answers).loss / len(batches)
            else:
                loss = F.cross_entropy(model(ids).logits[:, :-1].mT, answers[:, 1:], reduction="none").sum() / count
            loss.backward()
    return gradients(model)
