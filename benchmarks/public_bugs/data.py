"""Masks and labels let the wrong tokens meet."""

import operator
from functools import partial

import torch
from torch.nn import functional as F
from transformers import AttentionInterface, LlamaForCausalLM, MistralForCausalLM, Qwen3ForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

from benchmarks.public_bugs.models import cast_weights, decoder, gradients, tokens


def windowed_attention(is_within, module, query, key, value, attention_mask, scaling, sliding_window, **ignored):
    positions = torch.arange(query.shape[2])
    distance = positions[:, None] - positions
    band = (distance >= 0) & is_within(distance, sliding_window)
    out = F.scaled_dot_product_attention(query, key, value, band, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


def window_one_too_wide(run, record):
    """A fused kernel's window holds one token more than eager attention's, in bfloat16. The twin's kernel is right."""
    AttentionInterface.register("windowed", partial(windowed_attention, operator.le if run == "bug" else operator.lt))
    kernel = "eager" if run == "golden" else "windowed"
    model = cast_weights(decoder(MistralForCausalLM, sliding_window=16, attn_implementation=kernel), torch.bfloat16)
    ids = tokens(shape=(2, 64))
    with record(model.eval()), torch.no_grad():
        return [model(ids).logits]


def packed_documents_leak(run, record):
    """A mask of ones turns off the detection of packed documents, so each attends to those before it.

    The twin passes a block-diagonal mask of its own.
    """
    model, lengths = decoder(Qwen3ForCausalLM), (20, 9, 35)
    ids = tokens(shape=(1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    labels = ids.masked_fill(positions == 0, -100)
    allowed = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    mask = {"golden": None, "bug": torch.ones_like(ids), "twin": allowed.log()[None, None]}[run]
    with record(model):
        model(ids, attention_mask=mask, position_ids=positions, labels=labels).loss.backward()
    return gradients(model)


def labels_shifted_twice(run, record):
    """The model shifts the labels, and so does the loss that it calls. The twin shifts once, by slicing."""

    def sliced_loss(logits, labels, vocab_size, **ignored):
        logits, labels = logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].flatten()
        return ForCausalLMLoss(logits, labels, vocab_size) if run == "bug" else F.cross_entropy(logits, labels)

    model, ids = decoder(LlamaForCausalLM), tokens()
    model.loss_function = ForCausalLMLoss if run == "golden" else sliced_loss
    with record(model):
        model(ids, labels=ids).loss.backward()
    return gradients(model)
