"""The check `finite`: NaN or Inf in anything that a step has sampled, whether or not an alert rule is set."""

from collections.abc import Collection, Sequence

from msprobe_core.monitor.sampling.samples import Sample
from msprobe_core.numerics.dtypes import canonical_dtype

_WEIGHTS = ("param_origin", "param_updated", "master")
_GRADIENTS = ("actv_grad", "acc_grad", "pre_grad", "post_grad")
# Other kinds may hold NaN in a healthy run: a ratio of moments that are both 0, or a buffer that a collective fills.
_VALUES = ("actv", "adhoc", "exp_avg", "exp_avg_sq", *_WEIGHTS)
# A loss scaler halves its scale in each step that it skips. It may begin at 2^32, and later needs only a few halvings.
_MOST_SKIPS_AT_FIRST, _MOST_SKIPS = 40, 10


class FiniteCheck:
    def __init__(self, masks: Collection[tuple[int, str]]) -> None:
        """`masks` has the stage and name of the weights that held -inf from the start."""
        self.was_skipped = False
        """Whether the last step had gradients that overflowed under a loss scaler, and left the weights finite."""
        self._masks = masks
        self._skips = 0
        self._patience = _MOST_SKIPS_AT_FIRST

    def check(self, samples: Sequence[Sample], has_scaler: bool) -> list[Sample]:
        """Of each kind, the first sample with NaN or Inf that nothing excuses. `samples` are those of a whole step."""
        measured = [sample for sample in samples if sample.summary is not None]
        suspects = [sample for sample in measured if not sample.summary.finite]
        values = self._bad_values(suspects)
        gradients = [sample for sample in suspects if sample.kind in _GRADIENTS]
        if gradients and not values:
            gradients = _not_discarded(gradients, measured)
        is_scaled = has_scaler or any(canonical_dtype(sample.dtype or "") == "float16" for sample in measured)
        self.was_skipped = bool(gradients) and not values and is_scaled
        if not self.was_skipped:
            self._skips, self._patience = 0, _MOST_SKIPS
            return _first_of_each_kind(values + gradients)
        self._skips += 1
        return _first_of_each_kind(gradients) if self._skips > self._patience else []

    def check_unfinished(self, samples: Sequence[Sample]) -> list[Sample]:
        """For passes that no optimizer step followed: a program may stop at a NaN, or a scaler skip to the end."""
        suspects = [sample for sample in samples if sample.summary is not None and not sample.summary.finite]
        gradients = [sample for sample in suspects if sample.kind in _GRADIENTS]
        return _first_of_each_kind(self._bad_values(suspects) + gradients)

    def _bad_values(self, suspects: list[Sample]) -> list[Sample]:
        return [sample for sample in suspects if sample.kind in _VALUES and not self._is_mask(sample)]

    def _is_mask(self, sample: Sample) -> bool:
        """Masks and masked scores hold -inf on purpose. One that does harm shows as NaN further on."""
        if sample.summary.nan or sample.summary.posinf or not sample.shape:
            return False
        return sample.kind == "actv" or (sample.kind in _WEIGHTS and (sample.stage, sample.name) in self._masks)


def _not_discarded(gradients: list[Sample], measured: list[Sample]) -> list[Sample]:
    """`GradScaler` does not call the optimizer after an overflow, so those passes count towards the next step."""
    if any(sample.kind == "post_grad" for sample in gradients):
        return gradients
    last_finite = max(
        (sample.micro or 0 for sample in measured if sample.kind in _GRADIENTS and sample.summary.finite), default=0
    )
    return [sample for sample in gradients if sample.micro is None or sample.micro >= last_finite]


def _first_of_each_kind(samples: list[Sample]) -> list[Sample]:
    firsts: dict[str, Sample] = {}
    for sample in sorted(samples, key=lambda sample: sample.call_id):
        firsts.setdefault(sample.kind, sample)
    return list(firsts.values())


def describe_nonfinite(sample: Sample) -> str:
    return f"{sample.name} holds {'NaN' if sample.summary.nan else 'Inf'}."
