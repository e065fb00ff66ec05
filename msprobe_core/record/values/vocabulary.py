"""The sizes by which a tensor is known to have a row or a column for each token of the vocabulary."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

Shape = tuple[int, ...]

_FEWEST_TOKENS = 4  # a smaller table is one of token types
_UNPADDED = 0.9  # the share of a padded vocabulary that is left when the padding is cut off


class VocabularySizes:
    """Learnt from a model's embedding tables and its output layer. A table of positions counts too."""

    def __init__(self) -> None:
        self._tables: set[Shape] = set()
        self._other_sizes: set[int] = set()
        """The axes of the other weight matrices."""
        self._token_counts: set[int] = set()
        """The lengths of the sequences and the sizes of the batches that were looked up."""
        self._shapes: dict[Shape, bool] = {}

    @property
    def largest(self) -> int:
        return max((rows for rows, _ in self._tables), default=0)

    def note_model(self, modules: Iterable[tuple[Any, Mapping[str, Any]]]) -> None:
        """Take each module with its own parameters, in the order of the model.

        A last pipeline stage has no embedding. Its output layer is the last matrix, with more rows than any other size.
        """
        others: list[Shape] = []
        for module, parameters in modules:
            is_table = any(kind.__name__.endswith("Embedding") for kind in type(module).__mro__)
            for shape in _matrices(parameters):
                if is_table:
                    self._add_table(shape)
                else:
                    others.append(shape)
        sizes = Counter(size for shape in others for size in shape)
        if others and (head := others[-1])[0] > head[1] and sizes[head[0]] == 1:
            self._add_table(head)
        self._other_sizes.update(size for shape in others if shape not in self._tables for size in shape)
        self._shapes.clear()

    def note_lookup(self, ids: Sequence[int], parameters: Mapping[str, Any]) -> None:
        """A module with these parameters is called with integers of the shape `ids`."""
        for shape in _matrices(parameters):
            if not self._token_counts.issuperset(counts := (*ids, math.prod(ids))):
                self._token_counts.update(counts)
                self._shapes.clear()
            if shape not in self._tables:
                self._add_table(shape)

    def concerns(self, shape: Shape) -> bool:
        """Whether it may have a row or a column for each token. It is asked of every tensor."""
        if (known := self._shapes.get(shape)) is None:
            has_columns = any(map(self.is_size, shape[-1:]))
            has_rows = self.is_second_axis(shape) and any(map(self.is_size, shape))
            known = self._shapes[shape] = shape in self._tables or has_columns or has_rows
        return known

    def is_table(self, shape: Shape) -> bool:
        return shape in self._tables

    def is_size(self, size: int) -> bool:
        """Also of logits that were gathered from shards, or cut to the true vocabulary."""
        if not self._tables or any(size == columns for _, columns in self._tables):
            return False
        is_wider = size >= _UNPADDED * self.largest and size not in self._other_sizes
        return is_wider or any(size == rows for rows, _ in self._tables)

    def is_second_axis(self, shape: Shape) -> bool:
        """As in the logits that a cross entropy takes. Their sketch would have a row for each token."""
        if len(shape) < 3 or self.is_token_count(shape[1]) or shape[1:] in self._tables:
            return False
        return any(shape[1] == rows for rows, _ in self._tables)

    def is_token_count(self, size: int) -> bool:
        return size in self._token_counts

    def _add_table(self, shape: Shape) -> None:
        if shape[0] >= _FEWEST_TOKENS:
            self._tables.add(shape)
            self._shapes.clear()


def _matrices(parameters: Mapping[str, Any]) -> list[Shape]:
    shapes = []
    for parameter in parameters.values():
        with suppress(RuntimeError):  # a lazy module's parameter has no shape yet
            shapes.append(tuple(getattr(parameter, "shape", ())))
    return [shape for shape in shapes if len(shape) == 2]
