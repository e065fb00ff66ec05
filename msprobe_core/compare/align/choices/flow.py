"""Follow each row of a model's logits through the program's own ops, to the probabilities that it takes from them."""

import math
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import numpy as np

from msprobe_core.compare.align.choices.moves import moved
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.records import Call, Leaf, nonfinite_counts
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.choices import PICKING

Form = Literal["logits", "log_probs", "probabilities"]
Kind = Literal["distribution", "rescaled", "total", "logit", "sampled", "picked"]

_ROW = np.dtype([("logits", int), ("row", int), ("fed", int), ("scale", float), ("removed", float)])
"""Which output of a model and which of its rows; the label of the id that was fed there; the factor on it; and the
share of the vocabulary that was filtered out."""
_FORMS: dict[str, Form] = {"softmax": "probabilities", "exp": "probabilities", "logsoftmax": "log_probs"}
_FARTHEST_SHIFT = 4


class TokenChoice(NamedTuple):
    """One op that normalises logits, or takes a number for each token from them."""

    kind: Kind
    rows: Array
    values: Array
    """Log-probabilities, or for a `total` and a `logit` the two terms of one. NaN where the dump lacks them."""
    shifts: Array
    """How far after each row's own token its label stands in the text; NaN where that is unknown."""
    result: Piece
    source: str
    logits: list[Piece]
    """What `rows` number."""


class _Logits(NamedTuple):
    rows: Array
    """In the tensor's shape, with one place for the whole vocabulary."""
    width: int
    form: Form = "logits"
    is_rescaled: bool = False
    """Whether they are log-probabilities times a factor, which a program may report or normalise again."""


