"""Tell which output and which input each gradient of a backward record belongs to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from msprobe_core.check.calls.arguments import Arguments, result_entries
from msprobe_core.check.calls.cases import RecordedCall, Unjudgeable, dtype_of
from msprobe_core.check.criteria.tolerance import differences
from msprobe_core.dump.records import Node, Record, Tensor, walk
from msprobe_core.numerics.dtypes import Array, is_float


@dataclass
class GradientPass:
    """One backward pass through a call."""

    incoming: dict[int, Tensor]
    """By the index of the output."""
    produced: list[tuple[int, str | None, Tensor]]
    """Each gradient's index in the record, and its input's slot where the record names that."""
    wanted: list[str]
    """The slots that may have a gradient in the record."""


def read_pass(case: RecordedCall, record: Record, arguments: Arguments) -> GradientPass:
    if record.input is None or record.output is None:
        raise Unjudgeable("its gradients were not recorded (see `data_mode`)")
    incoming, produced = ([entry for _, entry in walk(side)] for side in (record.input, record.output))
    results = result_entries(case)
    floats = [path for path, entry in arguments.entries.items() if is_float(dtype_of(entry))]
    if record.gradient_of is not None:
        places = {path: index for index, (path, _) in enumerate(results)}
        outputs = [places.get(path or "") for path in record.gradient_of["input"]]
        inputs = zip(record.gradient_of["output"], produced)
        named = [
            (at, slot, gradient)
            for at, (slot, gradient) in enumerate(inputs)
            if slot in floats and isinstance(gradient, Tensor)
        ]
        return GradientPass(_by_output(outputs, incoming), list(named), [slot for _, slot, _ in named])
    # mindstudio-probe records what the call's last autograd node took and gave.
    outputs = [
        at for at, (_, result) in enumerate(results) if isinstance(result, Tensor) and is_float(dtype_of(result))
    ]
    tracked = [path for path in floats if arguments.entries[path].requires_grad is not False]
    unnamed = [(index, None, entry) for index, entry in enumerate(produced) if isinstance(entry, Tensor)]
    return GradientPass(_by_output(outputs, incoming), list(unnamed), tracked)


def _by_output(outputs: list[int | None], incoming: Sequence[Node]) -> dict[int, Tensor]:
    return {index: entry for index, entry in zip(outputs, incoming) if index is not None and isinstance(entry, Tensor)}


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
