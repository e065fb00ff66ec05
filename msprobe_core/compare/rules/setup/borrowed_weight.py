"""A weight differs that other code uses directly, without calling its module. It is still that module's."""

from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.rules import values
from msprobe_core.compare.rules.case import Case, Reason, first_reason


def borrowed_weight(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    if value.phase != "forward" or value.role != "passed" or value.target is None or value.golden is None:
        return None
    path, other = pairing.target.borrowed.get(value_of(value.target)), value_of(value.golden)
    if path is None or other in pairing.golden.producers:
        return None
    if pairing.golden.borrowed.get(other, path) != path and path in pairing.golden.borrowed.values():
        return None  # it is given another weight, which is the fault of the code that chose it
    pattern = first_reason(values.RULES, case) or Reason(f"{case.what} differs by {value.error:.1e}")
    module, _, name = path.rpartition(".")
    message = f"{pattern.message.replace(case.what, name, 1)}; {case.site.module or 'the model'} uses it directly"
    return Reason(message, pattern.evidence, Site(value.call, module, value.call.source))