class LogitsFlow:
    def __init__(self, side: Side, piece_of: Callable[[Leaf], Piece]) -> None:
        self._side, self._piece_of = side, piece_of
        self._outputs: list[Piece] = []
        self._logits: dict[Hashable, _Logits] = {}
        self._ids: dict[Hashable, Array] = {}
        """A label for each element. Neighbours in a text have consecutive labels."""
        self._labels = 0
        self._summed: set[Hashable] = set()
        self._choices: list[TokenChoice] = []

    def choices(self) -> list[TokenChoice]:
        fed = set()
        for call in self._side.children.get(None, ()):
            if call.kind == "module":
                fed |= {_statistics(self._piece_of(leaf)) for leaf in call.tensors(*INPUTS)}
                self._add_model_call(call)
            elif call.tensors("output") and call.tensors(*INPUTS) and not call.region:
                self._add_op(call, self._side.op(call))
        # A sample counts only if it was fed: a finished sequence gets padding in its place.
        return [choice for choice in self._choices if choice.kind != "sampled" or _statistics(choice.result) in fed]

    def _add_model_call(self, call: Call) -> None:
        ids = [leaf for leaf in call.tensors(*INPUTS) if not leaf.is_float and "input" in leaf.path]
        for leaf in call.tensors("output"):
            if leaf.is_float and len(leaf.shape) > 1 and leaf.size:
                rows = np.zeros(leaf.size // leaf.shape[-1], _ROW)
                rows["logits"], rows["row"], rows["scale"] = len(self._outputs), np.arange(len(rows)), 1.0
                rows["fed"] = self._labels_of(ids[0]).ravel() if ids and ids[0].size == len(rows) else -_FARTHEST_SHIFT
                self._outputs.append(self._piece_of(leaf))
                self._logits[value_of(leaf)] = _Logits(rows.reshape(*leaf.shape[:-1], 1), leaf.shape[-1])

    def _labels_of(self, ids: Leaf) -> Array:
        if value_of(ids) not in self._ids:
            self._labels += 2 * _FARTHEST_SHIFT
            self._ids[value_of(ids)] = np.arange(self._labels, self._labels + ids.size)
            self._labels += ids.size
        return self._ids[value_of(ids)].reshape(ids.shape)

    def _add_op(self, call: Call, op: str) -> None:
        inputs, outputs = call.tensors(*INPUTS), call.tensors("output")
        given = [self._logits[value_of(leaf)] for leaf in inputs if value_of(leaf) in self._logits]
        if not given:
            if len(inputs) == 1 and not inputs[0].is_float and op in _MOVES_OF_IDS:
                shapes = [leaf.tensor.shape for leaf in outputs]
                labels = moved(self._side.dump, call, op, [self._labels_of(inputs[0])], shapes)
                self._ids.update(zip(map(value_of, outputs), labels))
            return
        width = given[0].width
        keeps_vocabulary = width in outputs[0].shape or (op != "getitem" and outputs[0].size >= inputs[0].size)
        if op in PICKING and not (op == "getitem" and keeps_vocabulary):
            self._add_pick(call, op, given[0])
        elif outputs := [leaf for leaf in outputs if leaf.is_float and leaf.size and leaf.size % width == 0]:
            shapes = [_collapsed(leaf.tensor.shape, width) for leaf in outputs]
            for leaf, rows in zip(outputs, moved(self._side.dump, call, op, [held.rows for held in given], shapes)):
                self._logits[value_of(leaf)] = self._changed(call, op, given[0]._replace(rows=rows.copy()))

    def _changed(self, call: Call, op: str, logits: _Logits) -> _Logits:
        first = call.tensors(*INPUTS)[0]
        if op in ("mul", "div") and logits.form != "probabilities":
            factor = _other_operand(call)
            logits.rows["scale"] *= factor if op == "mul" else 1 / (factor or math.nan)
            return logits._replace(form="logits", is_rescaled=logits.is_rescaled or logits.form == "log_probs")
        if op == "log" or (op == "sub" and value_of(first) in self._summed):
            return logits._replace(form="log_probs")
        if op in ("softmax", "logsoftmax"):
            logits.rows["removed"] = _removed(first)
            self._add("distribution", call, logits.rows, None)
        return logits._replace(form=_FORMS.get(op, logits.form))

    def _add_pick(self, call: Call, op: str, logits: _Logits) -> None:
        first, output = call.tensors(*INPUTS)[0], call.tensors("output")[0]
        rows = logits.rows.copy()
        if op == "getitem":
            rows = next(iter(moved(self._side.dump, call, op, [rows], [output.tensor.shape])), rows[:0])
        if logits.form == "logits":
            rows["removed"] = _removed(first)
        values = self._values(call, op) if output.size == rows.size else None
        if op in ("crossentropy", "nllloss"):  # the loss of an ignored label is 0
            kind: Kind = "picked" if output.size == rows.size else "distribution"
            self._add(kind, call, rows, None if values is None else np.where(values == 0, np.nan, -values))
        elif output.size != rows.size:
            return  # several for each row, such as the likeliest tokens
        elif op == "logsumexp":
            self._summed.add(value_of(first))
            self._add("total", call, rows, values)
        elif logits.form == "logits":
            self._add("logit", call, rows, values)
            if logits.is_rescaled and (rows["scale"] > 0).all():
                self._add("rescaled", call, rows, values)
        else:
            with np.errstate(divide="ignore", invalid="ignore"):
                values = np.log(values) if values is not None and logits.form == "probabilities" else values
            self._add("sampled" if op == "multinomial" else "picked", call, rows, values)

    def _values(self, call: Call, op: str) -> Array | None:
        if call.form.picked is not None:
            return np.array(call.form.picked, float)
        values = None if op == "multinomial" else self._side.dump.values(call.tensors("output")[0])
        return None if values is None else values.astype(float).ravel()

    def _add(self, kind: Kind, call: Call, rows: Array, values: Array | None) -> None:
        rows, unknown = rows.ravel(), np.full(rows.size, np.nan)
        labels = [leaf for leaf in call.tensors(*INPUTS) if not leaf.is_float and leaf.size == rows.size]
        shifts = self._labels_of(labels[-1]).ravel() - rows["fed"] if labels else unknown
        shifts = np.where(abs(shifts) < _FARTHEST_SHIFT, shifts, np.nan)
        result = self._piece_of(call.tensors("output")[0])
        values = unknown if values is None else values
        self._choices.append(TokenChoice(kind, rows, values, shifts, result, call.source, self._outputs))


_MOVES_OF_IDS = frozenset(
    "getitem reshape transpose squeeze unsqueeze contiguous clone detach to long cpu cuda npu split unbind".split()
)


def _collapsed(shape: tuple[int, ...], width: int) -> tuple[int, ...]:
    """The vocabulary is the last axis of its size, or else lies in the last whose size is a multiple of that."""
    axis = max(range(len(shape)), key=lambda axis: (shape[axis] == width, shape[axis] % width == 0, axis))
    return (*shape[:axis], shape[axis] // width, *shape[axis + 1 :])


def _other_operand(call: Call) -> float:
    """NaN unless it is one number for all elements."""
    operands = [leaf for leaf in call.leaves if leaf.section in INPUTS][:2]
    for leaf in operands:
        if type(leaf.value) in (int, float):
            return float(leaf.value)
        if leaf.tensor.max is not None and leaf.tensor.max == leaf.tensor.min:
            return leaf.tensor.max
    return math.nan


def _removed(logits: Leaf) -> float:
    masked = logits.tensor.masked
    return (masked.fills if masked else nonfinite_counts(logits.tensor).get("neginf", 0)) / logits.size


def _statistics(piece: Piece) -> Hashable:
    return piece.size, piece.tensor.max, piece.tensor.min, piece.tensor.mean
