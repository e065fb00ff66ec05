"""isolation.json: what was measured where an isolated run was given the golden run's values."""

from pathlib import Path
from typing import Literal

import msgspec

from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.json_output import encode_json

ISOLATION = "isolation.json"

Kind = Literal["input", "output", "input gradient", "output gradient", "weight gradient"]


class Boundary(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A value that entered or left a module, as this run computed it, against the golden one that took its place."""

    kind: Kind
    record: str
    """The forward record of the module call."""
    row: str
    """The tensor's row. A gradient has the row of its tensor and `.grad`; that of a weight has its own row."""
    golden_record: str
    golden_row: str
    axes: tuple[int, ...] = ()
    """How the golden tensor's axes were permuted."""
    discrete: bool = False
    maker: str = ""
    """The forward record of the module call whose own code computed the value; empty outside every module."""
    sharers: list[str] = []
    """For a tied weight, the paths of the other modules that use it."""
    terms: int = 0
    """For the gradient of a vector or an embedding: how many terms each element sums, at most.

    It is 0 where an experiment has shown that the length of the sum does not explain the error.
    """
    isolated: bool = True
    """False if the maker also had an input that differs and could not be replaced, such as a mask."""
    error: float
    rms: tuple[float, float] = (0.0, 0.0)
    """The root mean square of this run's value and of the golden one."""
    floor: float | None = None
    """The error that the golden model shows here when its inputs and weights are rounded, if that was measured."""
    accumulated: float | None = None
    """The error without isolation, if that was measured."""

    @property
    def is_gradient(self) -> bool:
        return self.kind.endswith("gradient")


class Isolation(msgspec.Struct, kw_only=True):
    boundaries: list[Boundary] = []
    """In the order of the run."""
    notes: list[str] = []


def write_isolation(folder: Path, isolation: Isolation) -> None:
    write_file(folder / ISOLATION, encode_json(isolation))


def read_isolation(folder: Path) -> Isolation | None:
    """None if the run in this rank's folder was not isolated."""
    path = folder / ISOLATION
    try:
        return msgspec.json.decode(path.read_bytes(), type=Isolation) if path.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise MsprobeError(f"{path} is damaged: {error}. Copy or record it again.") from None
