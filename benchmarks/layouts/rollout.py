"""Sample from a model, or score the sampled text in one of the ways of reinforcement learning.

The options of the sampler hold for both, so that both have one text. `scores` and those after it are the scorer's.
"""

import torch
from torch.nn import functional

from benchmarks.layouts.engine import VOCABULARY, tiny_model

PROMPTS = torch.randint(2, VOCABULARY, (3, 5), generator=torch.Generator().manual_seed(0))[[0, 0, 1, 2]]
START, NEW_TOKENS, TEMPERATURE = PROMPTS.shape[1], 6, 0.5


def run(run, recording):
    sample = _sample_by_hand if "by_hand" in run else _sample
    sampler = tiny_model("llama").to(getattr(torch, run.get("dtype", "float32")))
    if "scores" in run:
        text, model = sample(run, sampler)[0], tiny_model("llama")
        with recording(model=model):
            log_probs = _score(run, model, text)
            log_probs.sum().backward()
    else:
        with recording(model=sampler):
            text, log_probs = sample(run, sampler)
        log_probs = log_probs()
    return {"log_probs": (torch.arange(log_probs.numel()), log_probs.detach().float())}


def _sample(run, model):
    """The text, and what gives its log-probabilities. With `reports` the run has computed them."""
    torch.manual_seed(0)
    options = {"temperature": TEMPERATURE, "top_k": int(run.get("top_k", 0)), "top_p": float(run.get("top_p", 1))}
    options |= {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    output = model.generate(PROMPTS, do_sample=True, output_scores=True, return_dict_in_generate=True, **options)

    def log_probs():
        return model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)

    if "reports" in run:
        log_probs()
    return output.sequences, log_probs


@torch.no_grad()
def _sample_by_hand(run, model):
    torch.manual_seed(0)
    tokens, log_probs, cache = [PROMPTS], [], None
    for _ in range(NEW_TOKENS):
        output = model(tokens[-1], cache=cache)
        distribution = torch.distributions.Categorical(logits=output.logits[:, -1] / TEMPERATURE)
        token, cache = distribution.sample(), output.cache
        tokens.append(token[:, None])
        log_probs.append(distribution.log_prob(token))
    return torch.cat(tokens, 1), lambda: torch.stack(log_probs, 1)


def _score(run, model, text):
    logits = model(text, use_cache=False).logits / float(run.get("temperature", TEMPERATURE))
    logits = logits[:, START:] if "unshifted" in run else logits[:, START - 1 : -1]
    labels = text[:, START:].roll(1, 1) if "rolled" in run else text[:, START:]
    if "filters" in run:
        logits = logits.masked_fill(logits < logits.topk(run.count("top_k")).values[..., -1:], -torch.inf)
    return SCORERS[run.get("scores")](logits, labels)


def _gather(logits, labels):
    return logits.gather(-1, labels[..., None])[..., 0]


SCORERS = {
    "gather": lambda logits, labels: _gather(logits.log_softmax(-1), labels),
    "entropy": lambda logits, labels: -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none"),
    "logsumexp": lambda logits, labels: _gather(logits, labels) - logits.logsumexp(-1),
    "index": lambda logits, labels: logits.flatten(0, 1).log_softmax(1)[torch.arange(labels.numel()), labels.flatten()],
    "rows": lambda logits, labels: torch.stack([_gather(x.softmax(-1), y).log() for x, y in zip(logits, labels)]),
}
