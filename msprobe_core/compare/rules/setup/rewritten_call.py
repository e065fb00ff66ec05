"""A runtime has rewritten the call, and has measured that this changes its result."""

from msprobe_core.compare.locate.site import makers
from msprobe_core.compare.rules.case import Case, Reason

_SHARE = 0.3  # of the blamed value's error; a rewrite that changes less is not what makes it wrong


def rewritten_call(case: Case) -> Reason | None:
    pairing, value = case.graph.pairing, case.value
    if value.role == "weight":
        return None
    sites = case.site.call, pairing.partner.get(case.site.call)
    for run, site, made, unpaired in zip(("", " in the golden run"), sites, makers(pairing, value), case.unpaired):
        for call in filter(None, (made.call if made else None, site, *unpaired)):
            if call.form.rewritten is not None and call.form.rewritten[1] >= _SHARE * value.error:
                rewriter, error = call.form.rewritten
                message = f"{rewriter} is the cause{run}: it changes the result by {error:.1e}, on the same inputs"
                return Reason(message, {"rewritten": error})
    return None
