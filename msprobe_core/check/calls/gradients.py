"""Tell which output and which input each gradient of a backward record belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msprobe_core.check.calls.arguments import Arguments, result_entries
from msprobe_core.check.calls.cases import Case, Unjudgeable, dtype_of, is_tensor, leaves
from msprobe_core.check.criteria.tolerance import differences
from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, is_float


@dataclass
class Pass:
    """One backward pass through a call."""

    incoming: dict[int, Entry]
    """By the index of the output."""
    produced: list[tuple[int, str | None, Entry]]
    """Each gradient's index in the record, and its input's slot where the record names that."""
    wanted: list[str]
    """The slots that may have a gradient in the record."""


def read_pass(case: Case, body: Entry, arguments: Arguments) -> Pass:
    if "input" not in body or "output" not in body:
        raise Unjudgeable("its gradients were not recorded (see `data_mode`)")
    incoming, produced = ([entry for _, entry in leaves(body[side] or [], "")] for side in ("input", "output"))
    results = result_entries(case)
    floats = [path for path, entry in arguments.entries.items() if is_float(dtype_of(entry))]
    if "gradient_of" in body:
        places = {path: index for index, (path, _) in enumerate(results)}
        outputs = [places.get(path) for path in body["gradient_of"]["input"]]
        inputs = zip(body["gradient_of"]["output"], produced)
        named = [
            (index, slot, entry) for index, (slot, entry) in enumerate(inputs) if slot in floats and is_tensor(entry)
        ]
        return Pass(_by_output(outputs, incoming), list(named), [slot for _, slot, _ in named])
    # mindstudio-probe records what the call's last autograd node took and gave.
    outputs = [index for index, (_, entry) in enumerate(results) if is_tensor(entry) and is_float(dtype_of(entry))]
    tracked = [path for path in floats if arguments.entries[path].get("requires_grad", True)]
    unnamed = [(index, None, entry) for index, entry in enumerate(produced) if is_tensor(entry)]
    return Pass(_by_output(outputs, incoming), list(unnamed), tracked)


def _by_output(outputs: list[int | None], incoming: list[Entry]) -> dict[int, Entry]:
    return {index: entry for index, entry in zip(outputs, incoming) if index is not None and is_tensor(entry)}


def nearest(gradient: Array, candidates: dict[str, Array]) -> tuple[str, Array] | None:
    """The candidate that an unnamed gradient is most like, and the gradient in that candidate's shape."""
    matches = [
        (float(np.sum(differences(turned, candidate))), key.startswith("node"), key, turned)
        for key, candidate in candidates.items()
        for turned in _orientations(gradient, candidate.shape)
    ]
    return min(matches, key=lambda match: match[:2])[2:] if matches else None


def _orientations(gradient: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """A linear layer's node works on a flattened input and a transposed weight."""
    if gradient.size == np.prod(shape) and gradient.shape[-1:] == shape[-1:]:
        yield gradient.reshape(shape)
    if gradient.ndim == 2 and gradient.T.shape == shape:
        yield gradient.T
