"""Which of a model's parameters an optimizer's tensor stands for, where a library gives the optimizer copies."""

from collections.abc import Sequence
from typing import Any

from msprobe_core.record.backend import Weight


class MasterWeights:
    def __init__(self, parameters: Sequence[Any]) -> None:
        self._originals = {id(p.main_param): p for p in parameters if getattr(p, "main_param", None) is not None}
        """Megatron's float32 copies."""

    def weights_in(self, tensor: Any) -> list[Weight]:
        return [Weight(tensor, tensor.grad, self._originals.get(id(tensor), tensor))]
