"""Numbers and sentences that the templates, the pictures and the scripts must all say alike."""

import math
from typing import Any

from msprobe_core.compare.verdict import Cause


def error_text(error: float) -> str:
    """Two digits, as `errorText` in grades.js."""
    if 9.95 <= abs(error) < 1e4:
        return number(float(f"{error:.2g}"))
    return _typeset(f"{error:#.2g}" if 0.01 <= abs(error) < 10 else f"{error:.1e}") if error else "0"


def number(value: float, digits: int = 6) -> str:
    return "NaN" if math.isnan(value) else _typeset(f"{value:.{digits}g}").replace("inf", "Inf")


def evidence_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(evidence_text, value))}]"
    if isinstance(value, dict):
        return ", ".join(f"{name} {evidence_text(item)}" for name, item in value.items())
    return number(value, 4) if isinstance(value, float) else str(value)


def result_name(kind: str) -> str:
    return "log-probabilities" if kind == "log_probs" else kind


def measured_at(cause: Cause) -> str:
    """What a cause's two errors are the errors of. They need not be those of the call's own input and output."""
    if not cause.method:
        return ""
    if cause.phase == "optimizer" and not cause.row:
        return "They are the errors of the gradient and of what the optimizer makes of it, not of the weights."
    if not cause.row:
        return "They are the errors of what the call is given and of what it makes, not of one recorded tensor."
    is_own = cause.row.startswith(f"{cause.record}.")
    where = cause.row if is_own else f"{cause.row}, where the difference first shows"
    return f"The second is that of {where}. The first is the largest among all that this tensor is computed from."


def _typeset(text: str) -> str:
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("-", "−")
