"""Record three downloaded models at level mix, and check that their results keep every bit.

python benchmarks/recording_models.py                          with the debugger, and without
msprobe run benchmarks/recording_models.py --plain distilgpt2  prints the same digest as the first form
"""

import argparse
import hashlib
import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump


def train(model, **batch):
    loss = model.train()(**batch).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return [loss, *model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]


def generate(model):
    options = {"max_new_tokens": 4, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(tokens(), attention_mask=torch.ones(1, 8), pad_token_id=0, **options)
    return [output.sequences, *output.logits]


def tokens():
    return torch.arange(100, 108)[None]


GPT2 = partial(transformers.AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
CASES = {
    "distilgpt2": (GPT2, lambda model: train(model, input_ids=tokens(), labels=tokens()), None),
    "generate": (GPT2, generate, [1, 2]),
    "t5": (
        partial(transformers.AutoModelForSeq2SeqLM.from_pretrained, "google-t5/t5-small"),
        lambda model: train(model, input_ids=tokens(), labels=tokens()),
        None,
    ),
    "resnet": (
        partial(transformers.AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50"),
        lambda model: train(model, pixel_values=torch.randn(2, 3, 64, 64), labels=torch.tensor([1, 2])),
        None,
    ),
}


def digest(name, around):
    """Of the outputs, weights, gradients and random state."""
    load, work, token_range = CASES[name]
    model, hashed = load(), hashlib.sha1()
    torch.manual_seed(0)
    with around(model, token_range):
        tensors = work(model)
    for tensor in (*tensors, torch.get_rng_state()):
        hashed.update(tensor.detach().contiguous().numpy())
    return hashed.hexdigest()[:16]


@contextmanager
def recorded(folder, model, token_range):
    debugger = PrecisionDebugger(dump_path=folder, level="mix")
    debugger.start(model, token_range)
    yield
    debugger.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plain", nargs="+", choices=CASES, help="run these without the debugger, and nothing else")
    args = parser.parse_args()
    for name in args.plain or CASES:
        plain = digest(name, lambda *_: nullcontext())
        print(name, plain, flush=True)
        if not args.plain:
            with tempfile.TemporaryDirectory() as folder:
                assert digest(name, partial(recorded, folder)) == plain, "recording has changed the results"
                dump = read_dump(find_dumps(Path(folder))[0].path)
                assert not dump.problems, dump.problems
                print(f"  identical, with {len(dump.calls)} records", flush=True)


if __name__ == "__main__":
    main()
