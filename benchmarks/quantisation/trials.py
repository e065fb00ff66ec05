"""Compare each quantised model with its original, sound and with bugs, and score the verdicts."""

import copy
import gc
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import msprobe
from benchmarks import experiments
from benchmarks.quantisation.bugs import BUGS
from benchmarks.quantisation.schemes import SCHEMES, applies
from msprobe.pytorch import PrecisionDebugger


class Score(NamedTuple):
    name: str
    is_sound: bool
    verdict: str
    is_right: bool
    """`close` for a sound model; for a bug, its module as the only cause, with a true reason."""
    remark: str


def load(name, layers=None):
    """The model and its inputs. A small one has random weights, and `layers` cuts a pretrained one short."""
    torch.manual_seed(0)
    ids = {"input_ids": torch.randint(200, (2, 16)), "use_cache": False}
    if name == "small-gpt2":
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=200, n_positions=32)
        return transformers.GPT2LMHeadModel(config).eval(), ids
    if name == "small-llama":
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=2, vocab_size=200, **sizes)
        ).eval(), ids
    if name == "small-resnet":
        model = transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128], depths=[1, 1])
        )
        with torch.no_grad():
            for _ in range(20):  # for its running statistics
                model(torch.randn(2, 3, 32, 32))
        return model.eval(), {"pixel_values": torch.randn(2, 3, 32, 32)}
    model, inputs = experiments.load(name)
    for path in ("transformer.h", "model.layers") if layers else ():
        if path in dict(model.named_modules()):
            model.set_submodule(path, model.get_submodule(path)[:layers])
    for stage in model.resnet.encoder.stages if layers and name == "resnet" else ():
        stage.layers = stage.layers[:1]
    return model.eval(), inputs


def record(model, inputs, folder, task, level):
    debugger = PrecisionDebugger(task=task, dump_path=str(folder), level=level)
    debugger.start(model)
    with torch.no_grad():
        model(**inputs)
    debugger.stop()
    debugger.step()
    return folder


def compare(target, golden, inputs, way):
    """`way` is `models`, or the task of plain dumps, which may be followed by a level as in `statistics-L0`."""
    task, _, level = way.partition("-")
    if task == "models":
        return msprobe.compare_models(target, golden, inputs, level=level or "mix")
    with tempfile.TemporaryDirectory() as folder:
        models = {"target": target, "golden": golden}
        dumps = [record(model, inputs, Path(folder, role), task, level or "mix") for role, model in models.items()]
        return msprobe.compare(*dumps)


def scores(name, schemes, ways, bugs, seed, layers=None):
    """`bugs` says how many to plant for each scheme."""
    golden, inputs = load(name, layers)
    for scheme in (scheme for scheme in schemes if applies(scheme, golden)):
        torch.manual_seed(seed)
        sound, chooser = SCHEMES[scheme](copy.deepcopy(golden), inputs), random.Random(f"{seed} {name} {scheme}")
        yield from (_score(f"{name} {scheme} {way}", compare(sound, golden, inputs, way)) for way in ways)
        planted = 0
        for bug in chooser.sample(list(BUGS), len(BUGS)):
            if planted < bugs and (path := bug(target := copy.deepcopy(sound), chooser)) is not None:
                planted += 1
                gc.collect()  # the last result holds copies of both models
                for way in ways:
                    label = f"{name} {scheme} {way}, {bug.__name__} in {path}"
                    yield _score(label, compare(target, golden, inputs, way), path, BUGS[bug])


def _score(name, result, path=None, words=()):
    is_right = result.verdict == "close" if path is None else _is_named(result, path, words)
    return Score(name, path is None, result.verdict, is_right, _remark(result))


def _is_named(result, path, words):
    if len(result.causes) != 1:
        return False
    cause = result.causes[0]
    return cause.module == path.removesuffix(".module") and any(word in cause.message.lower() for word in words)


def _remark(result):
    if result.causes:
        return f"{len(result.causes)} causes: " + " | ".join(
            f"{own.module}: {own.message}" for own in result.causes[:2]
        )
    return str(result.doubts[0]) if result.doubts else result.details.quantisation()
