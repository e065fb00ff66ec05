"""Replay the calls of a dump that met NaN or Inf, to see whether the device or the numbers are the cause."""

from collections.abc import Iterator

from msprobe_core.check.criteria.verdicts import CallVerdict
from msprobe_core.check.offline import checkable_cases, verdicts_of
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.dump.records import Call, Dump


def replay_overflows(dump: Dump, pool: WorkerPool) -> Iterator[tuple[str, str]]:
    """The name of each such call, and what its replay shows."""
    met = {
        call.name.removesuffix(".forward"): _is_given_nonfinite(call)
        for call in dump.calls
        if any(leaf.nonfinite for part in (call, *call.backward) for leaf in part.tensors("output"))
    }
    cases = [case for case in checkable_cases(dump) if case.name in met]
    for case, _, verdict in verdicts_of(cases, pool, None):
        message = _explain(verdict, met[case.name])
        yield case.name, f"{message} ({case.source})" if case.source else message


def _is_given_nonfinite(call: Call) -> bool:
    return any(leaf.nonfinite for part in (call, *call.backward) for leaf in part.tensors("input", "kwargs"))


def _explain(verdict: CallVerdict, inherited: bool) -> str:
    if verdict.forward == "SKIP":
        return f"not replayed: {verdict.message}"
    if verdict.failed:
        return f"the device is at fault: {verdict.message}"
    if not any(finding.overflows for finding in verdict.findings):
        return "does not overflow in the replay"
    return (
        "passes on the NaN or Inf that it is given"
        if inherited
        else "overflows on the CPU too, so the values are the cause"
    )
