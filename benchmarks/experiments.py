"""What `compare_models` finds in bfloat16, and what it costs. Downloads the models once.

python -m benchmarks.experiments distortions [--places 40] [--models distilgpt2 smollm2 resnet]
python -m benchmarks.experiments faults
python -m benchmarks.experiments inductor
python -m benchmarks.experiments speed [--tokens 512]
"""

import argparse
import copy
import random
import time
import warnings
from contextlib import contextmanager
from functools import partial

import torch
import transformers

import msprobe
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.dump.isolation import read_isolation
from msprobe_core.numerics.dtypes import roundoff

TEXT = "Two runs of a model should agree. When they do not, one call is to blame, and the rest only inherit its error."
DISTORTION = 0.03
NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet": "microsoft/resnet-50",
}


def load(name):
    """The float32 model and a short input."""
    if name == "resnet":
        coarse = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        image = torch.nn.functional.interpolate(coarse, 64, mode="bilinear")
        return transformers.AutoModelForImageClassification.from_pretrained(NAMES[name]), {"pixel_values": image}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAMES[name], dtype=torch.float32)
    return model, dict(transformers.AutoTokenizer.from_pretrained(NAMES[name])(TEXT, return_tensors="pt"))


@contextmanager
def fast_bfloat16_products():
    """Sum in float32 and round once, as PyTorch's own kernels do. Without bfloat16 instructions they crawl."""
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    library = torch.library.Library("aten", "IMPL")
    for op in ("mm", "addmm"):
        kernel = torch.library.get_kernel(f"aten::{op}", "CPU")

        def product(keys, *tensors, kernel=kernel, **scalars):
            wide = [tensor.float() if tensor.dtype is torch.bfloat16 else tensor for tensor in tensors]
            return kernel.call_boxed(keys, *wide, **scalars).to(tensors[0].dtype)

        library.impl(op, product, "CPU", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def distort(module, args, output, size=DISTORTION):
    """Add noise in proportion to the first output, out of the recorder's sight: no op or setting gives it away."""
    if isinstance(output, tuple):
        return (distort(module, args, output[0], size), *output[1:])
    if isinstance(output, dict):
        first = next(iter(output))
        output[first] = distort(module, args, output[first], size)
        return output
    with torch._C.DisableTorchFunction():
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return output + (size * output.detach().float().norm() * noise / noise.norm()).to(output.dtype)


def report_margins(result):
    """How close the healthy run comes to its bounds, and how many outputs have a bound below the distortion."""
    boundaries = read_isolation(result._request.target / "step0" / "rank0").boundaries
    bound = Rounding(roundoff("bfloat16")).bound
    forward = [one for one in boundaries if not one.is_gradient and not one.discrete]
    outputs = [one for one in forward if one.kind == "output"]
    print(
        f"  the worst forward value is at {max(one.error / bound(one.floor) for one in forward):.2f} of its bound;"
        f" {sum(bound(one.floor) < DISTORTION for one in outputs)} of {len(outputs)} outputs have a bound under 3%"
    )


def distortions(options):
    for name in options.models:
        golden, inputs = load(name)
        target = copy.deepcopy(golden).bfloat16()
        healthy = msprobe.compare_models(target, golden, inputs)
        print(f"{name}: the healthy model is {healthy.verdict}; {healthy.details.results}", flush=True)
        report_margins(healthy)
        modules, found = sorted(healthy.layers().module), 0
        for path in random.Random(options.seed).sample(modules, options.places):
            with target.get_submodule(path).register_forward_hook(distort):
                result = msprobe.compare_models(target, golden, inputs, gradients=not options.forward_only)
            causes = [(cause.module, cause.confirmed) for cause in result.causes]
            found += causes[:1] == [(path, True)]
            if causes != [(path, True)] or not result.details.complete:
                print(f"  in {path!r}: {result.verdict}, {causes[:4]}, whole: {result.details.complete}", flush=True)
        print(f"  named first and confirmed at {found} of {options.places} places", flush=True)


def faults(options):
    """In float32: small faults behind a large one, and quantised layers."""
    golden, inputs = load("distilgpt2")
    target = copy.deepcopy(golden)
    for path, size in (("h.0.mlp.c_fc", 0.8), ("h.2.attn", 0.002), ("h.4.ln_2", 0.001)):
        target.transformer.get_submodule(path).register_forward_hook(partial(distort, size=size))
    print(msprobe.compare_models(target, golden, inputs), flush=True)
    target = copy.deepcopy(golden)
    for path, bits in (("h.1.mlp.c_fc", 4), ("h.4.attn.c_proj", 6)):
        weight = target.transformer.get_submodule(path).weight.data
        step = weight.abs().amax(0) / (2 ** (bits - 1) - 1)
        weight.copy_((weight / step).round() * step)
    print(msprobe.compare_models(target, golden, inputs, gradients=False).layers().head(4).to_string())


def inductor(options):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.LayerNorm(32))
    print(msprobe.compare_models(torch.compile(model), model, torch.randn(8, 16)))


def speed(options):
    golden, _ = load("distilgpt2")
    target = copy.deepcopy(golden).to(getattr(torch, options.dtype))
    ids = torch.randint(golden.config.vocab_size, (1, options.tokens), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "labels": ids}

    def cost(action):
        start = time.process_time()
        return action(), time.process_time() - start

    def plain():
        for model in (target, golden):
            model(**inputs).loss.backward()
            model.zero_grad()

    baseline = min(cost(plain)[1] for _ in range(2))
    print(f"a forward and backward pass of both models: {baseline:.1f} s of CPU time")
    for label in ("healthy", "with a fault"):
        result, seconds = cost(lambda: msprobe.compare_models(target, golden, inputs))
        print(f"compare_models, {label}: {result.verdict} in {seconds:.1f} s, {seconds / baseline:.1f} times that")
        target.transformer.h[3].mlp.register_forward_hook(distort)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = {action.__name__: action for action in (distortions, faults, inductor, speed)}
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--places", type=int, default=40, help="in each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--forward-only", action="store_true", help="compare no gradients of the distorted models")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16", help="the target's, for speed")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with fast_bfloat16_products():
        benchmarks[options.what](options)


if __name__ == "__main__":
    main()
