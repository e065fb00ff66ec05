"""softmax(cap(scale · queries · keysᵀ) + terms) · values, with the records that hold each part."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.paths import prefixes

Shape = tuple[int, ...]


class AttentionOperand(NamedTuple):
    """The queries, the keys, the values or the result."""

    leaf: Leaf
    view: Shape
    """Its shape, with heads and features on axes of their own."""
    axes: Shape
    """The order of those axes that ends in position and feature."""
    leading: Shape = ()
    """What the axes before these two are broadcast to."""

    @property
    def shape(self) -> Shape:
        own = tuple(self.view[axis] for axis in self.axes)
        return (*(self.leading or own[:-2]), *own[-2:])

    @property
    def rms(self) -> float:
        return self.leaf.norm / math.sqrt(self.leaf.size)


class Term(NamedTuple):
    """A mask or a bias."""

    kind: Literal["added", "hides", "shows"]
    """`hides` and `shows` say what a true element does to its score."""
    leaf: Leaf
    scores: Shape
    """The shape that it is broadcast to."""
    factor: float = 1.0
    """What multiplies it afterwards. For a mask: the score that a hidden position gets."""


class Band(NamedTuple):
    """How far a query sees, counted from its own position."""

    behind: float = math.inf
    ahead: float = math.inf

    def hidden(self, queries: int, keys: int) -> Array:
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        return np.asarray((ahead > self.ahead) | (-ahead > self.behind))


@dataclass
class Attention:
    side: Side
    product: Call
    """The fused op, or the product of queries and keys."""
    queries: AttentionOperand
    keys: AttentionOperand
    scale: float = 1.0
    earlier_scale: float = 1.0
    """The part of it that the queries and the keys already carry."""
    scaling: Call | None = None
    cap: float | None = None
    capping: Call | None = None
    terms: list[Term] = field(default_factory=list)
    band: Band = field(default_factory=Band)
    """What a fused op hides without being given a mask."""
    is_over_keys: bool = True
    """Whether the softmax runs over the keys."""
    calls: list[Call] = field(default_factory=list)
    """From the product to the softmax."""
    values: AttentionOperand = field(init=False)
    result: AttentionOperand = field(init=False)
    joined: Leaf | None = None
    """The result with its heads side by side again."""
    batch: int = 1

    @property
    def shape(self) -> Shape:
        """Batch, heads, queries and keys."""
        *leading, queries, _ = self.queries.shape
        return self.batch, math.prod(leading) // self.batch, queries, self.keys.shape[-2]

    @property
    def operands(self) -> dict[str, AttentionOperand]:
        return {"queries": self.queries, "keys": self.keys, "values": self.values}

    def array(self, operand: AttentionOperand) -> Array | None:
        """By batch, query head, position and feature. None if the dump lacks the tensor."""
        stored = self.side.dump.values(operand.leaf)
        if stored is None:
            return None
        whole = np.broadcast_to(stored.astype(np.float32).reshape(operand.view).transpose(operand.axes), operand.shape)
        heads = whole.reshape(self.batch, -1, *operand.shape[-2:])
        return np.repeat(heads, self.shape[1] // heads.shape[1], axis=1)

    def is_within(self, module: str) -> bool:
        """Whether the module is the one that computes it, or one around that."""
        return module in prefixes(self.product.module)
