"""Two runs as the page's columns: their pairing, and the error of each pair of tensors."""

from collections.abc import Container
from itertools import islice, repeat

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.dump.isolation import read_isolation
from msprobe_core.dump.records import Call, Dump
from msprobe_core.numerics.grouping import grouped
from msprobe_core.report.beyond_rounding import beyond_rounding, origins
from msprobe_core.report.html.run_data import RunData, Table, pooled, rounded

# Details cost three times the time and the size of all else, so a large step keeps them where they will be read.
_MOST_DETAILED = 1000  # forward calls, each with its gradients
_NEAR_A_CAUSE = 50  # calls on each side


def comparison_table(diagnosis: Diagnosis) -> Table:
    pairing = diagnosis.pairing
    chosen = _worth_detail(diagnosis)
    lone = islice((call for call in pairing.golden.calls if call not in pairing.reverse), _MOST_DETAILED)
    ours = _with_followers(diagnosis.target, chosen)
    theirs = _with_followers(diagnosis.golden, {*lone, *(pairing.partner.get(call, call) for call in chosen)})
    errors = _errors(diagnosis, {diagnosis.graph.at.get(leaf) for call in ours for leaf in call.leaves})
    target, golden = RunData(pairing.target, diagnosis.target.calls, ours), RunData(pairing.golden, theirs, theirs)
    pairs = (pair for call in ours if call in pairing.partner for pair in pairing.leaves(call) if pair[0].is_tensor)
    return {
        **errors,
        **_places(diagnosis, target),
        "target": target.table(),
        "golden": golden.table(),
        "partner": [other.index if other else -1 for other in map(pairing.partner.get, diagnosis.target.calls)],
        "leafPartner": {target.places[leaf]: golden.places.get(other, -1) for leaf, other in pairs},
        "isolation": _isolation(diagnosis) if diagnosis.target.header.isolated else None,
        "objections": {
            call.index: [objection.message for objection in found] for call, found in diagnosis.objections.items()
        },
    }


def _errors(diagnosis: Diagnosis, detailed: Container[Observation | None]) -> Table:
    observations = diagnosis.observations
    by_origin = pooled(map(origins(diagnosis).get, observations, repeat(frozenset[int]())))
    level, downstream = beyond_rounding(diagnosis)
    columns = {
        "call": [observed.call.index for observed in observations],
        "error": rounded([observed.error for observed in observations], 2),
        "inherited": rounded([observed.inherited for observed in observations], 2),
        "allowed": rounded([observed.allowed for observed in observations], 2),
        "origins": {"pool": list(map(sorted, by_origin["pool"])), "at": by_origin["at"]},
        "worstRow": {
            place: (rows.place, float(f"{rows.worst:.2g}"))
            for place, observed in enumerate(observations)
            if observed in detailed and (rows := observed.difference.rows) and rows.worst > level
        },
        "nature": pooled(
            (
                observed.phase,
                observed.role,
                observed in downstream,
                not (observed.target and observed.golden),
                observed.difference.method,
                observed.difference.relation,
                observed.terms.quantisation > 0 and not observed.is_suspect,
            )
            for observed in observations
        ),
    }
    return {"observations": columns, "rounding": rounded([level], 2)[0]}


def _isolation(diagnosis: Diagnosis) -> dict[int, tuple[float | None, ...]]:
    """For each module call that ran on the golden inputs: its own error, accumulated error and own gradient error."""
    isolation = read_isolation(diagnosis.target.folder)
    by_maker = grouped(isolation.boundaries if isolation else (), lambda boundary: boundary.maker)
    errors: dict[int, tuple[float | None, ...]] = {}
    for call in diagnosis.target.calls:
        if made := [found for found in by_maker.get(call.name, ()) if not found.discrete]:
            own = (found.error for found in made if not found.is_gradient)
            plain = (found.accumulated for found in made if found.kind == "output" and found.accumulated is not None)
            of_gradients = (found.error for found in made if found.is_gradient)
            errors[call.index] = tuple(max(kind, default=None) for kind in (own, plain, of_gradients))
    return errors


def _places(diagnosis: Diagnosis, target: RunData) -> Table:
    """Of the observations that tensors and findings refer to."""
    places: dict[object, int] = {observed: place for place, observed in enumerate(diagnosis.observations)}
    return {
        "leafObservation": [places.get(observed, -1) for observed in map(diagnosis.graph.at.get, target.leaves)],
        "findings": [(places[finding.value], cause.record) for finding, cause in diagnosis.findings],
    }


def _worth_detail(diagnosis: Diagnosis) -> set[Call]:
    """The causes and the calls around them, then the tree from its top."""
    side = diagnosis.pairing.target
    records = {cause.record for _, cause in diagnosis.findings}
    blamed = [call.forward or call for call in diagnosis.target.calls if call.name in records] if records else []
    wanted = blamed + [outer for call in blamed[:_MOST_DETAILED] for outer in call.ancestors()]
    for finding, _ in diagnosis.findings[:3]:
        place = finding.value.call.index
        wanted += diagnosis.target.calls[max(0, place - _NEAR_A_CAUSE) : place + _NEAR_A_CAUSE]
    chosen = set(islice(dict.fromkeys(wanted), _MOST_DETAILED))
    levels = list(side.children.get(None, ()))
    for call in levels:
        if len(chosen) >= _MOST_DETAILED:
            break
        chosen.add(call)
        levels += side.children.get(call, ())
    return chosen


def _with_followers(dump: Dump, chosen: set[Call]) -> list[Call]:
    """With their gradients, and the few records that stand outside the tree; all records if few enough."""
    if len(dump.calls) <= 3 * _MOST_DETAILED:
        return dump.calls
    return [call for call in dump.calls if (call.forward or call) in chosen or call.kind in ("optimizer", "debug")]
