"""The structs of docs/dump-format.md, and the walks over their values.

A field added to one is parsed and validated with no further code; a field of `Record` that holds tensors also needs a
line in `SECTIONS`. Equal parts of records are shared: never change them.
"""
# A FullTensor makes fields of what a Tensor has as constants.
# mypy: disable-error-code=misc

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, UnsetType, structs, to_builtins

from msprobe_core.dump.entries import NO_STATISTICS
from msprobe_core.quantisation.activations import Steps
from msprobe_core.quantisation.grids import Grid
from msprobe_core.quantisation.layers import LayerErrors

MOST_ELEMENTS = 1 << 62
UNOBSERVED_UPDATE = "Unobserved"
"""In place of an optimizer's class, in the frame of the weights that changed while no optimizer's step was seen."""
SECTIONS = {
    "input_args": "input",
    "input_kwargs": "kwargs",
    "input": "input",
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer_state": "optimizer_state",
    "output": "output",
    "buffers_after": "buffers_after",
    "parameters_after": "parameters_after",
}
"""The fields of a record that hold values, in order, each with the `section` of its leaves."""

Content = Literal[
    "modules", "inner_ops", "outer_ops", "accumulated_gradients", "gradients_of_modules_only", "chosen_outputs"
]
"""What a dump may hold with its values. An outer op is one outside every module."""
Count = Annotated[int, Meta(ge=0, le=MOST_ELEMENTS)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]
Statistic = float | int | bool | None
Fingerprint = Annotated[bytes, Meta(min_length=64, max_length=64)]


class Statistics(Struct, frozen=True, gc=False, rename=str.capitalize):
    max: Statistic = None
    min: Statistic = None
    mean: Statistic = None
    norm: Statistic = None


