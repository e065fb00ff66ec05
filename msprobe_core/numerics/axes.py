"""The orders of its axes in which one array may be another."""

from itertools import permutations

_MOST_AXES = 5  # more have too many orders to try


def fitting_orders(shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each order of the axes that turns `shape` into `wanted`."""
    axes = tuple(range(len(shape)))
    orders = permutations(axes) if len(axes) <= _MOST_AXES else [axes]
    return [order for order in orders if tuple(shape[axis] for axis in order) == wanted]
