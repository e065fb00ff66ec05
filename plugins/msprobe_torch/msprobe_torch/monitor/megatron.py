"""Access to Megatron's optimizers, which wrap one of PyTorch's around master copies or shards of the parameters."""

from collections.abc import Mapping
from typing import Any

from msprobe_torch.monitor.optimizers import TorchAccess
from msprobe_torch.training.master_weights import masters_of


class MegatronAccess(TorchAccess):
    CLASSES = frozenset(("MegatronOptimizer", "ChainedOptimizer"))

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._members = [member for member in _unchained(optimizer) if getattr(member, "optimizer", None) is not None]
        self._is_sharded = any(hasattr(member, "model_param_group_index_map") for member in self._members)
        self._held: dict[int, tuple[Any, Any]] = {}
        """By the id of a model's parameter: the member that updates it, and the tensor that it updates."""
        for member in self._members:
            self._held |= {id(parameter): (member, master) for parameter, master in _masters(member)}

    def gradient(self, parameter: Any) -> Any | None:
        """After a reduce-scatter, only this rank's range of `main_grad` holds the sum."""
        gradient = super().gradient(parameter)
        if not self._is_sharded or gradient is None:
            return gradient
        if id(parameter) not in self._held:
            return None
        span = self._held[id(parameter)][0]._get_model_param_range_map(parameter)["param"]
        return gradient.view(-1)[span.start : span.end]

    def state(self, parameter: Any) -> Mapping[str, Any]:
        member, master = self._held.get(id(parameter), (None, None))
        return {} if member is None else member.optimizer.state.get(master, {})

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        groups = [group for member in self._members for group in member.optimizer.param_groups]
        by_master = {id(master): group for group in groups for master in group["params"]}
        return {key: by_master[id(master)] for key, (_, master) in self._held.items() if id(master) in by_master}

    def master(self, parameter: Any) -> Any | None:
        if id(parameter) in self._held:
            return self._held[id(parameter)][1]
        return None if self._is_sharded else parameter

    def is_replicated(self, parameter: Any) -> bool:
        return not self._is_sharded and super().is_replicated(parameter)


def _unchained(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        return [member for inner in optimizer.chained_optimizers for member in _unchained(inner)]
    return [optimizer]


def _masters(member: Any) -> list[tuple[Any, Any]]:
    copies = {id(master.holder): master.parameter for master in masters_of(member)}
    held = (tensor for group in member.optimizer.param_groups for tensor in group["params"])
    return [(copies.get(id(tensor), tensor), tensor) for tensor in held]
