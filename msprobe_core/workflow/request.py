"""What a user asks of a comparison."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe_core.compare.verdict import Verdict
from msprobe_core.errors import MsprobeError

if TYPE_CHECKING:
    from msprobe_core.compare.combine.layers import Layer

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Request:
    """docs/compare.md describes each under its option."""

    target: Path
    golden: Path
    output: Path | None = None
    noise: Path | None = None
    reference: Path | None = None
    exact: bool = False
    max_error: float | None = None
    steps: Sequence[int | str] = ()
    ranks: Sequence[int | str] = ()
    data_mapping: PathLike | Mapping[str, str] | None = None
    cell_mapping: PathLike | None = None
    layer_mapping: PathLike | None = None
    api_mapping: PathLike | None = None
    unpaired_layers: Sequence[str] = ()
    """For an experiment: the paths of the target's layers that are fused or split, and so have no golden partner."""
    write_mapping: Path | None = None
    config: Path | None = None
    xlsx: bool = False
    diff_analyze: bool = False
    workers: int | None = None
    scheduler: str | None = None
    amend: Callable[[Verdict], Verdict] | None = None
    """For an experiment: adds what the dumps do not show, before the results are written."""
    more_layers: Sequence["Layer"] = ()
    """For an experiment: a row for each of the target's modules, with what only the models can tell."""
    names: Sequence[str] = ()
    """For an experiment: what the page calls the two models, in place of their dumps' folders."""
    suffix: str = ""
    """For the tables' names. Earlier tables with another suffix stay where they are, as with mindstudio-probe."""

    def __post_init__(self) -> None:
        if self.max_error is not None:
            if not (isinstance(self.max_error, Real) and 0 < float(self.max_error) < 1):
                raise MsprobeError(
                    f"max_error is a relative error above 0 and below 1, such as 1e-3, not {self.max_error!r}."
                    " To demand equal bits, use `exact`."
                )
            if self.exact:
                raise MsprobeError("`exact` accepts no change, and `max_error` accepts some. Give one of them.")
        if self.workers is not None and self.workers < 1:
            raise MsprobeError(f"The number of workers cannot be {self.workers}. Give 1 or more.")
        if self.output is None and (self.xlsx or self.diff_analyze):
            raise MsprobeError("`xlsx` and `diff_analyze` write files. Give an output folder too.")
        if Path(f"x{self.suffix}").name != f"x{self.suffix}":
            raise MsprobeError(f"The suffix {self.suffix!r} cannot be part of a file name. Leave out the slash.")