class NonfiniteCounts(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    nan: Count = 0
    posinf: Count = 0
    neginf: Count = 0


_CAPITALISED = {
    key: key.capitalize() for key in ("max", "min", "mean", "norm", "max_except_inf_nan", "min_except_inf_nan")
}


class MaskedStatistics(Struct, frozen=True, gc=False, rename=_CAPITALISED):
    """As `numerics.masks.Masked`."""

    fills: Count
    where: Fingerprint
    max: float
    min: float
    mean: float
    norm: float
    fingerprint: Fingerprint


class Tensor(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True, rename=_CAPITALISED):
    """The four statistics are of all elements. `dtype` is in the framework's spelling.

    Only a `FullTensor` stores the rarer keys, which would nearly double the size of each.
    """

    type: str
    dtype: str
    shape: Shape
    max: Statistic = None
    min: Statistic = None
    mean: Statistic = None
    norm: Statistic = None
    requires_grad: bool | None = None
    origin: str = ""
    fingerprint: Fingerprint | None = None
    sketch: Count | None = None
    """This and `values` are offsets, for `Dump.sketch` and `Dump.values`."""
    data_name: str = ""

    masked: ClassVar[MaskedStatistics | None] = None
    values: ClassVar[int | None] = None
    tally: ClassVar[bytes | None] = None
    numbers: ClassVar[int | None] = None
    folded: ClassVar[int | None] = None
    row_sizes: ClassVar[int | None] = None
    nonfinite: ClassVar[NonfiniteCounts | None] = None
    finite: ClassVar[Statistics | None] = None
    md5: ClassVar[str | float | None] = None
    uninitialised: ClassVar[bool] = False
    steps: ClassVar[Steps | None] = None
    global_shape: ClassVar[Shape | None] = None
    device_mesh: ClassVar[list[Any] | int | None] = None
    placements: ClassVar[list[dict[str, Any]] | None] = None
    max_except_inf_nan: ClassVar[Statistic] = None
    min_except_inf_nan: ClassVar[Statistic] = None


class FullTensor(Tensor, frozen=True, forbid_unknown_fields=False):
    masked: MaskedStatistics | None = None
    values: Count | None = None
    # What stands in for a fingerprint, for values and for a sketch that would give token ids away.
    tally: Fingerprint | None = None
    numbers: Count | None = None
    folded: Count | None = None
    row_sizes: Count | None = None
    nonfinite: NonfiniteCounts | None = None
    finite: Statistics | None = None
    md5: str | float | None = None
    uninitialised: bool = False
    steps: Steps | None = None
    global_shape: Shape | None = None
    device_mesh: list[Any] | int | None = None
    placements: list[dict[str, Any]] | None = None
    # mindstudio-probe's counterpart of `finite`.
    max_except_inf_nan: Statistic = None
    min_except_inf_nan: Statistic = None


class Plain(Struct, frozen=True, gc=False):
    """An argument or result that is not a tensor."""

    type: str
    value: Any = None
    details: dict[str, Any] = {}
    """Its other keys, such as the `group_ranks` of a process group."""


if TYPE_CHECKING:
    Node: TypeAlias = Tensor | Plain | tuple["Node", ...] | dict[str, "Node"] | None
else:
    Node = Any  # msgspec cannot tell these apart, so the parser does


class ParameterGroup(Struct, frozen=True, gc=False):
    """Parameters, by path, that an optimizer treats alike."""

    settings: dict[str, Any]
    parameters: tuple[str, ...]


class Quantised(Struct, frozen=True, gc=False):
    """A quantised layer as a linear map. Its effective `weight` has the outputs along its first axis."""

    grid: Grid
    weight: FullTensor
    errors: LayerErrors
    transposed: FullTensor | None = None
    bias: FullTensor | None = None
    inputs: Steps | None = None
    """Those to which the layer itself rounds its input."""


class Record(Struct, frozen=True, gc=False, kw_only=True):
    """What a dump says of one call. A section is None if it was not recorded."""

    input_args: tuple[Node, ...] | None = None
    input_kwargs: dict[str, Node] | None = None
    input: Node = None
    parameters: Node = None
    buffers: Node = None
    output: Node = None
    buffers_after: Node = None
    gradients: Node = None
    optimizer_state: Node = None
    parameters_after: Node = None
    value: Node = None
    """All that a saved variable holds, or a module's gradients by parameter."""
    module: str | None = None
    parent: str | UnsetType | None = UNSET
    """Unset in mindstudio-probe's dumps, which have it in construct.json."""
    source: str | None = None
    settings: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    arg_names: tuple[str, ...] = ()
    region: str | None = None
    is_recompute: bool = False
    in_backward: bool = False
    is_evaluation: bool = False
    raised: bool = False
    skipped: bool = False
    groups: tuple[ParameterGroup, ...] = ()
    computes_in: str | None = None
    """The 16-bit or narrower dtype of the products in its own code, as under autocast, whatever dtype it returns."""
    rewritten: tuple[str, float] | None = None
    """What the runtime has rewritten the call with, and how far that moves its result on the same inputs."""
    quantised: Quantised | None = None
    output_steps: Steps | None = None
    """Those of its first output, if that is held in floats."""
    margins: tuple[float, ...] | None = None
    picked: tuple[float, ...] | None = None
    """The number that an op outside the model takes from each row of logits."""
    weights: dict[str, str] = {}
    """By its place, the path of each parameter of another module that an op takes."""
    removed_dropout: tuple[float | None, ...] = ()
    """The rates of the dropouts in its own code that were switched off. None stands for those of compiled code."""
    group_ranks: tuple[int, ...] | None = None
    peer: int | None = None
    forward: str | None = None
    gradient_of: dict[str, list[str | None]] | None = None
    position: int | None = None
    kernel: str | None = None


class Header(Struct, frozen=True, kw_only=True):
    framework: str
    format: int | None = None
    """None in mindstudio-probe's dumps."""
    task: str | None = None
    level: str = ""
    holds: tuple[str, ...] | None = None
    """Each `Content` of `data` and `frames` together. None where only the level tells."""
    filtered: bool = False
    isolated: bool = False
    step: int | None = None
    rank: int | None = None
    steps: str = ""
    ranks: str = ""
    """The steps and the ranks that the user selected, such as `0, 2-5`; empty for all."""
    started: float | None = None
    loss_scale: float | None = None
    watches_weights: bool = False
    """Whether a weight that changed in the step is in an optimizer's frame, also if no optimizer's step was seen."""
    removed_dropout: tuple[float | None, ...] | None = None
    """As a record has it, for the code outside every module. None unless dropout was switched off."""
    doubts: tuple[tuple[str, str], ...] = ()
    """What the backend could not see or vouch for, each with its remedy."""
    evaluation: bool = False
    """Whether the step holds only evaluation passes of a program that trains."""
    environment: dict[str, Any] = {}


EMPTY_RECORD = Record()


def walk(node: Node, path: str = "") -> list[tuple[str, Tensor | Plain | None]]:
    """Each tensor, plain value and null in a part of a record, with its path."""
    if not isinstance(node, (tuple, dict)):
        return [(path, node)]
    prefix = path and f"{path}."
    found: list[tuple[str, Tensor | Plain | None]] = []
    for key, item in enumerate(node) if isinstance(node, tuple) else node.items():
        if isinstance(item, (tuple, dict)):
            found += walk(item, f"{prefix}{key}")
        else:
            found.append((f"{prefix}{key}", item))
    return found


def map_values(node: Node, change: Callable[[str, Tensor | Plain], Any], path: str = "", sequence: type = tuple) -> Any:
    """A copy of a part of a record, with `change(path, item)` in place of each tensor and plain value."""
    if isinstance(node, tuple):
        return sequence(map_values(item, change, f"{path}.{key}", sequence) for key, item in enumerate(node))
    if isinstance(node, dict):
        return {key: map_values(item, change, f"{path}.{key}", sequence) for key, item in node.items()}
    return node and change(path, node)


def as_json(part: Record | Node) -> Any:
    """A record, or a part of one, as dump.json spells it."""
    if isinstance(part, Tensor):
        return {**NO_STATISTICS, **{key: _listed(value) for key, value in to_builtins(part).items()}}
    if isinstance(part, Plain):
        return {"type": part.type, **({} if part.value is None else {"value": part.value}), **part.details}
    if isinstance(part, Record):
        known = structs.asdict(structs.replace(part, value=None)).items()
        fields = ((key, value) for key, value in known if value != getattr(EMPTY_RECORD, key))
        return {key: as_json(value) if key in SECTIONS else _listed(to_builtins(value)) for key, value in fields}
    return map_values(part, lambda _, item: as_json(item), sequence=list)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
