"""A training script to be mutated: a smoothed loss with a penalty, accumulation, clipping and a schedule."""

import math

import torch


def token_loss(logits, ids, mask):
    scores = logits[:, :-1].float()
    labels = ids[:, 1:]
    weights = mask[:, 1:].float()
    log_probs = torch.log_softmax(scores, -1)
    right_loss = -log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    uniform_loss = -log_probs.mean(-1)
    smooth_loss = 0.9 * right_loss + 0.1 * uniform_loss
    penalty = torch.logsumexp(scores, -1) ** 2
    total_loss = smooth_loss + 0.01 * penalty
    return (total_loss * weights).sum() / weights.sum()


def learning_rate(step):
    warm_up = min(1.0, (step + 1) / 2)
    decay = 0.5 * (1 + math.cos(math.pi * step / 8))
    return 0.2 * warm_up * decay


def update(model, optimizer, batches, step):
    for ids, mask in batches:
        logits = model(ids, attention_mask=mask).logits
        loss = token_loss(logits, ids, mask)
        loss = loss / len(batches)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
