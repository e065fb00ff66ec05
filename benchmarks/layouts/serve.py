"""Serve the decoder as an engine does: flat batches, a paged cache, and requests that come and go."""

import torch
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.layouts import decoder
from benchmarks.layouts.collectives import Group

PROMPTS, NEW_TOKENS, CHUNK, AT_ONCE = (7, 3, 10, 5), (4, 6, 3, 5), 6, 3
LONGEST = 16


def run(run, recording):
    mesh = init_device_mesh("cpu", (1, run.count("tp")))
    split = decoder.Split(run, Group(mesh.get_group(1)), Group(mesh.get_group(0)))
    model = decoder.load(decoder.Decoder(split), decoder.whole_weights(False))
    random = torch.Generator().manual_seed(0)
    texts = [torch.randint(2, decoder.VOCABULARY, (a + b,), generator=random) for a, b in zip(PROMPTS, NEW_TOKENS)]
    places, logits, cache = [], [], {}
    with torch.no_grad(), recording(model=model):
        for work in (
            _schedule(texts) if "engine" in run else ([(at, range(len(text)))] for at, text in enumerate(texts))
        ):
            requests = torch.tensor([request for request, span in work for _ in span])
            positions = torch.tensor([position for _, span in work for position in span])
            tokens = torch.cat([texts[request][span.start : span.stop] for request, span in work])
            if "engine" in run:
                decoding = positions >= torch.tensor(PROMPTS)[requests]
                given = positions + decoding * ("position_offset" in run)
                output = model(tokens, given, _paged_attention(run, cache, requests, positions, decoding))
            else:
                output = model(tokens[None])[0]
            places.append(requests * LONGEST + positions)
            logits.append(output.float())
    columns = split.tensor.mine(torch.arange(decoder.VOCABULARY), 0)
    return {"logits": (torch.cat(places)[:, None] * decoder.VOCABULARY + columns, torch.cat(logits))}


def _schedule(texts):
    done = [0] * len(texts)
    while running := [request for request, text in enumerate(texts) if done[request] < len(text)][:AT_ONCE]:
        work = []
        for request in sorted(running, key=lambda request: done[request] < PROMPTS[request]):
            start = done[request]
            done[request] = max(start + 1, min(start + CHUNK, PROMPTS[request]))
            work.append((request, range(start, done[request])))
        yield work


def _paged_attention(run, cache, requests, positions, decoding):
    def attend(path, q, k, v):
        keys, values = cache.setdefault(path, k.new_zeros(2, len(PROMPTS) * LONGEST, *k.shape[1:]))
        slots = requests * LONGEST + positions
        written = slots - decoding.long() * (run.get("wrong_slot") == path)
        keys[written], values[written] = k, v
        every = torch.arange(len(keys))
        return decoder.attention(q, keys, values, (every >= requests[:, None] * LONGEST) & (every <= slots[:, None]))

    return attend
