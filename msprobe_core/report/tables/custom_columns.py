"""The cells of the metric columns that plugins add to a table of saved tensors."""

from collections.abc import Callable, Mapping

from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.io.tables import quoted
from msprobe_core.numerics.dtypes import Array

Metrics = Mapping[str, Callable[[Array, Array], object]]


def custom_cells(metrics: Metrics, *sides: tuple[Dump, Leaf | None]) -> list[str]:
    """`sides` are the target's and the golden one. A metric that cannot be computed gives `unsupported`."""
    cells = []
    for metric in metrics.values():
        try:
            target, golden = (dump.load(leaf) for dump, leaf in sides if leaf is not None and leaf.data_name)
            text = str(value := metric(target, golden))
            cells.append(quoted(text) if isinstance(value, str) or "," in text or "\n" in text else text)
        except Exception:  # a plugin may fail in any way
            cells.append("unsupported")
    return cells
