"""Turn a finding into a cause, with the first rule that applies."""

from msprobe_core.account import Doubt
from msprobe_core.compare.blame.deviations import Deviation
from msprobe_core.compare.rules import code, setup, update, values
from msprobe_core.compare.rules.case import Case, Reason, first_reason, guarded
from msprobe_core.compare.rules.setup.setting import hints
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Call


def explain(case: Case, doubts: list[Doubt]) -> Cause:
    """A rule that fails adds to `doubts`."""
    reason, value = first_reason(guarded(setup.RULES, doubts), case) or _description(case, doubts), case.value
    site = reason.site or case.site
    other = case.graph.pairing.partner.get(site.call)
    theirs = other if other and site.source == site.call.source else next(iter(case.unpaired[1]), None)
    theirs = site.missing or theirs or (case.graph.pairing.partner.get(value.call) if other else None)
    message = reason.message
    if site.call.region == "clip_grad":
        message += "; this is in the clipping of gradients"
    return Cause(
        phase=value.phase,
        module=site.module,
        record=_record(site.call, case),
        golden_record=_record(other, case) if other else None,
        source=site.source,
        golden_source=theirs.source if theirs else "",
        input_error=min(max(value.inherited, reason.evidence.get("stored_error", 0.0)), 2.0),
        output_error=value.error,
        other_shape=value.has_other_shape,
        method=value.difference.method,
        row=value.target.row if value.target else "",
        golden_row=value.golden.row if value.golden else "",
        message=message,
        rule=reason.rule,
        evidence={"bound": min(value.allowed, 2.0), "terms": value.terms.named(), **reason.evidence},
    )


def _description(case: Case, doubts: list[Doubt]) -> Reason:
    """Where the difference arises and what it looks like, or else just what was measured."""
    value = case.value
    pattern = first_reason(guarded(values.RULES, doubts), case)
    place = first_reason(guarded(code.RULES, doubts), case)
    measured = f"{case.what} differs by {value.error:.1e}"
    if value.error > value.allowed:  # an earlier difference that is no cause may have widened the bound
        measured += f", where inputs and rounding explain at most {value.allowed:.1e}"
    found = [reason for reason in (place, pattern) if reason] or [Reason(measured, rule="unexplained")]
    return Reason(
        "; ".join([*hints(case), *(reason.message for reason in found)]),
        {key: item for reason in found for key, item in reason.evidence.items()},
        found[0].site,
        found[-1].rule,
    )


def _record(call: Call, case: Case) -> str:
    return (call.backward[0] if case.value.phase == "backward" and call.backward else call).name


def explain_update(case: update.UpdateCase, doubts: list[Doubt]) -> Cause:
    deviation: Deviation = case.deviation
    measured = Reason(f"the update of {case.what} differs by {deviation.error:.1e}", rule="unexplained")
    reason = first_reason(guarded(update.RULES, doubts), case) or measured
    weight, step = deviation.weight, deviation.weight.step if deviation.stage != "between" else None
    method = "fingerprints" if len(weight.before.ours) > 1 else "statistics"
    if deviation.stage == "settings" and not deviation.length:
        method = ""  # no movement was measured, and an error of 0 would say that the setting does no harm
    return Cause(
        phase="optimizer",
        module=weight.module if deviation.weights == 1 else "",
        record=step.call if step else weight.record,
        golden_record=step.golden_call if step else weight.golden_record,
        source=step.source if step else weight.source,
        golden_source=step.golden_source if step else "",
        input_error=min(step.error if step and deviation.stage != "gradient" else weight.gradient_error, 2.0),
        output_error=deviation.error,
        method=method,
        message=reason.message,
        rule=reason.rule,
        evidence={"bound": min(deviation.bound, 2.0), "weights": deviation.weights, **reason.evidence},
    )
