"""Record the tensors of the attentions that are to blame, so that their rules can say all that is wrong."""

from msprobe_core.compare.attention.finding import leaves_of
from msprobe_core.compare.rules.attention.explain import attention_cases, explain_attention
from msprobe_core.compare.verdict import Verdict
from msprobe_core.experiment.trial import Trial
from msprobe_core.ops.traits import Trait


def name_attention_faults(trial: Trial, verdict: Verdict) -> list[str]:
    """The passes are plain ones: in isolation an attention has the golden mask and tables in place of its own.

    Returns the modules that were blamed only for what they were given.
    """
    target, golden = trial.sides
    has_attention = any(target.op(call) == "softmax" or Trait.ATTENTION in target.traits(call) for call in target.calls)
    if not has_attention or not any(cause.phase == "forward" for cause in verdict.causes):
        return []
    cases = attention_cases(trial.record_forward("forward"), golden, verdict.causes, verdict.doubts)
    if not cases:
        return []
    target = trial.record_forward("ours", False, {leaf.row for case in cases for leaf in leaves_of(case.ours)})
    golden = trial.record_forward("theirs", True, {leaf.row for case in cases for leaf in leaves_of(case.theirs)})
    cases = attention_cases(target, golden, verdict.causes, verdict.doubts)
    explained = explain_attention(cases, verdict.causes, verdict.doubts)
    echoes = [cause.module for cause, own in zip(verdict.causes, explained) if not own]
    verdict.causes = [cause for causes in explained for cause in causes]
    return echoes
