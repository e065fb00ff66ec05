"""Small dumps written without a framework, and ways to read what a comparison wrote."""

import csv
import json

import numpy as np

from msprobe_core.dump.entries import add_summary
from msprobe_core.dump.tensors.pt import write_pt
from msprobe_core.dump.writer import StepWriter
from msprobe_core.numerics.summary import summarise


class Step:
    """One step of one rank, in msprobe's own format."""

    def __init__(self, root, step=0, rank=0, task="statistics", level="mix"):
        self.folder = root / f"step{step}" / f"rank{rank}"
        self._writer = StepWriter(self.folder, {"task": task, "level": level, "framework": "pytorch"})
        self._task = task
        self._known = {}

    def entry(self, value, row):
        if not isinstance(value, np.ndarray):
            return None if value is None else {"type": type(value).__name__, "value": value}
        origin = self._known.setdefault(id(value), (row, value))[0]
        entry = {"type": "torch.Tensor", "dtype": f"torch.{value.dtype}", "shape": list(value.shape), "origin": origin}
        add_summary(entry, summarise(value), value.dtype.name)
        if self._task == "tensor":
            entry["data_name"] = f"{len(self._known)}.{list(self._known).index(id(value))}.pt"
            (self.folder / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
            write_pt(self.folder / "dump_tensor_data" / entry["data_name"], value)
        return entry

    def call(self, name, inputs, output, parent=None, code="y = layer(x)", **body):
        body["input_args"] = [self.entry(value, f"{name}.input.{place}") for place, value in enumerate(inputs)]
        body["output"] = [self.entry(output, f"{name}.output.0")]
        self._writer.add(name, {"parent": parent, "source": "/nowhere/model.py:7", **body}, parent)
        self._writer.add_stack(name, hash(code), [f"File /nowhere/model.py, line 7, in forward, \n {code}"])
        return output

    def end(self, killed=False):
        self._writer.flush() if killed else self._writer.publish()


def chain(root, step=0, rank=0, *, fault=None, names="abc", killed=False, repeat=1, **options):
    """Modules that each take a sine. The one at position `fault` gives other values."""
    dump = Step(root, step, rank, **options)
    x = np.random.default_rng(rank).normal(size=(4, 8)).astype(np.float32)
    for number in range(repeat * len(names)):
        module = f"Module.{names[number % len(names)]}.Wave.forward.{number // len(names)}"
        y = np.cos(x) if number == fault else np.sin(x) * np.float32(2)
        dump.call(f"Torch.sin.{number}.forward", [x, 2], y, module, module=names[number % len(names)])
        x = dump.call(module, [x], y, settings={"training": True})
    dump.end(killed)
    return root


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return {row["NPU Name"]: row for row in csv.DictReader(file)}


def only_table(folder):
    (path,) = folder.glob("*compare_result*.csv")
    return read_table(path)


def verdict_in(folder):
    return json.loads((folder / "verdict.json").read_text(encoding="utf-8"))
