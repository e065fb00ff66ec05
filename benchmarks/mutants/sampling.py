"""A sampling loop to be mutated: a penalty on repeats, a temperature, top-k and top-p filters, and seeded draws."""

import torch


def penalised(logits, ids):
    seen_scores = logits.gather(1, ids)
    new_scores = torch.where(seen_scores < 0, seen_scores * 1.3, seen_scores / 1.3)
    return logits.scatter(1, ids, new_scores)


def filtered(scores):
    threshold = scores.topk(20).values[:, -1:]
    scores = scores.masked_fill(scores < threshold, -torch.inf)
    sorted_scores, order = scores.sort(-1, descending=True)
    sorted_probs = sorted_scores.softmax(-1)
    before = sorted_probs.cumsum(-1) - sorted_probs
    dropped = (before > 0.9).scatter(1, order, before > 0.9)
    return scores.masked_fill(dropped, -torch.inf)


def extend(model, ids, generator):
    """Returns the longer texts, and the log-probabilities of their new tokens."""
    logits = model(ids).logits[:, -1].float()
    logits = penalised(logits, ids)
    logits = logits / 0.7
    logits = filtered(logits)
    probs = logits.softmax(-1)
    token = torch.multinomial(probs, 1, generator=generator)
    return torch.cat([ids, token], 1), probs.gather(1, token).log()
