"""The same op, given inputs that agree, gives another result."""

from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call


def same_op(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    call, other = value.call, pairing.partner.get(value.call)
    if value.role == "output" and other is not None and pairing.target.op(call) == pairing.golden.op(other):
        if (call.kind != "api" and not pairing.target.traits(call)) or len(call.tensors(*INPUTS)) != len(
            other.tensors(*INPUTS)
        ):
            return None
        if any(isinstance(up, Observation) and up.is_hidden for up in value.upstream):
            return None  # it is not known that the inputs agree
        inputs = f"inputs that differ by {value.inherited:.1e}" if value.inherited else "equal inputs"
        result = "gradient" if value.phase == "backward" else "result"
        return Reason(f"{named(call) if call.kind == 'api' else call.op} gives another {result} from {inputs}")
    if value.phase != "forward":
        return None
    # Ops whose results are far apart may have been left unpaired for that very reason.
    for call in case.unpaired[0]:
        for other in case.unpaired[1]:
            if (
                pairing.target.op(call) == pairing.golden.op(other)
                and _agree(call, other, *INPUTS)
                and not _agree(call, other, "output")
            ):
                return Reason(f"{named(call)} gives another result from inputs that agree", site=Site.of(call))
    return None


def _agree(call: Call, other: Call, *sections: str) -> bool:
    ours, theirs = call.tensors(*sections), other.tensors(*sections)
    return bool(ours) and len(ours) == len(theirs) and all(map(agree, ours, theirs))
