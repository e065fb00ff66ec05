"""Record the healthy and the faulty pairs of one model. A fault's size is found without msprobe."""

import copy
import pydoc_data.topics
import random
from contextlib import nullcontext

import torch
import transformers

from benchmarks.effects.kernel_faults import CHANGES, find_sites, planted
from benchmarks.trials.scoreboard import Trial
from benchmarks.trials.true_results import apart
from msprobe.pytorch import PrecisionDebugger

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRETRAINED = {
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "smollm2": (transformers.AutoModelForCausalLM, SMOLLM2),
    "t5": (transformers.T5EncoderModel, "google-t5/t5-small"),
    "dinov2": (transformers.AutoModel, "facebook/dinov2-small"),
    "resnet": (transformers.AutoModel, "microsoft/resnet-50"),
}
ONLY_HEALTHY = ("deep", "long")
FAULTS_OF_A_KIND = 2  # for each golden run
EFFECT = 2.0
LARGEST_SIZE = 4.0


def load(name, seed):
    """The float32 model and its inputs. The text is a stretch of Python's own documentation."""
    torch.manual_seed(seed)
    if name == "deep":
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 500}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=48, **sizes))
        return model, {"input_ids": torch.randint(500, (2, 32))}
    if name == "long":
        kind, source, options = transformers.AutoModel, SMOLLM2, {"num_hidden_layers": 4}
    else:
        (kind, source), options = PRETRAINED[name], {}
    model = kind.from_pretrained(source, dtype=torch.float32, **options)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 16, 16), 98, mode="bilinear")}
    text = " ".join(pydoc_data.topics.topics["specialnames"].split()[100 * (seed % 40) :][:2500])
    length = 2048 if name == "long" else 48
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return model, {"input_ids": tokenizer(text, return_tensors="pt", truncation=True, max_length=length).input_ids}


def in_bfloat16(model):
    """As loading does, this leaves rotary frequencies in float32."""
    model = copy.deepcopy(model)
    frequencies = {name: buffer for name, buffer in model.named_buffers() if "inv_freq" in name}
    model.bfloat16()
    for name, buffer in frequencies.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    return model


class Pairs:
    def __init__(self, name, seed, level, folder):
        self._name, self._level, self._folder = name, level, folder
        self._draw = random.Random(f"{name} {seed}")
        model, self._inputs = load(name, seed)
        model.eval().config.use_cache = False
        self._target = in_bfloat16(model)
        self._goldens = {"float32": model}
        if model._supports_sdpa and hasattr(model.config, "num_attention_heads"):
            self._goldens["bfloat16"] = in_bfloat16(model)  # it rounds differently in its attention
            self._goldens["bfloat16"].set_attn_implementation("eager")
        self._expected = {dtype: self._run(golden, f"{dtype}-golden") for dtype, golden in self._goldens.items()}

    def _run(self, model, dump=None, trains=False):
        inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in self._inputs.items()}
        debugger = dump and PrecisionDebugger(dump_path=self._folder / dump, level=self._level, model=model)
        with torch.set_grad_enabled(trains), debugger or nullcontext():
            output = model(**inputs)[0]
            if trains:
                chosen = torch.arange(output.shape[:-1].numel()) * 7 % output.shape[-1]
                torch.nn.functional.cross_entropy(output.float().flatten(0, -2), chosen).backward()
        if debugger:
            debugger.close()
        model.zero_grad()
        return output.detach().double()

    def healthy(self):
        output = self._run(self._target, "healthy")
        self._run(self._target, "healthy-training", trains=True)
        for dtype, golden in self._goldens.items():
            self._run(golden, f"{dtype}-training", trains=True)
            name, truth = (
                f"{self._name} bfloat16/{dtype} healthy",
                f"outputs {apart(output, self._expected[dtype]):.1e}",
            )
            yield Trial(name, "healthy", f"{dtype}-golden", [], truth)
            yield Trial(f"{name} with gradients", "healthy-training", f"{dtype}-training", [], truth)

    def faulty(self):
        sites = find_sites(self._target, lambda: self._run(self._target))
        output = self._run(self._target)
        for dtype, expected in self._expected.items():
            for kind in CHANGES if (drift := apart(output, expected)) else ():
                for number in range(FAULTS_OF_A_KIND):
                    yield from self._fault(sites, kind, dtype, drift, f"{dtype}-{kind.replace(' ', '-')}{number}")

    def _fault(self, sites, kind, dtype, drift, dump):
        """Sites are drawn until the fault can have its effect at one."""
        found = None
        while found is None:
            site = self._draw.choice(sites)
            name = f"{self._name} bfloat16/{dtype} {kind} in {site.kernel} {site.number} of {site.module}"
            if (found := self._sized(site, kind, self._expected[dtype], drift)) is None:
                yield Trial(name, "", "", [site.module], "", is_dropped=True)
        with planted(self._target, site, kind, found[0]):
            self._run(self._target, dump)
        truth = f"a size of {found[0]:.2g} takes the outputs' error from {drift:.1e} to {found[1]:.1e}"
        yield Trial(name, dump, f"{dtype}-golden", [site.module], truth)

    def _sized(self, site, kind, expected, drift):
        """The size that gives the outputs 2 to 2.3 times their error, and that error. Errors add in squares."""
        size, wanted = 0.05, (1.07 * EFFECT) ** 2 - 1
        for _ in range(8):
            with planted(self._target, site, kind, size):
                error = apart(self._run(self._target), expected)
            if EFFECT <= error / drift <= 1.15 * EFFECT:
                return size, error
            if size == LARGEST_SIZE and error < EFFECT * drift:
                break
            added = max((error / drift) ** 2 - 1, wanted / 36)
            size = min(size * (wanted / min(added, 1e4)) ** 0.5, LARGEST_SIZE)
        return None


def record_pairs(name, seed, level, folder):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    pairs = Pairs(name, seed, level, folder)
    return [*pairs.healthy(), *(() if name in ONLY_HEALTHY else pairs.faulty())]
