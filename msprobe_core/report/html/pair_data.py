"""Two runs as the page's columns: their pairing, and the error of each pair of tensors."""

from functools import partial
from itertools import islice, repeat

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.dump.isolation import read_isolation
from msprobe_core.dump.records import Call, Dump
from msprobe_core.numerics.grouping import grouped
from msprobe_core.report.beyond_rounding import ObservedColumns, origins
from msprobe_core.report.html.run_data import RunData, Table, pooled, rounded

# Details cost three times the time and the size of all else, so a large step keeps them where they will be read.
_MOST_DETAILED = 1000  # forward calls, each with its gradients
_NEAR_A_CAUSE = 50  # calls on each side


def comparison_table(observed: ObservedColumns) -> Table:
    """For `pack`, which calls the functions in it."""
    diagnosis, pairing = observed.diagnosis, observed.diagnosis.pairing
    chosen = _worth_detail(diagnosis)
    lone = islice((call for call in pairing.golden.calls if call not in pairing.reverse), _MOST_DETAILED)
    ours = _with_followers(diagnosis.target, chosen)
    theirs = _with_followers(diagnosis.golden, {*lone, *(pairing.partner.get(call, call) for call in chosen)})
    target, golden = RunData(pairing.target, diagnosis.target.calls, ours), RunData(pairing.golden, theirs, theirs)
    pairs = (pair for call in ours if call in pairing.partner for pair in pairing.leaves(call) if pair[0].is_tensor)
    return {
        "observations": partial(
            _errors, observed, {observed.tensor_places[row] for row in target.places.values()} - {-1}
        ),
        "rounding": rounded([observed.rounding], 2).item(),
        "leafObservation": observed.tensor_places,
        "findings": [(place, cause.record) for place, (_, cause) in zip(observed.finding_places, diagnosis.findings)],
        "target": target.table,
        "golden": golden.table,
        "partner": [other.index if other else -1 for other in map(pairing.partner.get, diagnosis.target.calls)],
        "leafPartner": {target.places[leaf]: golden.places.get(other, -1) for leaf, other in pairs},
        "isolation": _isolation(diagnosis) if diagnosis.target.header.isolated else None,
        "objections": {
            call.index: [objection.message for objection in found] for call, found in diagnosis.objections.items()
        },
    }


def _errors(observed: ObservedColumns, detailed: set[int]) -> Table:
    """`detailed` are the places of the observations in the records that have details."""
    values = observed.diagnosis.observations
    by_origin = pooled(map(origins(observed.diagnosis).get, values, repeat(frozenset[int]())))
    return {
        "call": [value.call.index for value in values],
        "error": rounded(observed.errors, 2),
        "inherited": rounded([value.inherited for value in values], 2),
        "allowed": rounded([value.allowed for value in values], 2),
        "origins": {"pool": list(map(sorted, by_origin["pool"])), "at": by_origin["at"]},
        "worstRow": {
            place: (rows.place, float(f"{rows.worst:.2g}"))
            for place in sorted(detailed)
            if (rows := values[place].difference.rows) and rows.worst > observed.rounding
        },
        "nature": pooled(
            (
                value.phase,
                value.role,
                is_downstream,
                not (value.target and value.golden),
                value.difference.method,
                value.difference.relation,
                value.terms.quantisation > 0 and not value.is_suspect,
            )
            for value, is_downstream in zip(values, observed.are_downstream)
        ),
    }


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
