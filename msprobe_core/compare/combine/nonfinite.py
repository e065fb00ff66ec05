"""Find where NaN or Inf first appears in a single run, across its ranks."""

from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from msprobe_core.account import Doubt
from msprobe_core.compare.align.exchanges import Exchange, contributions, exchanges
from msprobe_core.compare.combine.unused_memory import shows_uninitialised, unused_nonfinite
from msprobe_core.compare.pair.run import INPUTS, RESULTS, STATE, is_collective, value_of
from msprobe_core.dump.records import Call, Dump, Leaf


class Origin(NamedTuple):
    """A call that makes NaN or Inf, or is the first to be given one."""

    rank: int
    call: Call
    leaf: Leaf
    message: str

    @property
    def phase(self) -> Literal["forward", "backward", "optimizer"]:
        if self.call.region or self.call.kind == "optimizer":
            return "optimizer"
        return "backward" if self.call.is_backward else "forward"


def first_nonfinite(dump: Dump) -> list[Call]:
    """The calls at which NaN or Inf enters the run, in order."""
    return [origin.call for origin in _origins(dump, 0, unused_nonfinite(dump))]


def unseen_values(dump: Dump, step: int, rank: int) -> list[Doubt]:
    """Why a dump in which no NaN or Inf is found may yet be of a run that has some."""
    place = f"step {step} of rank {rank}"
    doubts = [Doubt("incomplete", f"{place} is incomplete: {problem}", "", step, rank) for problem in dump.problems]
    results = (leaf for call in dump.calls for leaf in call.tensors(*RESULTS))
    if dump.header.task != "overflow_check" and all(leaf.tensor.max is None for leaf in results):
        remedy = "record with the task `statistics`, and with outputs in `data_mode`"
        doubts.append(Doubt("no_statistics", f"{place} has no statistics of any output", remedy, step, rank))
    return doubts


def trace_nonfinite(dumps: Iterable[tuple[int, Dump]]) -> list[Origin]:
    """The origins in the ranks of one step, earliest first, without those that another rank sent."""
    found: list[tuple[int, float, Origin, Exchange | None]] = []
    sent: set[Exchange] = set()
    padded: set[Exchange] = set()  # a rank sent unused memory, which matters only if it harms the receiver
    harmed: set[int] = set()
    for rank, dump in dumps:
        met = exchanges(dump, rank)
        unused = unused_nonfinite(dump)
        for call, exchange in met.items():
            if bad := [leaf for leaf in contributions(call) if leaf.nonfinite]:
                (padded if all(value_of(leaf) in unused for leaf in bad) else sent).add(exchange)
        modules = (call for call in dump.calls if call.kind != "api")
        if any(leaf.nonfinite - {"neginf"} for call in modules for leaf in call.leaves if leaf.is_tensor):
            harmed.add(rank)
        for origin in _origins(dump, rank, unused):
            before = sum(call.index < origin.call.index for call in met)
            delivery = met.get(origin.call) if origin.leaf.section in RESULTS else None
            found.append((before, origin.call.index / len(dump.calls), origin, delivery))
    found.sort(key=lambda item: item[:2])
    return [
        origin
        for *_, origin, delivery in found
        if delivery not in sent and (delivery not in padded or origin.rank in harmed)
    ]


def _origins(dump: Dump, rank: int, unused: set[Hashable]) -> list[Origin]:
    harmless = _masks(dump) | unused
    origins: list[Origin] = []
    known: set[object] = set()
    for call in dump.calls:
        bad = [leaf for leaf in call.leaves if leaf.is_tensor and leaf.nonfinite and value_of(leaf) not in harmless]
        if not bad:
            continue
        given = [leaf for leaf in bad if leaf.section not in RESULTS and call.op not in ("recv", "irecv")]
        fresh = [leaf for leaf in bad if value_of(leaf) not in known]
        known.update(map(value_of, bad))
        if given and not origins:
            name = given[0].label if given[0].section in STATE or given[0].label != given[0].path else "an input"
            origins.append(Origin(rank, call, given[0], f"{name} already holds {_kind(given[0])}"))
        elif fresh and not given and call.kind != "parameters_grad" and not (origins and _inherits(call, harmless)):
            how = "arrives from another rank" if is_collective(call) else "is made from finite inputs"
            if shows_uninitialised(call):
                how = "is read from uninitialised memory"
            origins.append(Origin(rank, call, fresh[0], f"{_kind(fresh[0])} {how}"))
        elif fresh and not origins:
            origins.append(Origin(rank, call, fresh[0], f"the gradient of {fresh[0].path} holds {_kind(fresh[0])}"))
    return origins


def _inherits(call: Call, harmless: set[object]) -> bool:
    """Whether the forward values of a backward call, or the calls inside a module, were already not finite."""
    sources = [*call.children, *([call.forward] if call.forward else [])]
    sources += [record for child in call.forward.children for record in child.backward] if call.forward else []
    leaves = (leaf for source in sources for leaf in source.leaves if leaf.is_tensor)
    return any(leaf.nonfinite and value_of(leaf) not in harmless for leaf in leaves)


def _masks(dump: Dump) -> set[object]:
    """The infinities that a program asks for, as in masks, with all that carries them on."""
    harmless: set[object] = set()
    seen: set[object] = set()
    for call in dump.calls:
        given = [leaf for leaf in call.tensors(*INPUTS, *STATE) if leaf.nonfinite]
        # A mask that was made before the recording began.
        harmless.update(value_of(leaf) for leaf in given if leaf.nonfinite == {"neginf"} and value_of(leaf) not in seen)
        asked = any(not leaf.is_tensor and leaf.value in (float("inf"), float("-inf")) for leaf in call.leaves)
        carried = bool(given) and all(value_of(leaf) in harmless for leaf in given)
        for leaf in call.tensors(*RESULTS):
            if leaf.nonfinite and value_of(leaf) not in seen:
                seen.add(value_of(leaf))
                if (asked or carried) and "nan" not in leaf.nonfinite:
                    harmless.add(value_of(leaf))
    return harmless


def _kind(leaf: Leaf) -> str:
    return "NaN" if "nan" in leaf.nonfinite else "Inf"
