"""Record a model in PyTorch, and its files in ONNX Runtime."""

import copy
import random
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.onnx_files import forms, subjects
from benchmarks.onnx_files.faults import FAULTS, modules_of
from benchmarks.trials.scoreboard import Trial
from msprobe import DumpBuilder
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.record.config import load_config
from msprobe_core.record.tasks import StatisticsTask
from msprobe_onnx.runner import SessionRunner

HEALTHY = forms.plain, forms.optimised, forms.saved_optimised, forms.fused, forms.half, forms.nameless, forms.int8
SMALLEST_CHANGE = 2e-5  # of the outputs; rounding gives a tenth of it


def record_pairs(name, seed, level, folder):
    model, inputs = subjects.load(name)
    with torch.no_grad(), PrecisionDebugger(dump_path=str(folder / "golden"), level=level, model=model) as debugger:
        model(**inputs)
    debugger.close()
    feeds, trials = {key: tensor.numpy() for key, tensor in inputs.items()}, []

    def add(title, session, modules, error):
        target = str(len(trials))
        is_dropped = bool(modules) and error < SMALLEST_CHANGE
        if not is_dropped:
            options = {"dump_path": folder / target, "level": level}
            config = load_config(None, options, {"statistics": StatisticsTask.Options})
            with DumpBuilder(config, SessionRunner.framework) as dump:
                SessionRunner(session).run(feeds, {}, dump)
        trials.append(Trial(f"{name} {title}", target, "golden", modules, f"outputs {error:.1e}", is_dropped))

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for origin, path in subjects.files(name, model, inputs, folder.parents[2] / "files").items():
            file = onnx.load(path)
            right = forms.plain(copy.deepcopy(file), scratch).run(None, feeds)
            for form in HEALTHY:
                session = form(copy.deepcopy(file), scratch)
                add(f"{origin} {form.__name__}", session, [], _error(session.run(None, feeds), right))
            if origin == "hub":
                session = forms.optimised(onnx.load(subjects.hub_file("model_quantized")), scratch)
                add("hub's own int8", session, [], _error(session.run(None, feeds), right))
            planted = _planted(file, random.Random(f"{seed} {name} {origin}"))
            for (title, faulty, modules), form in zip(planted, cycle((forms.optimised, forms.plain))):
                session = form(faulty, scratch)
                add(f"{origin} {form.__name__}, {title}", session, modules, _error(session.run(None, feeds), right))
    return trials


def _planted(file, draws):
    """Each kind of fault once, at a random node that can have it."""
    for title, fault in FAULTS.items():
        faulty = copy.deepcopy(file)
        nodes = [node for node in faulty.graph.node if modules_of(node)]
        for node in draws.sample(nodes, len(nodes)):
            if fault(faulty.graph, node):
                yield f"{title} in {node.name}", faulty, modules_of(node)
                break


def _error(outputs, right):
    return max(float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) for ours, theirs in zip(outputs, right))
