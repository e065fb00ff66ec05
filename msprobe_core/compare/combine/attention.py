"""Give the candidates that lie in an attention the reasons that the dumps allow."""

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.rules.attention.explain import attention_cases, causes_in_form, explain_attention
from msprobe_core.dump.isolation import read_isolation


def add_attention_reasons(findings: Findings, diagnosis: Diagnosis) -> None:
    isolation = read_isolation(diagnosis.target.folder) if diagnosis.target.header.isolated else None
    if isolation and any(boundary.floor is not None for boundary in isolation.boundaries):
        return  # an experiment measured those floors, and it goes on to record the attention's tensors
    if diagnosis.quantisation and not findings.candidates:
        found = causes_in_form(diagnosis.pairing.target, diagnosis.pairing.golden, findings.doubts)
        findings.candidates = [Candidate(cause, True, 1.0) for cause in found]
        return
    candidates = findings.candidates
    causes = [candidate.cause for candidate in candidates]
    cases = attention_cases(diagnosis.pairing.target, diagnosis.pairing.golden, causes, findings.doubts)
    explained = zip(candidates, explain_attention(cases, causes, findings.doubts))
    findings.candidates = [candidate._replace(cause=cause) for candidate, own in explained for cause in own]
