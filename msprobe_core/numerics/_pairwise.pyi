from typing import Any, TypeAlias

_Memory: TypeAlias = tuple[int, int, tuple[int, ...]]  # address, kind, and strides in elements

def pair_sums(shape: tuple[int, ...], wide: bool, target: _Memory, golden: _Memory, /) -> tuple[Any, ...]: ...
