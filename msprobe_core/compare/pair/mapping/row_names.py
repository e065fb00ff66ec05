"""The names under which mindstudio-probe's tables and mapping files know a dump's tensors."""

from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Leaf


def row_name(leaf: Leaf) -> str:
    """A row's name in mindstudio-probe's tables, where a keyword argument without a file counts as an input."""
    if leaf.section == "kwargs" and not leaf.data_name:
        return f"{leaf.call.name}.input{leaf.path.removeprefix('kwargs')}"
    return f"{leaf.call.name}.{leaf.path}" if leaf.path else leaf.call.name


def leaves_by_row(side: Side) -> dict[str, Leaf]:
    return {name: leaf for call in side.dump.calls for leaf in call.leaves for name in (row_name(leaf), leaf.row)}
